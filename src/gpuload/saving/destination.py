"""Where a save goes: what its files are called, and which earlier files go with it.

A checkpoint's *label* is what the names of its files share: "model" for model-00001-of-00002.safetensors and its
index, or "model.fp16" for that variant's. Each loader looks for its own label, so a save must keep it.
"""

import errno
import os
import re
from collections.abc import Collection
from pathlib import Path

from gpuload.errors import listing, printable
from gpuload.readers.filenames import Candidate, find_candidates, label_of
from gpuload.readers.locate import PathLike
from gpuload.readers.source import Origin
from gpuload.storage.local import Folder
from gpuload.storage.urls import without_secrets

MODEL = "model"  # transformers'
ADAPTER = "adapter_model"  # PEFT's
DIFFUSION = "diffusion_pytorch_model"  # diffusers'
_LOADERS_LABELS = (MODEL, DIFFUSION, ADAPTER)
# Mistral's second copy of a model. vLLM takes it in place of the other.
_SECOND_COPY = "consolidated"

# Whoever gives such a name expects a file of that format, and not a folder.
_OTHER_FORMATS = re.compile(
    r"\.(gguf|ggml|onnx|pt|pth|bin|ckpt|pkl|npy|npz|h5|msgpack|json|zip|tar|gz|safetensor|sft)", re.IGNORECASE
)
_URL = re.compile(r"[a-z][a-z0-9+]+:/")  # a Path keeps only one of the slashes


def is_single_file(path: Path) -> bool:
    """Whether a destination is one file. Any other is a folder."""
    return path.name.lower().endswith(".safetensors")


def folder_of(path: Path) -> Path:
    return path.parent if is_single_file(path) else path


def resolve_destination(path: PathLike) -> Path:
    """The absolute path, if a `.safetensors` file or a folder of that name is what the caller can have meant."""
    if _URL.match(os.fspath(path).lstrip()):
        raise ValueError(printable(f"{without_secrets(path)} is a URL; save to a local path, and upload that"))
    path = Path(path).expanduser().absolute()
    if is_single_file(path) or path.is_dir():
        return path
    if _OTHER_FORMATS.fullmatch(path.suffix):
        cause = f"gpuload writes only safetensors, and no {path.suffix} files"
        raise ValueError(printable(f"{path}: {cause}; choose a name without that ending"))
    if path.exists():
        raise NotADirectoryError(errno.ENOTDIR, "A file is in the way of this folder", str(path))
    return path


def is_from(origin: Origin | None, folder: Path) -> bool:
    """Whether this is the folder of the safetensors files that were opened."""
    if origin is None or origin.kind == "gguf":
        return False
    store = origin.sidecars.store
    return isinstance(store, Folder) and store.path.resolve() == folder.resolve()


def _checkpoints_in(folder: Path) -> list[Candidate]:
    names = os.listdir(folder) if folder.is_dir() else []
    return [found for found in find_candidates(names) if found.kind != "gguf"]


def label_for(path: Path, origin: Origin | None) -> str:
    """The label to save under: a named file's own, the source's if the weights go back there, or their loader's."""
    if is_single_file(path):
        return label_of(path.name)
    own = "" if origin is None else _source_label(origin)
    if own and is_from(origin, path):
        return own
    own, _, _variant = own.partition(".")
    if own == ADAPTER:
        return own
    held = {found.label for found in _checkpoints_in(path)}
    for label in _LOADERS_LABELS:
        if label in held and (label != ADAPTER or origin is None):
            return label
    return own if own in _LOADERS_LABELS else MODEL


def _source_label(origin: Origin) -> str:
    """The source's label. It is "" for a GGUF, a file with no extension, and the slices that several ranks saved."""
    name = origin.blob.basename
    return label_of(name) if any(found.kind in ("index", "safetensors") for found in find_candidates([name])) else ""


def has_a_loaders_label(path: Path) -> bool:
    """Whether a named file is the one that a loader takes for its folder's whole model."""
    return path.name in [f"{label}.safetensors" for label in _LOADERS_LABELS]


def index_name(label: str) -> str:
    """The name of a label's index. transformers and diffusers put a variant after "index"."""
    stem, dot, variant = label.partition(".")
    if stem not in _LOADERS_LABELS:
        return f"{label}.safetensors.index.json"
    return f"{stem}.safetensors.index{dot}{variant}.json"


def earlier_weights(path: Path, label: str) -> set[str]:
    """The files that would pass for the new ones, even if no name is the same. A named shard replaces only itself."""
    if is_single_file(path) and not has_a_loaders_label(path):
        return set()
    folder = folder_of(path)
    held = _checkpoints_in(folder)
    if label == MODEL:
        _require_no_second_copy(folder, [found for found in held if found.label == _SECOND_COPY])
    earlier = [found for found in held if found.label == label.lower() or (found.kind, label) == ("ranks", MODEL)]
    return {name for found in earlier for name in found.names}


def _require_no_second_copy(folder: Path, copies: Collection[Candidate]) -> None:
    if copies:
        names = listing(name for found in copies for name in found.names)
        cause = f"{printable(folder)} holds {names}, which vLLM would go on loading in place of the new weights"
        raise FileExistsError(f"{cause}; remove that copy, or save to another folder")
