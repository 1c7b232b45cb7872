"""The Hugging Face cache, read by its documented layout: importing huggingface_hub would delay the first token."""

import os
from pathlib import Path

from mlx_run.app.library.files import children, expand, read_object, read_stripped
from mlx_run.app.library.reference import MAIN

_PREFIX = "models--"


def cache_root() -> Path:
    setting = os.environ.get
    hub_home = setting("HF_HOME") or f"{setting('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return expand(os.path.expandvars(setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or f"{hub_home}/hub"))


def repo_folder(repo: str) -> Path:
    return cache_root() / (_PREFIX + repo.replace("/", "--"))


def cached_repos() -> list[str]:
    names = (folder.name for folder in children(cache_root()))
    return [name.removeprefix(_PREFIX).replace("--", "/") for name in names if name.startswith(_PREFIX)]


def snapshots(repo: str, revision: str = MAIN) -> list[Path]:
    """The snapshots that may serve a revision, best first.

    The main branch's older snapshots count: a repository's files are often fetched one at a time, at different commits.
    """
    folder = repo_folder(repo)
    commit = read_stripped(folder / "refs" / revision) or revision
    found = [snapshot for snapshot in children(folder / "snapshots") if snapshot.is_dir()]
    if revision != MAIN:
        return [snapshot for snapshot in found if snapshot.name == commit]
    other_branches = {read_stripped(ref) for ref in (folder / "refs").rglob("*")} - {commit}
    found = [snapshot for snapshot in found if snapshot.name not in other_branches]
    return sorted(found, key=lambda snapshot: (snapshot.name != commit, -snapshot.stat().st_mtime))


def published_files(snapshot: Path) -> list[str]:
    """Every file of the snapshot's commit, where another program's download left the list."""
    files = read_object(snapshot.parent.parent / "trees" / f"{snapshot.name}.json").get("files")
    return list(files) if isinstance(files, dict) else []
