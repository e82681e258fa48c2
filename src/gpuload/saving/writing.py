"""Write weights through `safetensors`, one shard in memory at a time. A folder is always whole: old, or new."""

import errno
import os
import re
import shutil
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from gpuload.errors import listing, printable
from gpuload.layout import quantized
from gpuload.quant.tensor import QuantTensor
from gpuload.readers import rank_slices
from gpuload.saving import destination
from gpuload.saving.config_json import as_json
from gpuload.saving.disk import files_below, make_parents
from gpuload.saving.replacing import replace_files

SHARD_BYTES = 5 * 10**9

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_ERRNO_IN_MESSAGE = re.compile(r"\(os error (\d+)\)")  # as Rust words it


class Shards(NamedTuple):
    """The files of weights that a save writes.

    Two shards with the label "model" have the `entry` model.safetensors.index.json, and the `tensors`
    {"model-00001-of-00002.safetensors": ["a", "b"], "model-00002-of-00002.safetensors": ["c"]}.
    """

    label: str
    tensors: dict[str, list[str]]  # the names of each file's tensors
    nbytes: int  # of all the tensors

    @property
    def entry(self) -> str:
        """The file that a loader opens first: the index, or the only shard."""
        return destination.index_name(self.label) if len(self.tensors) > 1 else next(iter(self.tensors))


def plan_shards(path: Path, label: str, sizes: Mapping[str, int], shard_bytes: int = SHARD_BYTES) -> Shards:
    """Share tensors of these sizes among files, in order. A tensor over `shard_bytes` gets a file of its own."""
    from huggingface_hub import split_state_dict_into_shards_factory  # slow to import

    if "__metadata__" in sizes:
        raise ValueError("safetensors keeps the name '__metadata__' for itself; rename that tensor")
    nbytes = sum(sizes.values())
    if destination.is_single_file(path):
        return Shards(label, {path.name: list(sizes)}, nbytes)
    split = split_state_dict_into_shards_factory(
        dict(sizes), get_storage_size=int, filename_pattern="{suffix}.safetensors", max_shard_size=shard_bytes
    )
    by_ending = split.filename_to_tensors or {".safetensors": []}  # no tensors still make a file
    return Shards(label, {label + ending: names for ending, names in by_ending.items()}, nbytes)


def filter_metadata(metadata: Mapping[str, Any], is_raw: bool) -> dict[str, str]:
    """What is still true of a safetensors file's metadata. `is_raw` says that quantized weights were not decoded."""
    if "general.architecture" in metadata:  # a GGUF's is of llama.cpp's names and types
        return {}
    kept = {key: value for key, value in metadata.items() if isinstance(value, str) and key != rank_slices.METADATA_KEY}
    return kept if is_raw else quantized.strip_descriptions(kept) | {"format": "pt"}


def write_weights(
    path: Path,
    shards: Shards,
    fetch: Callable[[list[str]], Mapping[str, torch.Tensor]],
    overwrite: bool,
    metadata: Mapping[str, str] = _NOTHING,
    extras: Mapping[str, bytes] = _NOTHING,
    amended: Mapping[str, bytes] = _NOTHING,
    companions: Sequence[str] = (),
) -> None:
    """Write one `.safetensors` file, or a folder of shards.

    Args:
        path: The file or the folder, as `resolve_destination` gives it.
        shards: The files of weights.
        fetch: Gives the tensors of one shard, from their names.
        overwrite: Whether files that are there may be replaced.
        metadata: For each shard's header.
        extras: The other files to write, by name.
        amended: New content for files that are there, which needs no `overwrite`.
        companions: Globs for the files that go away with an earlier checkpoint in the folder.
    """
    folder = destination.folder_of(path)
    if len(shards.tensors) > 1:
        extras = {**extras, shards.entry: _index_json(shards)}

    def outdated() -> set[str]:
        """The files that this save replaces or removes. It raises if that is not allowed."""
        names = {name for name in (*shards.tensors, *extras) if os.path.lexists(folder / name)}
        earlier = destination.earlier_weights(path, shards.label)
        if earlier:
            names |= earlier | _find_files(folder, companions)
        _require_replaceable(folder, sorted(names), overwrite)
        return names | amended.keys()

    with replace_files(folder, outdated) as scratch:
        for shard, names in shards.tensors.items():
            _write_shard(fetch(names), {"format": "pt", **metadata}, scratch / shard, folder / shard)
        for name, content in {**extras, **amended}.items():
            make_parents(scratch / name)
            (scratch / name).write_bytes(content)
        earlier = sorted(destination.earlier_weights(path, shards.label))
        for name in files_below(scratch):
            is_of_the_weights = name in shards.tensors or name == shards.entry
            _inherit_access(scratch / name, [folder / each for each in (name, *(earlier if is_of_the_weights else ()))])


def _index_json(shards: Shards) -> bytes:
    weight_map: dict[str, str] = {}
    for shard, names in shards.tensors.items():
        weight_map |= dict.fromkeys(names, shard)
    return as_json({"metadata": {"total_size": shards.nbytes}, "weight_map": weight_map})


def _find_files(folder: Path, globs: Sequence[str]) -> set[str]:
    files = [path for glob in globs for path in folder.glob(glob) if not path.is_dir()]
    return {file.relative_to(folder).as_posix() for file in files}


def _inherit_access(new: Path, predecessors: Sequence[Path]) -> None:
    """Give a file the mode and the group of the first that it replaces, so that a private file stays private."""
    for old in predecessors:
        if old.is_file():
            status = old.stat()
            with suppress(PermissionError):  # only a group's members may give it a file
                shutil.chown(new, group=status.st_gid)
            new.chmod(stat.S_IMODE(status.st_mode))
            return


def _require_replaceable(folder: Path, names: list[str], overwrite: bool) -> None:
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(errno.EISDIR, "A folder is in the way of this file", str(folder / name))
    if names and not overwrite:
        remedy = "to replace, pass overwrite=True or --overwrite"
        raise FileExistsError(f"{printable(folder)} already holds {listing(names)}; {remedy}")


def _write_shard(tensors: Mapping[str, torch.Tensor], metadata: dict[str, str], path: Path, final_path: Path) -> None:
    """Write to `path`. An error names `final_path`, which the user knows."""
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors makes its files private, whatever the umask
    try:
        save_file(_to_plain_tensors(tensors), path, metadata=metadata)
    except SafetensorError as error:
        quoted = _ERRNO_IN_MESSAGE.search(str(error))
        if quoted is None:
            raise OSError(printable(f"{final_path}: {error}")) from error
        number = int(quoted.group(1))
        raise OSError(number, os.strerror(number), str(final_path)) from None
    path.chmod(usual_mode)


def _to_plain_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors as safetensors takes them: dense, contiguous, on the CPU, and each in memory of its own."""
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
