"""`open` and `Checkpoint`: a model's tensors by name, with nothing but headers read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from gpuload import manifest
from gpuload.errors import fault, warn
from gpuload.layout import experts as expert_layouts
from gpuload.layout import names as naming
from gpuload.layout import quantized, schemes, shards
from gpuload.layout.roles import parse_name
from gpuload.layout.undo import UnknownConversionError
from gpuload.lazy import LazyTensor
from gpuload.readers import source as sources
from gpuload.readers.header import collector_paused, sidecar

NAMES = ("auto", "hf", "stored", "llama")
EXPERTS = ("stacked", "fused", "separate")


@dataclass(frozen=True)
class Stats:
    tensors: int
    elements: int
    nbytes: int
    layers: int
    bits_per_weight: float
    formats: dict[str, int]  # tensors of each


class Origin(NamedTuple):
    """What a checkpoint keeps of where it came from."""

    path: Path
    kind: str
    metadata: Mapping[str, Any]
    config: Mapping[str, Any]  # a safetensors checkpoint's config.json
    rope: dict[str, LazyTensor]  # the GGUF tensors that are configuration
    options: dict[str, Any]


class Checkpoint(Mapping[str, LazyTensor]):
    """A read-only mapping from names to tensors that have not been read. `gpuload.open` makes one."""

    def __init__(self, tensors: dict[str, LazyTensor], origin: Origin) -> None:
        self._tensors, self._origin = tensors, origin

    def __getitem__(self, name: str) -> LazyTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """A GGUF's keys and values, or safetensors' `__metadata__`."""
        return self._origin.metadata

    @property
    def stats(self) -> Stats:
        elements = sum(math.prod(tensor.shape) for tensor in self.values())
        nbytes = sum(tensor.nbytes for tensor in self.values())
        layers = {parse_name(name).layer for name in self} - {None}
        formats = Counter(str(tensor.format) for tensor in self.values())
        bits = 8 * nbytes / elements if elements else 0.0
        return Stats(len(self), elements, nbytes, len(layers), bits, dict(formats.most_common()))

    def select(self, *globs: str) -> Checkpoint:
        """The tensors whose names match any of the patterns."""
        if not globs:
            raise ValueError("select() needs at least one pattern")
        kept = {name for glob in globs for name in self._matching(glob)}
        return Checkpoint({name: tensor for name, tensor in self.items() if name in kept}, self._origin)

    def rename(self, function: Callable[[str], str]) -> Checkpoint:
        """Each tensor under `function(name)`. Two names that collide raise."""
        return Checkpoint(naming.renamed(self, function), self._origin)

    def shard(self, dims: Mapping[str, int], *, rank: int, world_size: int) -> Checkpoint:
        """One rank's slice of each tensor that a pattern matches, along that pattern's dimension. Others stay whole."""
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is not in a world of size {world_size}")
        tensors, chosen = dict(self._tensors), dict[str, int]()
        for glob, dim in dims.items():
            for name in self._matching(glob):
                tensors[name] = shards.share(name, self[name], dim, rank, world_size)
                if (chosen.setdefault(name, dim) - dim) % len(self[name].shape):
                    raise ValueError(f"patterns cut {name!r} along both {chosen[name]} and {dim}; call shard() twice")
        return Checkpoint(tensors, self._origin)

    def _matching(self, glob: str) -> list[str]:
        names = [name for name in self if name == glob or fnmatchcase(name, glob)]
        if not names:
            raise ValueError(
                f"the pattern {glob!r} matches no tensor; it must match a whole name, as '*.q_proj.*' does"
            )
        return names

    def _rows(self) -> list[manifest.Row]:
        return [manifest.Row(name, 1, str(t.format), t.shape, t.nbytes) for name, t in self.items()]

    def __repr__(self) -> str:
        return manifest.as_text("Checkpoint", self._rows())

    def _repr_html_(self) -> str:
        return manifest.as_html("Checkpoint", self._rows())


Source = sources.PathLike | Sequence[sources.PathLike] | Checkpoint


def open(source: Source, *, names: str = "auto", experts: str = "stacked", variant: str | None = None) -> Checkpoint:
    """Read and validate the headers of a file, a folder, a list of files or a Hub id."""
    for option, value, allowed in ("names", names, NAMES), ("experts", experts, EXPERTS):
        if value not in allowed:
            raise ValueError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    options = {"names": names, "experts": experts, "variant": variant}
    if isinstance(source, Checkpoint):
        return opened(
            source, **{key: value for key, value in options.items() if value not in ("auto", "stacked", None)}
        )
    return laid_out(sources.read(source, variant), options)


def opened(source: Source, **options: Any) -> Checkpoint:
    """A Checkpoint stays as it is, so an option that would change it is an error rather than ignored."""
    if not isinstance(source, Checkpoint):
        return open(source, **options)
    for key, value in options.items():
        if source._origin.options.get(key) != value:
            raise ValueError(f"this Checkpoint was not opened with {key}={value!r}; pass that to gpuload.open()")
    return source


@collector_paused()
def laid_out(stored: sources.Stored, options: dict[str, Any]) -> Checkpoint:
    names, tensors, folder = options["names"], stored.tensors, stored.path.parent
    rope = {name: tensors[name] for name in naming.ROPE_TENSORS if name in tensors}
    origin = Origin(stored.path, stored.kind, stored.metadata, {}, rope, options)
    if names == "stored":
        return Checkpoint(quantized.uncast(tensors), origin)

    if stored.kind == "gguf":
        model_type = stored.metadata.get("general.architecture")
        try:
            tensors = naming.from_llama_cpp(tensors, stored.metadata)
        except UnknownConversionError as error:
            if names != "auto":
                cause = f"its Hugging Face form is not known: {error}; names='stored' gives the file's own"
                raise fault(stored.path, cause) from None
            if naming.has_llama_cpp_names(tensors):
                warn(f"{stored.path}: keeping llama.cpp's names and layout, as {error}; names='stored' pins them")
            return Checkpoint(tensors, origin._replace(options=options | {"names": "stored"}))
    else:
        origin = origin._replace(config=sidecar(folder, "config.json") or {})
        model_type = origin.config.get("model_type")
        tensors = quantized.grouped(tensors, schemes.quantization_config(folder, origin.config), stored.path)

    tensors = expert_layouts.arranged(tensors, options["experts"], expert_layouts.configured_count(origin.config))
    if names == "llama":
        if not isinstance(model_type, str):
            raise fault(stored.path, "names='llama' needs the model_type, from a config.json beside the weights")
        tensors = naming.in_llama_style(tensors, model_type)
    return Checkpoint(tensors, origin)
