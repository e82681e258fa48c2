"""`open` and `Checkpoint`: a model's tensors by name, with nothing but headers read."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuload import lazy, manifest
from gpuload.errors import fault, warn
from gpuload.layout import alike, quantized, shards
from gpuload.layout import experts as expert_layouts
from gpuload.layout import names as naming
from gpuload.layout.llama_cpp import names as llama_cpp
from gpuload.layout.llama_cpp.undo import UnknownConversionError
from gpuload.layout.roles import parse_name
from gpuload.layout.selection import Names, Pattern
from gpuload.lazy import LazyTensor
from gpuload.readers import source as sources
from gpuload.readers.header import collector_paused
from gpuload.readers.locate import PathLike
from gpuload.readers.source import Contents, Origin

NAMES = ("auto", "hf", "stored", "llama")
EXPERTS = ("stacked", "fused", "separate")

Tensors = dict[str, LazyTensor]


@dataclass(frozen=True)
class Stats:
    tensors: int
    elements: int
    nbytes: int
    layers: int
    bits_per_weight: float
    formats: dict[str, int]  # tensors of each


class Options(NamedTuple):
    """The arguments of `open`."""

    names: str = "auto"
    experts: str = "stacked"
    variant: str | None = None


class _Opening(NamedTuple):
    """What a checkpoint shares with every checkpoint that is derived from it."""

    origin: Origin
    options: Options
    rope: Tensors  # the GGUF tensors that are configuration


class Checkpoint(Mapping[str, LazyTensor]):
    """A read-only mapping from names to tensors that have not been read. `gpuload.open` makes one."""

    def __init__(self, tensors: Tensors, opening: _Opening) -> None:
        self._tensors = tensors
        self._opening = opening

    def __getitem__(self, name: str) -> LazyTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """A GGUF's keys and values, or safetensors' `__metadata__`."""
        return self._opening.origin.metadata

    @property
    def config(self) -> Mapping[str, Any]:
        """A copy of the `config.json` beside the weights. It is empty if there is none."""
        return copy.deepcopy(self._opening.origin.sidecars.get("config.json") or {})

    @property
    def stats(self) -> Stats:
        elements = sum(math.prod(tensor.shape) for tensor in self.values())
        nbytes = sum(tensor.nbytes for tensor in self.values())
        layers = {parse_name(name).layer for name in self} - {None}
        formats = Counter(tensor.format for tensor in self.values())
        bits = 8 * nbytes / elements if elements else 0.0
        return Stats(len(self), elements, nbytes, len(layers), bits, dict(formats.most_common()))

    def select(self, *patterns: Pattern) -> Checkpoint:
        """The tensors that match any of the patterns. Each is a name, a glob, or a function of the name."""
        if not patterns:
            raise ValueError("select() needs at least one pattern")
        names = Names(self._tensors)
        kept = {name for pattern in patterns for name in names.matching(pattern)}
        return with_tensors(self, {name: tensor for name, tensor in self._tensors.items() if name in kept})

    def rename(self, function: Callable[[str], str]) -> Checkpoint:
        """Each tensor under `function(name)`. Two names that collide raise."""
        return with_tensors(self, naming.renamed(self, function))

    def shard(self, dims: Mapping[str, int], *, rank: int, world_size: int) -> Checkpoint:
        """One rank's slice of each tensor that a pattern matches, along that pattern's dimension. Others stay whole."""
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is not in a world of size {world_size}")
        names = Names(self._tensors)
        tensors = dict(self._tensors)
        chosen: dict[str, int] = {}
        for pattern, dim in dims.items():
            for name in names.matching(pattern):
                tensors[name] = shards.share(name, self[name], dim, rank, world_size)
                earlier = chosen.setdefault(name, dim)
                if (earlier - dim) % len(self[name].shape):
                    raise ValueError(f"patterns cut {name!r} along both {earlier} and {dim}; call shard() twice")
        return with_tensors(self, tensors)

    def __repr__(self) -> str:
        return manifest.as_text("Checkpoint", manifest.rows(self))

    def _repr_html_(self) -> str:
        return manifest.as_html("Checkpoint", manifest.rows(self))


# What the rest of gpuload needs of a Checkpoint. These are functions so that they stay out of its public interface.


def origin_of(checkpoint: Checkpoint) -> Origin:
    return checkpoint._opening.origin


def settings_of(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """config.json, flat, where it bears on the weights: not beside a GGUF, and not for stored names."""
    origin, options, _ = checkpoint._opening
    if origin.kind == "gguf" or options.names == "stored":
        return {}
    return origin.sidecars.settings()


def rope_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """The tensors of a GGUF that belong to its configuration."""
    return with_tensors(checkpoint, checkpoint._opening.rope)


def with_tensors(checkpoint: Checkpoint, tensors: Tensors) -> Checkpoint:
    """Other tensors, from the same files."""
    return Checkpoint(tensors, checkpoint._opening)


def with_experts(checkpoint: Checkpoint, layout: str) -> Checkpoint:
    """The same weights with their experts in this layout, unless the names are the stored ones."""
    if checkpoint._opening.options.names == "stored" or expert_layouts.layout_of(checkpoint) == layout:
        return checkpoint
    configured = expert_layouts.configured_count(settings_of(checkpoint))
    return with_tensors(checkpoint, expert_layouts.arranged(checkpoint._tensors, layout, configured))


Source = PathLike | Sequence[PathLike] | Checkpoint


def open(source: Source, *, names: str = "auto", experts: str = "stacked", variant: str | None = None) -> Checkpoint:
    """Read and validate the headers of a file, a folder, a list of files or a Hub id."""
    for option, value, allowed in ("names", names, NAMES), ("experts", experts, EXPERTS):
        if value not in allowed:
            raise ValueError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    options = Options(names, experts, variant)
    if isinstance(source, Checkpoint):
        given = {key: value for key, value in options._asdict().items() if value != Options._field_defaults[key]}
        return opened(source, **given)
    with collector_paused():
        return laid_out(sources.read(source, variant), options)


def opened(source: Source, **options: Any) -> Checkpoint:
    """A Checkpoint stays as it is, so an option that would change it is an error rather than ignored."""
    if not isinstance(source, Checkpoint):
        return open(source, **options)
    opened_with = source._opening.options._asdict()
    for key, value in options.items():
        if opened_with.get(key) != value:
            raise ValueError(f"this Checkpoint was not opened with {key}={value!r}; pass that to gpuload.open()")
    return source


@collector_paused()
def laid_out(contents: Contents, options: Options) -> Checkpoint:
    origin = contents.origin
    rope = {name: lazy.whole(contents.tensors[name]) for name in llama_cpp.ROPE_TENSORS if name in contents.tensors}
    tensors = None
    if options.names != "stored":
        tensors = _from_gguf(contents, options) if origin.kind == "gguf" else _from_safetensors(contents, options)
    if tensors is None:
        stored_names = options._replace(names="stored")
        return Checkpoint(quantized.uncast(_whole(contents.tensors)), _Opening(origin, stored_names, rope))
    if options.names == "llama":
        tensors = naming.in_llama_style(tensors, _model_type(origin))
    return Checkpoint(tensors, _Opening(origin, options, rope))


def _whole(stored: Mapping[str, lazy.Stored]) -> Tensors:
    return {name: lazy.whole(tensor) for name, tensor in stored.items()}


def _from_gguf(contents: Contents, options: Options) -> Tensors | None:
    """None if the conversion is not known, and the file's own names will do."""
    file = contents.origin.blob
    stored = _whole(contents.tensors)
    try:
        tensors = llama_cpp.from_llama_cpp(stored, contents.origin.metadata)
    except UnknownConversionError as error:
        if options.names != "auto":
            cause = f"its Hugging Face form is not known: {error}"
            raise fault(file, f"{cause}; names='stored' gives the file's own") from None
        if llama_cpp.has_llama_cpp_names(stored):
            warn(f"{file}: keeping llama.cpp's names and layout, as {error}; names='stored' pins them")
        return None
    return expert_layouts.arranged(tensors, options.experts)


def _from_safetensors(contents: Contents, options: Options) -> Tensors:
    configured = expert_layouts.configured_count(contents.origin.sidecars.settings())
    quantization = quantized.configured(contents.origin)
    folded = alike.Folded(contents.tensors, {})
    if options.experts != "separate":
        folded = alike.folded(contents.tensors, configured, quantized.variation(quantization))
    tensors = quantized.grouped(_whole(folded.tensors), quantization)
    return expert_layouts.arranged(alike.unfolded(tensors, folded.alike), options.experts, configured)


def _model_type(origin: Origin) -> str:
    if origin.kind == "gguf":
        model_type = origin.metadata.get("general.architecture")
    else:
        model_type = origin.sidecars.settings().get("model_type")
    if not isinstance(model_type, str):
        raise fault(origin.blob, "names='llama' needs the model_type, from a config.json beside the weights")
    return model_type
