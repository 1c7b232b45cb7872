"""Removing one model from the Hugging Face cache, through that cache's own library."""

from dataclasses import replace

from huggingface_hub import DeleteCacheStrategy, scan_cache_dir

from mlx_run.app.library.hub_cache import cache_root
from mlx_run.app.library.stores import StoredModel
from mlx_run.app.library.variants import find_variants
from mlx_run.errors import ModelFileError


def plan_removal(model: StoredModel) -> DeleteCacheStrategy:
    """Every version of it goes. The repository's other models stay, and so does the repository if it has any."""
    cache = scan_cache_dir(cache_root())
    folder, _, _, *inside = model.path.relative_to(cache_root()).parts
    repo = next((repo for repo in cache.repos if repo.repo_path.name == folder), None)
    if repo is None:
        raise ModelFileError(f"The cache's folder of {model.name} is damaged: delete {cache_root() / folder} by hand.")
    files = [
        (file.file_path.relative_to(revision.snapshot_path).as_posix(), file)
        for revision in repo.revisions
        for file in revision.files
    ]
    variants = find_variants({name for name, _ in files})
    own = {name for variant in variants if variant.path == "/".join(inside) for name in variant.files()}
    if any(set(variant.weights) - own for variant in variants):
        return cache.delete_files(*(file for name, file in files if name in own))
    # A copy of a repository has the same commits, and deleting by commit must not reach it.
    return replace(cache, repos=frozenset([repo])).delete_revisions(*(each.commit_hash for each in repo.revisions))
