"""From any way of naming a model to its files on this machine."""

import os
from dataclasses import dataclass
from pathlib import Path

from mlx_run.app.library.catalog import CATALOG, STARTER, catalog_model
from mlx_run.app.library.files import exists, expand
from mlx_run.app.library.reference import HubReference
from mlx_run.app.library.stores import find_stored, hub_reference, stored_models
from mlx_run.app.library.variants import is_quantisation
from mlx_run.app.system.settings import default_model
from mlx_run.errors import ModelNotFoundError
from mlx_run.progress import Progress, silent


@dataclass(frozen=True)
class ResolvedModel:
    name: str
    """As `mlx-run models` shows it; for a path, the file's or folder's own name."""
    path: Path


def resolve(
    ref: str | os.PathLike[str] | None, *, download: bool = True, weights: bool = True, progress: Progress = silent
) -> ResolvedModel:
    """A path comes first, then a model that is on the machine; only then is the hub asked.

    None is the user's default, else the starter. With `weights=False`, a tokenizer's files are enough.
    """
    if ref is not None:
        return _at_path(ref) or _by_name(ref, download, weights, progress)
    default = default_model()
    if default is None:
        return _by_name(STARTER.ref, download, weights, progress)
    try:
        # A default means the same in every folder, whatever that holds.
        found = _at_path(default) if expand(default).is_absolute() else None
        return found or _by_name(default, download, weights, progress)
    except ModelNotFoundError as error:
        raise ModelNotFoundError(f"{error} It is your default model, which `mlx-run default` changes.") from error


def local_path(ref: str | os.PathLike[str]) -> Path | None:
    """The file or folder that `ref` names, if there is one. Links stay: a split GGUF's parts are found by name."""
    return expand(ref).absolute() if ref and exists(expand(ref)) else None


def downloadable(name: str) -> HubReference:
    """What to ask the hub for, given a name that is not on the machine. A mistyped path is not sent there."""
    reference = hub_reference(name)
    if _looks_like_path(name, reference):
        raise _no_such_path(name)
    if reference:
        return reference
    if "://" in name:
        raise ModelNotFoundError(f"{name} is not a model's address on huggingface.co: download it, and give its path.")

    short, _, tag = name.partition(":")
    if (known := catalog_model(short)) and is_quantisation(tag):
        raise ModelNotFoundError(f"{known.name} is not a GGUF model, so it has no {tag}: leave that out, or use -q.")
    if ":" in name and "/" not in name:
        raise ModelNotFoundError(
            f"No model here is called '{name}', and mlx-run does not fetch from Ollama: `ollama pull` it, or give a "
            "name from `mlx-run models --available` or a Hugging Face owner/repo."
        )

    from difflib import get_close_matches

    names = [model.name for model in CATALOG] + [model.name for model in stored_models()]
    close = get_close_matches(name, names, n=1) or [each for each in names if name and name.lower() in each.lower()]
    raise ModelNotFoundError(
        f"No model is called '{name}'."
        + (f" Did you mean {close[0]}?" if close else "")
        + " Give a name from `mlx-run models` or `mlx-run models --available`, a path, or owner/repo."
    )


def _at_path(ref: str | os.PathLike[str]) -> ResolvedModel | None:
    path = local_path(ref)
    return ResolvedModel(Path(os.path.normpath(path)).name, path) if path else None


def _by_name(ref: str | os.PathLike[str], download: bool, weights: bool, progress: Progress) -> ResolvedModel:
    if not isinstance(ref, str):
        raise _no_such_path(os.fspath(ref))
    name = ref.strip()
    stored = find_stored(name, weights=weights)
    # Where the hub cannot supply what is missing, opening the model will name it.
    if stored and (stored.whole or not hub_reference(name)):
        return ResolvedModel(stored.name, stored.path)
    reference = downloadable(name)
    if not download:
        raise ModelNotFoundError(f"{name} is not on this machine, or not all of it: `mlx-run pull {name}` fetches it.")

    from mlx_run.app.library.download import pull

    fetched = pull(reference, weights=weights, progress=progress)
    return ResolvedModel(fetched.name, fetched.path)


def _looks_like_path(name: str, reference: HubReference | None) -> bool:
    if "://" in name:
        return False
    is_file = name.lower().endswith((".gguf", ".safetensors", ".bin"))
    if reference is None:
        return is_file or name.startswith(("/", ".", "~"))
    # A folder may have an owner's name, but then it does not have the repository's inside it as well.
    return is_file and (not reference.path or exists(Path(name).parent))


def _no_such_path(path: str) -> ModelNotFoundError:
    return ModelNotFoundError(f"There is no file or folder {path}: check the path, or see `mlx-run models`.")
