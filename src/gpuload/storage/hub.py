"""Repositories on the Hugging Face Hub: one commit's file names, and its files by way of the Hub's cache."""

import os
from collections.abc import Callable, Iterator, Sequence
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

from gpuload.errors import printable
from gpuload.storage.access import Access
from gpuload.storage.local import Folder
from gpuload.storage.remote.failures import TransientError, error_for_status, make_error
from gpuload.storage.remote.retrying import make_retrier
from gpuload.storage.waiting import Result, Waiter, call_in_background, map_concurrently

_DOWNLOADS_AT_ONCE = 8


class Commit(NamedTuple):
    """One state of a repository, which no push changes."""

    repo: str
    sha: str
    names: frozenset[str]  # of all its files

    @property
    def url(self) -> str:
        """The URL below which the commit's files lie."""
        return f"{hub.constants.ENDPOINT}/{self.repo}/resolve/{self.sha}"


def headers(access: Access) -> dict[str, str]:
    """The headers for a request to the Hub, which hold the token."""
    return build_hf_headers(token=access.token, library_name="gpuload")


def find_commit(repo: str, access: Access) -> Commit | Folder:
    """The commit that the revision names now. When the Hub cannot or will not say, whatever its cache holds."""
    return _call_with_retries(lambda: _find_commit(repo, access), access)


def _call_with_retries(call: Callable[[], Result], access: Access) -> Result:
    """Call huggingface_hub. Its calls cannot be cancelled, so an early end leaves them behind on their thread."""
    return make_retrier(access.storage_options).run(lambda _: call_in_background(call), Waiter())


def _find_commit(repo: str, access: Access) -> Commit | Folder:
    reported: Exception
    try:
        if access.local_files_only:
            raise OfflineModeIsEnabled
        timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
        info = hub.model_info(repo, revision=access.revision, token=access.token, timeout=timeout)
        return Commit(repo, str(info.sha), frozenset(file.rfilename for file in info.siblings or ()))
    except HFValidationError:
        raise _no_such_repository(repo) from None
    except GatedRepoError as error:  # its message says how to ask for access
        reported = error
    except RepositoryNotFoundError:  # or a private one, which someone with a token may have put in the cache
        reported = _no_such_repository(repo)
    except RevisionNotFoundError:
        raise FileNotFoundError(f"the Hub repository '{repo}' has no revision '{access.revision}'") from None
    except Exception as error:  # offline mode, or any failure of whichever HTTP client the library uses
        reported = _translate_error(f"'{repo}' is not a path here, and is not in the Hub's cache", error)
    if cached := _folder_in_cache(repo, access):
        return cached
    raise reported  # out here, so that it does not carry the library's error as its context


def _no_such_repository(repo: str) -> OSError:
    return FileNotFoundError(f"'{repo}' is neither a path here nor a Hub repository that you can read")


def _cache_dir(access: Access) -> str | None:
    return None if access.cache_dir is None else os.path.expanduser(access.cache_dir)


def _folder_in_cache(repo: str, access: Access) -> Folder | None:
    """The revision's folder in the cache, with whichever of its files were downloaded before."""
    try:
        snapshot = hub.snapshot_download(
            repo, revision=access.revision, cache_dir=_cache_dir(access), local_files_only=True, allow_patterns=[]
        )
    except LocalEntryNotFoundError:
        return None
    return Folder(Path(snapshot).absolute())


def download(commit: Commit, names: Sequence[str], access: Access) -> Folder:
    """Download one or more files, and return the commit's folder in the cache."""
    names = list(dict.fromkeys(names))
    paths = map_concurrently(
        lambda name: _download_file(commit.repo, commit.sha, name, access), names, _DOWNLOADS_AT_ONCE
    )

    # Only when asked by the revision's name does the cache note which commit that is. It needs that to work offline.
    with suppress(FileNotFoundError):  # a push has just removed the file
        _download_file(commit.repo, access.revision, names[0], access)

    depth = names[0].count("/")
    return Folder(paths[0].parents[depth])


def _download_file(repo: str, revision: str | None, name: str, access: Access) -> Path:
    return _call_with_retries(lambda: _download_once(repo, revision, name, access), access)


def _download_once(repo: str, revision: str | None, name: str, access: Access) -> Path:
    try:
        path = hub.hf_hub_download(repo, name, revision=revision, token=access.token, cache_dir=_cache_dir(access))
        return Path(path).absolute()
    except GatedRepoError:
        raise
    except Exception as error:
        reported = _translate_error(f"{repo}/{name}", error)
    if isinstance(reported, ConnectionError | TimeoutError):  # the Hub has just answered, so this is an outage
        raise TransientError(reported)
    raise reported


def _translate_error(subject: str, error: Exception) -> OSError | TransientError:
    """Our own error for one of huggingface_hub's, whose messages quote URLs that may be signed."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if response is not None:
            return error_for_status(subject, response.status_code, response.headers)
        if isinstance(cause, OfflineModeIsEnabled):
            return make_error(FileNotFoundError, subject, "HF_HUB_OFFLINE or local_files_only forbids fetching it")
        if "Timeout" in type(cause).__name__:
            return make_error(TimeoutError, subject, "the Hub timed out; try again, or raise HF_HUB_ETAG_TIMEOUT")
        if isinstance(cause, OSError) and cause.errno:  # the cache's disk, or the connection
            return OSError(cause.errno, printable(f"{subject}: {cause.strerror}"), cause.filename)
    return make_error(ConnectionError, subject, f"the Hub could not be reached ({type(error).__name__})")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then what led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
