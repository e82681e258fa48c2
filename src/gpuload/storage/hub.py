"""Repositories on the Hugging Face Hub, by way of its cache."""

from collections.abc import Iterable
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from gpuload.storage.local import Folder


def names_or_cache(repo: str) -> list[str] | Folder:
    """The repository's files, down to one folder. When the Hub cannot be asked, whatever its cache holds."""
    try:
        info = hub.model_info(repo)
    except GatedRepoError:
        raise
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise FileNotFoundError(f"'{repo}' is neither a path here nor a Hub repository that you can read") from error
    except Exception as error:  # offline mode, or any failure of whichever HTTP client the library uses
        try:
            return Folder(Path(hub.snapshot_download(repo, local_files_only=True, allow_patterns=[])))
        except LocalEntryNotFoundError:
            cause = f"is not a path here, is not in the Hub's cache, and could not be fetched: {error}"
            raise FileNotFoundError(f"'{repo}' {cause}") from error
    return [file.rfilename for file in info.siblings or () if file.rfilename.count("/") <= 1]


def download(repo: str, names: Iterable[str]) -> Folder:
    """The repository's folder in the cache, with at least these files in it."""
    escapes = {ord(wildcard): f"[{wildcard}]" for wildcard in "*?["}
    patterns = [name.translate(escapes) for name in names]
    return Folder(Path(hub.snapshot_download(repo, allow_patterns=patterns)))
