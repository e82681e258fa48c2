"""Repositories on the Hugging Face Hub: one commit's file names, and its files by way of the Hub's cache."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from gpuload.storage.access import Access
from gpuload.storage.failures import causes, for_status
from gpuload.storage.local import Folder
from gpuload.storage.store import concurrently

_DOWNLOADS_AT_ONCE = 8


class Commit(NamedTuple):
    repo: str
    sha: str
    names: list[str]  # all its files

    @property
    def url(self) -> str:
        """Its files lie below this."""
        return f"{hub.constants.ENDPOINT}/{self.repo}/resolve/{self.sha}"


def headers(access: Access) -> dict[str, str]:
    """For a request to the Hub. They hold the token."""
    return build_hf_headers(token=access.token, library_name="gpuload")


def commit_or_cache(repo: str, access: Access) -> Commit | Folder:
    """The commit that the revision names now. When the Hub cannot be asked, whatever its cache holds."""
    try:
        if access.local_files_only:
            raise OfflineModeIsEnabled
        timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
        info = hub.model_info(repo, revision=access.revision, token=access.token, timeout=timeout)
    except GatedRepoError:
        raise
    except (RepositoryNotFoundError, HFValidationError):
        failure: OSError = FileNotFoundError(f"'{repo}' is neither a path here nor a Hub repository that you can read")
    except RevisionNotFoundError:
        failure = FileNotFoundError(f"the Hub repository '{repo}' has no revision '{access.revision}'")
    except Exception as error:  # offline mode, or any failure of whichever HTTP client the library uses
        if cached := _cached(repo, access):
            return cached
        failure = _in_words(error, f"'{repo}' is not a path here, and is not in the Hub's cache")
    else:
        return Commit(repo, str(info.sha), [file.rfilename for file in info.siblings or ()])
    raise failure


def _cache_dir(access: Access) -> str | None:
    return None if access.cache_dir is None else os.path.expanduser(access.cache_dir)


def _cached(repo: str, access: Access) -> Folder | None:
    try:
        snapshot = hub.snapshot_download(
            repo, revision=access.revision, cache_dir=_cache_dir(access), local_files_only=True, allow_patterns=[]
        )
    except LocalEntryNotFoundError:
        return None
    return Folder(Path(snapshot).absolute())


def _in_words(error: Exception, subject: str) -> OSError:
    """The library's own messages quote URLs, which may be signed."""
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if response is not None:
            return for_status(subject, response.status_code)
        if isinstance(cause, OfflineModeIsEnabled):
            return FileNotFoundError(f"{subject}: HF_HUB_OFFLINE or local_files_only forbids fetching it")
        if "Timeout" in type(cause).__name__:
            return TimeoutError(f"{subject}: the Hub timed out; try again, or raise HF_HUB_ETAG_TIMEOUT")
        if isinstance(cause, OSError) and cause.errno:  # the cache's disk, or the connection
            return OSError(cause.errno, f"{subject}: {cause.strerror}", cause.filename)
    return ConnectionError(f"{subject}: the Hub could not be reached ({type(error).__name__})")


def download(commit: Commit, names: Sequence[str], access: Access) -> Folder:
    """The commit's folder in the cache, with at least these files in it. There must be one."""

    def fetch(name: str, revision: str | None = commit.sha) -> Path:
        try:
            path = hub.hf_hub_download(
                commit.repo, name, revision=revision, token=access.token, cache_dir=_cache_dir(access)
            )
            return Path(path).absolute()
        except GatedRepoError:
            raise
        except Exception as error:
            failure = _in_words(error, f"{commit.repo}/{name}")
        raise failure

    paths = concurrently(fetch, list(dict.fromkeys(names)), _DOWNLOADS_AT_ONCE)
    # Asked by its name, the cache notes which commit the revision is, and can then serve it offline.
    with suppress(FileNotFoundError):  # a push has just removed the file
        fetch(names[0], access.revision)
    return Folder(paths[0].parents[names[0].count("/")])
