"""The models in the Hugging Face cache, LM Studio's folders and Ollama's store, and the user's aliases. Reads only."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mlx_run.app.library import ollama
from mlx_run.app.library.aliases import Alias, aliases
from mlx_run.app.library.catalog import catalog_model
from mlx_run.app.library.files import children, distinct, exists, expand, files_under, read_object, read_stripped
from mlx_run.app.library.hub_cache import cached_repos, published_files, snapshots
from mlx_run.app.library.reference import MAIN, HubReference, parse_reference
from mlx_run.app.library.variants import INDEX, Variant, find_variants, is_quantisation, matching, name_of
from mlx_run.quant.files.names import shard_names

HUB, LM_STUDIO, OLLAMA, ALIAS = "huggingface", "lmstudio", "ollama", "alias"


@dataclass(frozen=True)
class StoredModel:
    name: str
    path: Path
    source: str
    whole: bool = True
    manifest: Path | None = None
    """Ollama's, which lists the model's other layers."""
    draft_model: str | None = None


def stored_models() -> list[StoredModel]:
    """Each under a name of its own, by which `find_stored` finds it."""
    return [*_in_stores(), *(_aliased(name, alias) for name, alias in aliases().items())]


def _in_stores() -> list[StoredModel]:
    repos = [_hub_repo(repo) for repo in cached_repos()]
    repos += [_repo(repo, LM_STUDIO, [folder]) for repo, folder in _lm_studio_folders()]
    ollamas = [StoredModel(name, file, OLLAMA, exists(file), manifest) for name, file, manifest in ollama.models()]
    models: dict[str, StoredModel] = {}
    for model in [*(model for repo in repos for model in repo.values()), *ollamas]:
        is_taken = model.name.casefold() in models or _is_short_name(model.name)
        name = f"{model.source}:{model.name}" if is_taken else model.name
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
    for spelling, alias in aliases().items():
        if spelling.casefold() == name.casefold():
            return _aliased(spelling, alias)
    return _find_in_stores(name, weights)


def _aliased(name: str, alias: Alias) -> StoredModel:
    path = Path(alias.model)
    found = None if path.is_absolute() else _find_in_stores(alias.model, weights=True)
    found = found or StoredModel(name, path, ALIAS, path.is_absolute() and exists(path))
    return replace(found, name=name, source=ALIAS, draft_model=alias.draft_model)


def _is_short_name(name: str) -> bool:
    """It then means that one model, whatever Ollama calls so."""
    return bool(catalog_model(name.partition(":")[0]) and hub_reference(name))


def _find_in_stores(name: str, weights: bool) -> StoredModel | None:
    reference = hub_reference(name)
    if reference:
        for repo in _copies(reference, weights):
            chosen = matching([variant for variant, model in repo.items() if model.whole], reference)
            if len(chosen) == 1:
                return repo[chosen[0]]
        if reference.revision != MAIN or _is_short_name(name):
            return None
    names = {f"{site}{name}{tag}".casefold() for site in ("", "hf.co/") for tag in ("", ":latest")}
    named = [model for model in _in_stores() if names & _spellings(model)]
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
    here = {file.name for file in children(folder) if file.suffix == ".safetensors" and exists(file)}
    return here >= shard_names(set(map(str, listed.values())), here)


def _lm_studio_folders() -> Iterator[tuple[str, Path]]:
    """LM Studio keeps publisher/repository folders under its models folder, which its settings may move."""
    pointer = read_stripped(expand("~/.lmstudio-home-pointer"))
    homes = [expand(home) for home in (pointer, "~/.lmstudio", "~/.cache/lm-studio") if home]
    moved = [read_object(home / "settings.json").get("downloadsFolder") for home in homes]
    roots = [expand(root) for root in moved if root and isinstance(root, str)] + [home / "models" for home in homes]
    for root in distinct(roots):
        for publisher in children(root):
            yield from ((f"{publisher.name}/{folder.name}", folder) for folder in children(publisher))
