"""Write weights through `safetensors`, one shard in memory at a time, so that a failure leaves no half result."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file

from gpuload.errors import listing
from gpuload.quant.tensor import QuantTensor
from gpuload.readers.choose import candidates
from gpuload.readers.locate import PathLike

SHARD_BYTES = 5 * 10**9
INDEX = "model.safetensors.index.json"


def _shards(sizes: Mapping[str, int], most: int) -> dict[str, list[str]]:
    groups: list[list[str]] = [[]]
    held = 0
    for name, size in sizes.items():
        if groups[-1] and held + size > most:
            groups.append([])
            held = 0
        groups[-1].append(name)
        held += size
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": names for n, names in enumerate(groups, 1)}


def _write_shard(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    plain, storages = {}, set()
    for name, tensor in tensors.items():
        dense = (tensor.dequantize() if isinstance(tensor, QuantTensor) else tensor.detach()).cpu().contiguous()
        # safetensors refuses tensors that share memory, as tied weights do.
        plain[name] = dense.clone() if dense.untyped_storage().data_ptr() in storages else dense
        storages.add(dense.untyped_storage().data_ptr())
    path.touch()
    mode = path.stat().st_mode  # safetensors makes its files private, whatever the umask
    save_file(plain, path, metadata={"format": "pt"})
    path.chmod(mode)


def write_weights(
    path: PathLike,
    sizes: Mapping[str, int],
    fetch: Callable[[list[str]], Mapping[str, torch.Tensor]],
    *,
    overwrite: bool,
    shard_bytes: int = SHARD_BYTES,
    extras: Mapping[str, bytes] | None = None,
) -> None:
    """`sizes` gives every tensor's name and bytes, and `fetch` the tensors of one shard. `extras` are other files."""
    path, extras = Path(path).expanduser(), dict(extras or {})
    is_file = path.suffix.lower() == ".safetensors"
    folder, shards = (path.parent, {path.name: list(sizes)}) if is_file else (path, _shards(sizes, shard_bytes))
    if len(shards) > 1:
        weight_map = {name: shard for shard, names in shards.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        extras[INDEX] = json.dumps(index, indent=2).encode()

    present = set(os.listdir(folder)) if folder.is_dir() else set()
    # Shards of an earlier save would be mistaken for these, even where no name is the same.
    earlier = {
        n for c in candidates(present) if c.label == "model" and c.kind != "gguf" and not is_file for n in c.names
    }
    if not overwrite and (clashes := sorted(earlier | (present & {*shards, *extras}))):
        raise FileExistsError(
            f"{folder} already holds {listing(clashes)}; to replace, pass overwrite=True or --overwrite"
        )

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gpuload-", dir=folder) as scratch:
        for shard, names in shards.items():
            _write_shard(fetch(names), Path(scratch, shard))
        for name, content in extras.items():
            Path(scratch, name).write_bytes(content)
        # Old and new shards must never make up a complete set between them.
        for name in earlier if len(earlier | set(shards)) > 1 else ():
            (folder / name).unlink()
        for name in *shards, *extras:
            os.replace(Path(scratch, name), folder / name)
