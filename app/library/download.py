"""Fetching a model from the hub into the Hugging Face cache."""

import errno
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_url
from huggingface_hub.utils import httpx

from mlx_run.app.library.hub_cache import cache_root, repo_folder
from mlx_run.app.library.reference import HubReference, stays_inside
from mlx_run.app.library.stores import HUB, StoredModel
from mlx_run.app.library.transfer import DownloadError, Transfer, asked_pause, retried
from mlx_run.app.library.variants import Variant, find_variants, matching, name_of
from mlx_run.app.system.memory import format_bytes
from mlx_run.errors import Error, ModelNotFoundError
from mlx_run.progress import Progress, silent

_DISK_RESERVE = 100 * 10**6
_MAX_CHOICES_SHOWN = 40
_SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN"


def pull(reference: HubReference, *, weights: bool = True, progress: Progress = silent) -> StoredModel:
    """Fetch whatever the cache lacks of the model's newest version. A cut download goes on where it stopped."""
    with _explained(reference):
        api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, library_name="mlx-run")
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        info = retried(partial(api.model_info, reference.repo, revision=reference.revision, timeout=timeout))
        repo = info.id if info.id.casefold() == reference.repo.casefold() else reference.repo
        commit = _hash(info.sha)
        files = [file.rfilename for file in info.siblings or () if stays_inside(file.rfilename)]
        variants = find_variants(files)
        variant = _choose(variants, reference, files, weights)

        snapshot = repo_folder(repo) / "snapshots" / commit
        transfers = []
        for file in variant.files(weights=weights):
            if not (snapshot / file).exists():
                url = hf_hub_url(repo, file, revision=commit, endpoint=api.endpoint)
                found = retried(partial(api.get_hf_file_metadata, url=url, timeout=timeout))
                blob = repo_folder(repo) / "blobs" / _hash(found.etag)
                transfers.append(Transfer(url, found.size or 0, blob, snapshot / file))
        if transfers:
            _check_disk(transfers, reference)
            _run(transfers, progress)
        _record_commit(repo, reference.revision, commit)
    return StoredModel(name_of(repo, variant, variants), snapshot / variant.path, HUB)


def _hash(value: str | None) -> str:
    """The hub's hashes become file names."""
    if value is None or not re.fullmatch(r"[0-9a-f]{32,64}", value):
        raise DownloadError("The answer did not come from a Hugging Face hub: check HF_ENDPOINT, and any proxy.")
    return value


def _choose(variants: Sequence[Variant], reference: HubReference, files: Sequence[str], weights: bool) -> Variant:
    usable = [variant for variant in variants if variant.weights or not weights]
    chosen = matching(usable, reference)
    if len(chosen) == 1:
        if not chosen[0].has_vocabulary:
            raise ModelNotFoundError(f"{reference} has no tokenizer: choose a repository with a whole language model.")
        return chosen[0]
    if not usable:
        pickles = any(file.endswith((".bin", ".pt", ".pth")) for file in files)
        holds = "only PyTorch pickles or other .bin files, which are never loaded" if pickles else "no language model"
        raise ModelNotFoundError(f"{reference.repo} holds {holds}: look for a GGUF or safetensors version of it.")
    names = [name_of(reference.repo, variant, variants) for variant in chosen or usable]
    endings = [name.removeprefix(reference.repo) for name in names[1:_MAX_CHOICES_SHOWN] if name != reference.repo]
    problem = f"{reference} could mean several models" if chosen else f"The hub has no {reference}"
    others = f", or end with {', '.join(endings)}" if endings else ""
    raise ModelNotFoundError(f"{problem}: ask for {names[0]}{others}.")


def _check_disk(transfers: Sequence[Transfer], reference: HubReference) -> None:
    cache_root().mkdir(parents=True, exist_ok=True)
    needed = sum(transfer.size - transfer.received() for transfer in transfers)
    free = shutil.disk_usage(cache_root()).free
    if needed and needed + _DISK_RESERVE > free:
        raise DownloadError(
            f"{reference} needs {format_bytes(needed + _DISK_RESERVE)} of disk, and {cache_root()} has "
            f"{format_bytes(free)} free: make room, or set HF_HOME to a folder on another disk."
        )


def _run(transfers: Sequence[Transfer], progress: Progress) -> None:
    total = sum(transfer.size for transfer in transfers)
    done = {transfer: transfer.received() for transfer in transfers}
    progress("Downloading", sum(done.values()), total)
    for transfer in transfers:
        for received in transfer.run():
            done[transfer] = received
            progress("Downloading", sum(done.values()), total)


def _record_commit(repo: str, revision: str, commit: str) -> None:
    """Last of all, so that a failed update leaves the older version in use."""
    ref = repo_folder(repo) / "refs" / revision
    if revision != commit and not (ref.exists() and ref.read_text() == commit):
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft = ref.with_name(f"{ref.name}.{os.getpid()}.tmp")
        draft.write_text(commit)
        draft.replace(ref)


@contextmanager
def _explained(reference: HubReference) -> Iterator[None]:
    try:
        yield
    except errors.HfHubHTTPError as error:
        raise _refusal(error, reference) from error
    except errors.HFValidationError as error:
        raise ModelNotFoundError(f"{reference.repo} is not a valid repository name: check its spelling.") from error
    except errors.OfflineModeIsEnabled as error:
        raise DownloadError(f"Cannot fetch {reference} in offline mode: unset HF_HUB_OFFLINE.") from error
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise DownloadError(
            f"Cannot reach the hub to fetch {reference} ({str(error).rstrip('.') or type(error).__name__}): check the "
            "connection and try again, or use one of `mlx-run models`."
        ) from error
    except (ValueError, KeyError) as error:
        raise DownloadError(
            "The hub's answer cannot be read: check HF_ENDPOINT, any proxy or a Wi-Fi login."
        ) from error
    except OSError as error:
        remedy = "make room and try again" if error.errno == errno.ENOSPC else "set HF_HOME to another folder"
        raise DownloadError(f"Cannot write to {cache_root()} ({error.strerror or error}): {remedy}.") from error


def _refusal(error: errors.HfHubHTTPError, reference: HubReference) -> Error:
    repo, status = reference.repo, error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return DownloadError(f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, then {_SIGN_IN}.")
    if isinstance(error, errors.DisabledRepoError):
        return ModelNotFoundError(f"{repo} has been disabled on the hub: choose another publisher's copy.")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelNotFoundError(f"{repo} has no branch, tag or commit '{reference.revision}': check the address.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return ModelNotFoundError(f"A file of {reference} is missing from the hub: choose another version of it.")
    # To a stranger the hub answers 401 for a repository that does not exist, as for a private one.
    bad_token = "Invalid credentials" in error.response.headers.get("X-Error-Message", "")
    if status in (401, 404) and not bad_token:
        local = " or a file or folder here" if Path(repo).parent.is_dir() else ""
        return ModelNotFoundError(
            f"{repo} is not a repository on the hub{local}: check its spelling or, if it is private, {_SIGN_IN}."
        )
    if status == 429 or isinstance(error, errors.EgressLimitError):
        wait = f"{seconds} seconds" if (seconds := asked_pause(error)) else "a few minutes"
        return DownloadError(f"The hub's rate limit is reached: try again in {wait}, or {_SIGN_IN} for a higher one.")
    if status in (401, 403):
        return DownloadError(
            f"The hub refused access to {repo} (HTTP {status}): {_SIGN_IN} to a token that may read it."
        )
    return DownloadError(f"The hub failed with HTTP {status} while fetching {reference}: try again later.")
