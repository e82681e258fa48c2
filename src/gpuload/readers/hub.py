"""Hub ids: download just the files of the checkpoint that was asked for."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from gpuload.errors import fault
from gpuload.readers.choose import choose, read_index
from gpuload.readers.header import SIDECARS


def download(repo: str, variant: str | None, also: Sequence[str]) -> Path:
    """The repository's folder in the Hub's cache. When the Hub cannot be asked, it holds whatever came earlier."""
    try:
        info = hub.model_info(repo)
    except GatedRepoError:
        raise
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise FileNotFoundError(f"'{repo}' is neither a path here nor a Hub repository that you can read") from error
    except Exception as error:  # offline mode, or any failure of whichever HTTP client the library uses
        try:
            return Path(hub.snapshot_download(repo, local_files_only=True, allow_patterns=[]))
        except LocalEntryNotFoundError:
            cause = f"is not a path here, is not in the Hub's cache, and could not be fetched: {error}"
            raise FileNotFoundError(f"'{repo}' {cause}") from error

    names = [file.rfilename for file in info.siblings or () if file.rfilename.count("/") <= 1]
    chosen = choose(repo, names, variant)
    if chosen is None:
        raise fault(repo, "this repository holds no safetensors or GGUF files")

    def fetch(wanted: list[str]) -> Path:
        literal = [name.translate({ord(c): f"[{c}]" for c in "*?["}) for name in wanted]
        return Path(hub.snapshot_download(repo, allow_patterns=literal))

    wanted = chosen.names
    if chosen.kind == "index":
        wanted = wanted + sorted(set(read_index(fetch(wanted[:1]) / wanted[0]).values()))
    beside = [name for name in names if "/" not in name and any(fnmatchcase(name, glob) for glob in (*SIDECARS, *also))]
    return fetch(wanted + beside)
