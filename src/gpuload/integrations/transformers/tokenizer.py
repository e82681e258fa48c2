"""`load_tokenizer`: a GGUF's own tokenizer, or that of a folder."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, Source, origin_of
from gpuload.errors import CheckpointError, file_error
from gpuload.integrations.transformers.companions import TOKENIZER, VOCABULARIES, Files, read_files
from gpuload.integrations.transformers.configuration import import_transformers
from gpuload.readers.locate import PathLike, find_matching, locate_companions
from gpuload.readers.sidecars import Sidecars
from gpuload.readers.source import Origin
from gpuload.storage.access import Access
from gpuload.storage.local import Folder
from gpuload.storage.store import Store

_NEEDED = (*TOKENIZER, "config.json")  # which may be all that names the tokenizer's class
_OPTIONS_FOR_WEIGHTS = ("names", "experts", "variant")  # the options of `open` that are not those of `Access`


def load_tokenizer(source: Source, **open_options: Any) -> Any:
    """Load a transformers tokenizer, with the model's special tokens and chat template.

        tokenizer = gpuload.load_tokenizer("model.gguf")

    Args:
        source: What `gpuload.open` takes. A GGUF gives the tokenizer in its metadata. A folder or a Hub id gives the
            one in its tokenizer files, or else that of its GGUF.
        **open_options: The options of `gpuload.open`.
    """
    import_transformers()
    for key in open_options:
        if key not in checkpoints.OPEN_OPTIONS:
            raise TypeError(f"load_tokenizer() got an unexpected keyword argument {key!r}")

    # Tokenizer files are looked for first, so that a Hub id downloads no weights.
    if isinstance(source, str | os.PathLike) and not _names_a_file(os.fspath(source)):
        access = Access(**{key: value for key, value in open_options.items() if key not in _OPTIONS_FOR_WEIGHTS})
        own = _own_tokenizer(source, access)
        if own is not None:
            return own

    if not isinstance(source, Checkpoint):
        open_options["names"] = "stored"  # the architecture need not be known
    origin = origin_of(checkpoints.open_source(source, **open_options))
    if origin.kind == "gguf":
        return from_gguf(origin)
    return _from_folder(origin.sidecars.store)


def from_gguf(origin: Origin) -> Any:
    """Build the tokenizer in a GGUF's metadata."""
    from gpuload.integrations.transformers.gguf_tokenizer.build import build_tokenizer  # it imports transformers

    return build_tokenizer(origin.metadata, origin.blob)


def saved_files(tokenizer: Any) -> Files:
    """Return the files that the tokenizer's `save_pretrained` writes."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        return read_files(Folder(Path(scratch)), TOKENIZER)


def from_files(files: Files, where: object) -> Any:
    """Load a tokenizer as `AutoTokenizer` would from a folder with these files. Errors name the source as `where`."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).parent.mkdir(exist_ok=True)
            Path(scratch, name).write_bytes(content)
        return _from_path(Path(scratch), where)


def _names_a_file(source: str) -> bool:
    """Whether the source is one file, rather than a folder or a Hub id."""
    path, _, _query = source.partition("?")
    return os.path.isfile(os.path.expanduser(source)) or path.lower().endswith(".gguf")


def _own_tokenizer(source: PathLike, access: Access) -> Any:
    """Load the tokenizer files of a folder or a Hub id, whatever its weights are. None if they make no tokenizer."""
    try:
        folder = locate_companions(source, _NEEDED, access)
    except FileNotFoundError:  # a repository with only GGUFs, or one that is absent, which `open` will report
        return None
    if find_matching(folder, VOCABULARIES):
        return _from_folder(folder)
    with suppress(CheckpointError):  # a few need no vocabulary, but beside a GGUF these are only leftovers
        return _from_folder(folder)
    return None


def _from_folder(folder: Store) -> Any:
    """Load the tokenizer in a folder's files. Raises if its class needs a vocabulary and the folder has none."""
    names = set(find_matching(folder, TOKENIZER))
    if not names:
        raise _no_vocabulary(folder)
    Sidecars(folder).get("config.json")  # transformers reads it too, and would loop over any count that it claims
    if isinstance(folder, Folder):
        tokenizer = _from_path(folder.path, folder)
    else:
        tokenizer = from_files(read_files(folder, _NEEDED), folder)
    # Given no vocabulary, transformers builds an empty tokenizer, which encodes every text to nothing.
    vocabulary_names = set(tokenizer.vocab_files_names.values()) - {"tokenizer_config.json"}
    has_vocabulary = names & vocabulary_names or find_matching(folder, VOCABULARIES)
    if vocabulary_names and not has_vocabulary:
        raise _no_vocabulary(folder)
    return tokenizer


def _from_path(path: Path, where: object) -> Any:
    try:
        return import_transformers().AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except (OSError, ImportError):
        raise
    except Exception as error:  # each class, and `tokenizers`, fails in its own way
        cause = " ".join(str(error).split())
        raise file_error(where, f"transformers cannot load its tokenizer ({cause})") from error


def _no_vocabulary(folder: Store) -> CheckpointError:
    return file_error(folder, "it holds no tokenizer; take the tokenizer from the original model's folder or Hub id")
