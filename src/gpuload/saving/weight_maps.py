"""What a weight map becomes on disk. Its experts have been stacked since they were stored, and its weights decoded."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpuload.checkpoint import Checkpoint, has_stored_names, is_whole, origin_of, tensors_of
from gpuload.errors import printable
from gpuload.layout import experts, quantized
from gpuload.layout.schemes.part_names import PART_NAMES
from gpuload.readers.filenames import find_candidates
from gpuload.readers.locate import PathLike
from gpuload.readers.sidecars import QUANTIZATION_SIDECARS, Sidecars
from gpuload.runtime.devices import DTYPES
from gpuload.saving import config_json, destination, writing
from gpuload.storage.local import Folder

Weights = Mapping[str, torch.Tensor]

_MODEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NAMES_A_MODEL = ("model_type", "_class_name")  # in transformers' config.json, and in diffusers'


class _SavedTensor(NamedTuple):
    """A tensor of the file: one of the map's, or one expert of it."""

    tensor: torch.Tensor
    expert: int | None = None

    @property
    def nbytes(self) -> int:
        shape = self.tensor.shape if self.expert is None else self.tensor.shape[1:]
        return math.prod(shape) * self.tensor.itemsize

    def select(self) -> torch.Tensor:
        return self.tensor if self.expert is None else self.tensor[self.expert]


class _SidecarChanges(NamedTuple):
    """What a save does to the other files of its folder."""

    new: dict[str, bytes]
    amended: dict[str, bytes]  # the folder's own, which stay what they were but for a few fields
    removed: tuple[str, ...] = ()


def save(
    weights: Weights, metadata: Mapping[str, Any], source: Checkpoint | None, path: PathLike, overwrite: bool
) -> None:
    """Do the work of `WeightMap.save`. `source` is the checkpoint that the weights were loaded from, if known."""
    for name, tensor in weights.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(printable(f"only tensors can be saved, and {name!r} is of type {type(tensor).__name__}"))
    path = destination.resolve_destination(path)
    origin = None if source is None else origin_of(source)
    label = destination.label_for(path, origin)
    is_raw = _holds_parts(weights) if source is None else has_stored_names(source)
    is_the_folders_model = _is_the_folders_model(path, source, is_raw)

    entries = _unstack(weights, source)
    if is_the_folders_model and source is not None:
        for name in quantized.activation_parts(tensors_of(source)):
            entries.pop(name, None)
    shards = writing.plan_shards(path, label, {name: entry.nbytes for name, entry in entries.items()})
    others = _SidecarChanges({}, {})
    if is_the_folders_model:
        others = _plan_sidecars(path, shards, weights, source, is_raw)

    def fetch(names: list[str]) -> Weights:
        return {name: entries[name].select() for name in names}

    kept_metadata = writing.filter_metadata(metadata, is_raw)
    writing.write_weights(
        path, shards, fetch, overwrite, kept_metadata, others.new, others.amended, companions=others.removed
    )


def _holds_parts(weights: Weights) -> bool:
    """Whether there are codes and scales as a file stores them."""
    return any(name.rpartition(".")[2] in PART_NAMES for name in weights)


def _is_the_folders_model(path: Path, source: Checkpoint | None, is_raw: bool) -> bool:
    """Whether the folder's configuration is to describe what is written."""
    if not destination.is_single_file(path) or destination.has_a_loaders_label(path):
        return True
    if source is None or not destination.is_from(origin_of(source), path.parent):
        return False
    if path.name != origin_of(source).blob.basename:
        return False
    is_a_shard = any(found.total > 1 for found in find_candidates([path.name]))
    if is_a_shard and not is_raw and any(map(quantized.is_scaled, tensors_of(source).values())):
        cause = "it is one shard of a quantized checkpoint, and the others would not fit decoded weights"
        raise ValueError(printable(f"{path}: {cause}; load and save the whole folder, or load with names='stored'"))
    return not is_a_shard


def _unstack(weights: Weights, source: Checkpoint | None) -> dict[str, _SavedTensor]:
    """The tensors to write, with stacked experts apart again, as transformers and vLLM read them."""
    entries: dict[str, _SavedTensor] = {}
    for name, tensor in weights.items():
        parts = {name: _SavedTensor(tensor)}
        if _is_stacked(name, weights, source):
            parts = {experts.numbered_name(name, number): _SavedTensor(tensor, number) for number in range(len(tensor))}
        for part_name, entry in parts.items():
            if entries.setdefault(part_name, entry) is not entry:
                raise ValueError(printable(f"the map holds '{part_name}' both alone and stacked; remove one"))
    return entries


def _is_stacked(name: str, weights: Weights, source: Checkpoint | None) -> bool:
    if "experts." not in name or not weights[name].dim():
        return False
    if source is not None and has_stored_names(source):
        return False
    if source is not None and name in source and origin_of(source).kind != "gguf":
        return experts.was_stacked(name, tensors_of(source)[name])
    return experts.looks_stacked(name, weights)


def _plan_sidecars(
    path: Path, shards: writing.Shards, weights: Weights, source: Checkpoint | None, is_raw: bool
) -> _SidecarChanges:
    """Plan the JSON files. A folder keeps its configuration, unless it has none or another model's."""
    own = Sidecars(Folder(destination.folder_of(path)))
    source_sidecars = None if source is None or origin_of(source).kind == "gguf" else origin_of(source).sidecars
    is_all_of_it = source is not None and is_whole(source) and source.keys() <= weights.keys()
    may_copy = source_sidecars is not None and is_all_of_it and not destination.is_single_file(path)

    def copy_from_source(names: Iterable[str]) -> dict[str, bytes]:
        """The source's files of these names, where they differ from the folder's."""
        contents = {name: source_sidecars.get(name) for name in names} if source_sidecars and may_copy else {}
        return {name: config_json.as_json(each) for name, each in contents.items() if each not in (None, own.get(name))}

    if shards.label == destination.ADAPTER:  # a config.json beside it is its base model's
        return _SidecarChanges(copy_from_source(["adapter_config.json"]), {})

    held = own.get("config.json")
    source_config = (source_sidecars and source_sidecars.get("config.json")) or {}
    is_another_models = held is not None and any(held.get(key) != source_config.get(key) for key in _NAMES_A_MODEL)
    takes_the_sources = may_copy and bool(source_config) and (held is None or is_another_models)
    config = source_config if takes_the_sources else held
    new = copy_from_source(["generation_config.json"]) if takes_the_sources else {}
    if is_raw:
        new |= copy_from_source(QUANTIZATION_SIDECARS)
    removed = () if is_raw else QUANTIZATION_SIDECARS
    if config is None:
        return _SidecarChanges(new, {}, removed)

    fields = copy.deepcopy(dict(config))
    if not is_raw:
        config_json.copy_quantization(fields, {})
    elif source_config:
        config_json.copy_quantization(fields, source_config)
    dtype = _new_dtype(weights, source)
    if dtype is not None and not (is_raw and _holds_parts(weights)):
        config_json.set_dtype(fields, dtype)
    if "transformers_weights" in fields and "." not in shards.label:  # a variant is asked for by name
        fields["transformers_weights"] = shards.entry

    content = {"config.json": config_json.as_json(fields)}
    if takes_the_sources:
        return _SidecarChanges(new | content, {}, removed)
    return _SidecarChanges(new, {} if fields == config else content, removed)


def _new_dtype(weights: Weights, source: Checkpoint | None) -> torch.dtype | None:
    """The dtype of most of the values. None if the source stores them so too, and its configuration stands."""
    written = Counter[torch.dtype]()
    for tensor in weights.values():
        if tensor.dtype in _MODEL_DTYPES:
            written[tensor.dtype] += tensor.numel()
    stored = Counter[torch.dtype | None]()
    if source is not None and origin_of(source).kind != "gguf":
        for lazy_tensor in source.values():
            stored[DTYPES.get(lazy_tensor.format)] += math.prod(lazy_tensor.shape)
    dtype = max(written, key=written.__getitem__, default=None)
    return None if dtype == max(stored, key=stored.__getitem__, default=None) else dtype
