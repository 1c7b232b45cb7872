"""The models in the Hugging Face cache, LM Studio's folders and Ollama's store. Reads names, and changes nothing."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mlx_run.app.library.catalog import catalog_model
from mlx_run.app.library.files import children, exists, expand, files_under, read_object, read_stripped
from mlx_run.app.library.hub_cache import cached_repos, published_files, snapshots
from mlx_run.app.library.reference import MAIN, HubReference, parse_reference
from mlx_run.app.library.variants import INDEX, Variant, find_variants, is_quantisation, matching, name_of

HUB, LM_STUDIO, OLLAMA = "huggingface", "lmstudio", "ollama"
OLLAMA_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")


@dataclass(frozen=True)
class StoredModel:
    name: str
    path: Path
    source: str
    whole: bool = True


def stored_models() -> list[StoredModel]:
    """Each under a name of its own, by which `find_stored` finds it."""
    repos = [_hub_repo(repo) for repo in cached_repos()]
    repos += [_repo(repo, LM_STUDIO, [folder]) for repo, folder in _lm_studio_folders()]
    models: dict[str, StoredModel] = {}
    for model in [*(model for repo in repos for model in repo.values()), *_ollama_models()]:
        name = f"{model.source}:{model.name}" if model.name.casefold() in models else model.name
        models.setdefault(name.casefold(), replace(model, name=name))
    return list(models.values())


def hub_reference(name: str) -> HubReference | None:
    """What a reference or a short name means on the hub. A GGUF's short name may ask for another quantisation."""
    short, _, tag = name.partition(":")
    known = catalog_model(short)
    reference = parse_reference(known.ref if known else name)
    if known and reference and tag:
        return HubReference(reference.repo, tag) if reference.path and is_quantisation(tag) else None
    return reference


def find_stored(name: str, *, weights: bool = True) -> StoredModel | None:
    """By a listed name, a short name or a hub reference. A whole copy comes before an incomplete one."""
    reference = hub_reference(name)
    if reference:
        for repo in _copies(reference, weights):
            chosen = matching([variant for variant, model in repo.items() if model.whole], reference)
            if len(chosen) == 1:
                return repo[chosen[0]]
        if reference.revision != MAIN:
            return None
    names = {f"{site}{name}{tag}".casefold() for site in ("", "hf.co/") for tag in ("", ":latest")}
    named = [model for model in stored_models() if names & _spellings(model)]
    return min(named, key=lambda model: not model.whole, default=None)


def _spellings(model: StoredModel) -> set[str]:
    return {model.name.casefold(), f"{model.source}:{model.name}".casefold()}


def _copies(reference: HubReference, weights: bool) -> Iterator[dict[Variant, StoredModel]]:
    """Lazily, so that a model in the first place does not wait for a search of the others."""
    wanted = reference.repo.casefold()
    yield from (_hub_repo(repo, reference.revision, weights) for repo in cached_repos() if repo.casefold() == wanted)
    if reference.revision == MAIN:
        folders = ((repo, folder) for repo, folder in _lm_studio_folders() if repo.casefold() == wanted)
        yield from (_repo(repo, LM_STUDIO, [folder], weights) for repo, folder in folders)


def _hub_repo(repo: str, revision: str = MAIN, weights: bool = True) -> dict[Variant, StoredModel]:
    return _repo(repo, HUB, snapshots(repo, revision), weights)


def _repo(repo: str, source: str, folders: Iterable[Path], weights: bool = True) -> dict[Variant, StoredModel]:
    """The models of which anything is here. `folders` are copies of the repository, best first."""
    best: dict[str, tuple[Variant, Path, bool]] = {}
    for folder in folders:
        present = set(files_under(folder))
        for variant in find_variants({*present, *(published_files(folder) if source == HUB else ())}):
            if present.intersection(variant.weights if weights else variant.files()):
                whole = _is_whole(variant, folder, present, weights)
                if variant.path not in best or whole > best[variant.path][2]:
                    best[variant.path] = variant, folder, whole
    variants = [variant for variant, _, _ in best.values()]
    return {
        variant: StoredModel(name_of(repo, variant, variants), folder / variant.path, source, whole)
        for variant, folder, whole in best.values()
    }


def _is_whole(variant: Variant, folder: Path, present: set[str], weights: bool) -> bool:
    """A file gets its name only when it is complete. config.json is fetched after the tokenizer's files, and the
    index before the weights that it lists; the parts of a GGUF state their number."""
    if not (variant.has_vocabulary and present.issuperset(variant.files(weights=weights))):
        return False
    if variant.is_gguf or not weights:
        return True
    folder /= variant.path
    listed = read_object(folder / INDEX).get("weight_map")
    if exists(folder / "model.safetensors") or not isinstance(listed, dict):
        return True
    return all(exists(folder / name) for name in set(map(str, listed.values())))


def _lm_studio_folders() -> Iterator[tuple[str, Path]]:
    """LM Studio keeps publisher/repository folders under its models folder, which its settings may move."""
    pointer = read_stripped(expand("~/.lmstudio-home-pointer"))
    homes = [expand(home) for home in (pointer, "~/.lmstudio", "~/.cache/lm-studio") if home]
    moved = [read_object(home / "settings.json").get("downloadsFolder") for home in homes]
    roots = [expand(root) for root in moved if root and isinstance(root, str)] + [home / "models" for home in homes]
    for root in _distinct(roots):
        for publisher in children(root):
            yield from ((f"{publisher.name}/{folder.name}", folder) for folder in children(publisher))


def _ollama_models() -> Iterator[StoredModel]:
    """manifests/HOST/NAMESPACE/MODEL/TAG names the blob that is the GGUF file."""
    roots = (os.environ.get("OLLAMA_MODELS"), *OLLAMA_FOLDERS)
    for root in _distinct(expand(root) for root in roots if root):
        for manifest in files_under(root / "manifests"):
            model, _, tag = manifest.removeprefix("registry.ollama.ai/").removeprefix("library/").rpartition("/")
            if blob := _ollama_blob(root / "manifests" / manifest):
                yield StoredModel(f"{model}:{tag}", root / "blobs" / blob, OLLAMA, exists(root / "blobs" / blob))


def _ollama_blob(manifest: Path) -> str | None:
    layers = read_object(manifest).get("layers")
    for layer in layers if isinstance(layers, list) else ():
        match layer:
            case {"mediaType": "application/vnd.ollama.image.model", "digest": str(digest)}:
                return digest.replace(":", "-") if re.fullmatch(r"sha256:[0-9a-f]{64}", digest) else None
    return None


def _distinct(folders: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(folder.resolve() for folder in folders if exists(folder)))
