"""From any way of naming a model to its files on this machine."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from mlx_run.app.library.catalog import CATALOG, STARTER, catalog_model
from mlx_run.app.library.files import exists, expand
from mlx_run.app.library.ollama import with_layers
from mlx_run.app.library.reference import HubReference
from mlx_run.app.library.stores import ALIAS, StoredModel, find_stored, hub_reference, stored_models
from mlx_run.app.library.variants import is_quantisation
from mlx_run.app.system.settings import default_model
from mlx_run.errors import ModelNotFoundError
from mlx_run.progress import Progress, silent

if TYPE_CHECKING:
    from mlx_run.quant.files.checkpoint import Checkpoint


@dataclass(frozen=True)
class ResolvedModel:
    """Two names for the same thing are equal."""

    name: str = field(compare=False)
    """As `mlx-run models` shows it; for a path, the file's or folder's own name."""
    path: Path
    manifest: Path | None = None
    """Ollama's, which lists the model's other layers."""
    draft_model: str | None = None
    """An alias may have one."""

    @classmethod
    def of(cls, stored: StoredModel) -> Self:
        return cls(stored.name, stored.path.absolute(), stored.manifest, stored.draft_model)

    def open(self) -> "Checkpoint":
        from mlx_run.quant.files.checkpoint import open_checkpoint

        checkpoint = open_checkpoint(self.path)
        return with_layers(checkpoint, self.manifest) if self.manifest else checkpoint

    def draft(self) -> "ResolvedModel | None":
        """Never a download, since a server's client may have named the alias."""
        try:
            return resolve(self.draft_model, download=False) if self.draft_model else None
        except ModelNotFoundError:
            raise ModelNotFoundError(
                f"{self.name}'s draft model, {Path(self.draft_model or '').name}, is gone: "
                f"`mlx-run alias {self.name} MODEL` names the model anew."
            ) from None


Ref = str | os.PathLike[str] | ResolvedModel | None


def resolve(ref: Ref, *, download: bool = True, weights: bool = True, progress: Progress = silent) -> ResolvedModel:
    """A path comes first, then a model that is on the machine; only then is the hub asked.

    None is the user's default, else the starter. With `weights=False`, a tokenizer's files are enough.
    """
    if isinstance(ref, ResolvedModel):
        return ref
    if not isinstance(ref, str | os.PathLike | None):
        raise ModelNotFoundError(f"A model is named by a string or a path, not by {type(ref).__name__}.")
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
    if stored and stored.source == ALIAS and not stored.whole:
        raise ModelNotFoundError(gone_alias(stored.name))
    # Where the hub cannot supply what is missing, opening the model will name it.
    if stored and (stored.whole or not hub_reference(name)):
        return ResolvedModel.of(stored)
    reference = downloadable(name)
    if not download:
        ollamas = find_stored(f"{name}:latest") if catalog_model(name) else None
        raise ModelNotFoundError(
            f"{name} is not on this machine, or not all of it: `mlx-run pull {name}` fetches it."
            + (f" Ollama's model is {ollamas.name}." if ollamas else "")
        )

    from mlx_run.app.library.download import pull

    return ResolvedModel.of(pull(reference, weights=weights, progress=progress))


def gone_alias(name: str) -> str:
    return f"The model that {name} names is gone: `mlx-run alias` shows which, and `mlx-run rm {name}` drops the name."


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
