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
from gpuload.readers.choose import candidates
from gpuload.readers.locate import PathLike
from gpuload.storage.replacing import replacing

SHARD_BYTES = 5 * 10**9
INDEX = "model.safetensors.index.json"

# Whoever gives such a name expects a file of that format, and not a folder.
_OTHER_FORMATS = (
    *(".gguf", ".ggml", ".onnx", ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".npy", ".npz", ".h5", ".msgpack"),
    *(".json", ".zip", ".tar", ".gz", ".safetensor", ".sft"),
)
_URL = re.compile(r"[a-z][a-z0-9+]+:/")  # a Path keeps only one of the slashes
_OS_ERROR = re.compile(r"\(os error (\d+)\)")


def is_single_file(path: Path) -> bool:
    return path.name.lower().endswith(".safetensors")


def checked_destination(path: PathLike) -> Path:
    """The absolute path, if a `.safetensors` file or a folder of that name is what the caller can have meant."""
    if _URL.match(os.fspath(path)):
        raise ValueError(printable(f"{path} is a URL; save to a local path, and upload that"))
    path = Path(path).expanduser().absolute()
    if is_single_file(path) or path.is_dir():
        return path
    if path.suffix.lower() in _OTHER_FORMATS:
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

    `sizes` gives every tensor's name and bytes, and `fetch` the tensors of one shard. `extras` are the other files to
    write. `companions` are globs for the files that go away with an earlier checkpoint in the folder.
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
        names = {name for name in (*shards, *extras) if os.path.lexists(folder / name)}
        if not is_single_file(path):
            names |= _earlier_checkpoint(folder, companions)
        _require_replaceable(folder, sorted(names), overwrite)
        return names

    with replacing(folder, outdated) as scratch:
        for shard, names in shards.items():
            _write_shard(fetch(names), scratch / shard, folder / shard)
        for name, content in extras.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(content)


def _shards(sizes: Mapping[str, int], shard_bytes: int) -> dict[str, list[str]]:
    """Each file's name, and the names of its tensors."""
    from huggingface_hub import split_state_dict_into_shards_factory  # slow to import

    split = split_state_dict_into_shards_factory(
        dict(sizes), get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=shard_bytes
    )
    return split.filename_to_tensors or {"model.safetensors": []}


def _index(shards: Mapping[str, list[str]], total_bytes: int) -> bytes:
    weight_map = {name: shard for shard, names in shards.items() for name in names}
    return json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2).encode()


def _earlier_checkpoint(folder: Path, companions: Sequence[str]) -> set[str]:
    """Its files would be mistaken for the new one's, even where no name is the same."""
    names = set()
    for candidate in candidates(os.listdir(folder)):
        if candidate.label == "model" and candidate.kind != "gguf":
            names.update(candidate.names)
    if names:
        for glob in companions:
            names.update(file.relative_to(folder).as_posix() for file in folder.glob(glob) if not file.is_dir())
    return names


def _require_replaceable(folder: Path, names: list[str], overwrite: bool) -> None:
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(errno.EISDIR, "A folder is in the way of this file", str(folder / name))
    if names and not overwrite:
        remedy = "to replace, pass overwrite=True or --overwrite"
        raise FileExistsError(f"{printable(folder)} already holds {listing(names)}; {remedy}")


def _write_shard(tensors: Mapping[str, torch.Tensor], path: Path, final_path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes its files private, whatever the umask
    try:
        save_file(_plain(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        number = _OS_ERROR.search(str(error))
        if number is None:
            raise OSError(printable(f"{final_path}: {error}")) from error
        raise OSError(int(number[1]), os.strerror(int(number[1])), str(final_path)) from None
    path.chmod(mode)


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
