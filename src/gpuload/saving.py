"""Write weights through `safetensors`, one shard in memory at a time. A folder is always whole: old, or new."""

import errno
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from gpuload.errors import listing, printable
from gpuload.quant.tensor import QuantTensor
from gpuload.readers.filenames import candidates
from gpuload.readers.locate import PathLike
from gpuload.storage.disk import make_parents
from gpuload.storage.replacing import replacing

SHARD_BYTES = 5 * 10**9
INDEX = "model.safetensors.index.json"

# Whoever gives such a name expects a file of that format, and not a folder.
_OTHER_FORMATS = re.compile(
    r"\.(gguf|ggml|onnx|pt|pth|bin|ckpt|pkl|npy|npz|h5|msgpack|json|zip|tar|gz|safetensor|sft)", re.IGNORECASE
)
_URL = re.compile(r"[a-z][a-z0-9+]+:/")  # a Path keeps only one of the slashes
_ERRNO_IN_MESSAGE = re.compile(r"\(os error (\d+)\)")  # as Rust words it


def is_single_file(path: Path) -> bool:
    """Whether a destination is one file. Any other is a folder."""
    return path.name.lower().endswith(".safetensors")


def checked_destination(path: PathLike) -> Path:
    """The absolute path, if a `.safetensors` file or a folder of that name is what the caller can have meant."""
    if _URL.match(os.fspath(path)):
        raise ValueError(printable(f"{path} is a URL; save to a local path, and upload that"))
    path = Path(path).expanduser().absolute()
    if is_single_file(path) or path.is_dir():
        return path
    if _OTHER_FORMATS.fullmatch(path.suffix):
        cause = f"gpuload writes only safetensors, and no {path.suffix} files"
        raise ValueError(printable(f"{path}: {cause}; choose a name without that ending"))
    if path.exists():
        raise NotADirectoryError(errno.ENOTDIR, "A file is in the way of this folder", str(path))
    return path


def write_weights(
    path: PathLike,
    sizes: Mapping[str, int],
    fetch: Callable[[list[str]], Mapping[str, torch.Tensor]],
    *,
    overwrite: bool,
    shard_bytes: int = SHARD_BYTES,
    extras: Mapping[str, bytes] | None = None,
    companions: Sequence[str] = (),
) -> None:
    """Write one `.safetensors` file, or a folder of shards.

    Args:
        path: The file or the folder.
        sizes: Each tensor's name and bytes, in the order in which they are to be written.
        fetch: Gives the tensors of one shard, from their names.
        overwrite: Whether files that are there may be replaced.
        shard_bytes: The largest shard, unless one tensor is larger.
        extras: The other files to write, by name.
        companions: Globs for the files that go away with an earlier checkpoint in the folder.
    """
    path = checked_destination(path)
    if "__metadata__" in sizes:
        raise ValueError("safetensors keeps the name '__metadata__' for itself; rename that tensor")
    extras = dict(extras or {})
    if is_single_file(path):
        folder = path.parent
        shards = {path.name: list(sizes)}
    else:
        folder = path
        shards = _shards(sizes, shard_bytes)
    if len(shards) > 1:
        extras[INDEX] = _index(shards, sum(sizes.values()))

    def outdated() -> set[str]:
        """The files that this save replaces or removes. It raises if that is not allowed."""
        names = {name for name in (*shards, *extras) if os.path.lexists(folder / name)}
        if not is_single_file(path):
            names |= _earlier_checkpoint(folder, companions)
        _require_replaceable(folder, sorted(names), overwrite)
        return names

    with replacing(folder, outdated) as scratch:
        for shard, names in shards.items():
            _write_shard(fetch(names), scratch / shard, folder / shard)
        for name, content in extras.items():
            make_parents(scratch / name)
            (scratch / name).write_bytes(content)


def _shards(sizes: Mapping[str, int], shard_bytes: int) -> dict[str, list[str]]:
    """Each file's name, and the names of its tensors."""
    from huggingface_hub import split_state_dict_into_shards_factory  # slow to import

    split = split_state_dict_into_shards_factory(
        dict(sizes), get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=shard_bytes
    )
    return split.filename_to_tensors or {"model.safetensors": []}  # no tensors still make a file


def _index(shards: Mapping[str, list[str]], total_bytes: int) -> bytes:
    weight_map: dict[str, str] = {}
    for shard, names in shards.items():
        weight_map |= dict.fromkeys(names, shard)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    return json.dumps(index, indent=2).encode()


def _earlier_checkpoint(folder: Path, companions: Sequence[str]) -> set[str]:
    """The files of a checkpoint that is there. They would pass for the new one's, even if no name is the same."""
    names = set()
    for candidate in candidates(os.listdir(folder)):
        if candidate.label == "model" and candidate.kind != "gguf":
            names.update(candidate.names)
    if not names:
        return names
    for glob in companions:
        files = [path for path in folder.glob(glob) if not path.is_dir()]
        names.update(file.relative_to(folder).as_posix() for file in files)
    return names


def _require_replaceable(folder: Path, names: list[str], overwrite: bool) -> None:
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(errno.EISDIR, "A folder is in the way of this file", str(folder / name))
    if names and not overwrite:
        remedy = "to replace, pass overwrite=True or --overwrite"
        raise FileExistsError(f"{printable(folder)} already holds {listing(names)}; {remedy}")


def _write_shard(tensors: Mapping[str, torch.Tensor], path: Path, final_path: Path) -> None:
    """Write to `path`. An error names `final_path`, which the user knows."""
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors makes its files private, whatever the umask
    try:
        save_file(_plain(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        quoted = _ERRNO_IN_MESSAGE.search(str(error))
        if quoted is None:
            raise OSError(printable(f"{final_path}: {error}")) from error
        number = int(quoted.group(1))
        raise OSError(number, os.strerror(number), str(final_path)) from None
    path.chmod(usual_mode)


def _plain(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Dense, on the CPU, and each in memory of its own that holds just its values."""
    plain = {}
    storages = set()
    for name, tensor in tensors.items():
        dense = tensor.dequantize() if isinstance(tensor, QuantTensor) else tensor.detach()
        dense = dense.cpu().resolve_conj().resolve_neg().contiguous()
        if dense.untyped_storage().data_ptr() in storages:  # safetensors refuses these, and tied weights are such
            dense = dense.clone()
        storages.add(dense.untyped_storage().data_ptr())
        plain[name] = dense
    return plain
