"""`open` and `Checkpoint`: a model's tensors by name, with nothing but headers read."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuload import display, lazy
from gpuload.errors import file_error
from gpuload.layout import alike, gate_up, quantized, shards, small_values
from gpuload.layout import experts as expert_layouts
from gpuload.layout import names as naming
from gpuload.layout.llama_cpp import names as llama_cpp
from gpuload.layout.roles import parse_name
from gpuload.layout.selection import Names, Pattern
from gpuload.lazy import Lazy
from gpuload.lazy_tensor import LazyTensor, make_handle
from gpuload.readers import source as sources
from gpuload.readers.locate import PathLike
from gpuload.readers.source import Contents, Origin
from gpuload.storage.access import DEFAULT_ACCESS, Access
from gpuload.storage.collector import pause_collector

NAMES = ("auto", "hf", "stored", "llama")
EXPERTS = ("stacked", "fused", "separate")
_ACCESS_OPTIONS = tuple(field.name for field in dataclasses.fields(Access))
OPEN_OPTIONS = ("names", "experts", "variant", *_ACCESS_OPTIONS)

Tensors = dict[str, Lazy]


@dataclass(frozen=True)
class Stats:
    """A checkpoint's totals."""

    tensors: int
    elements: int
    nbytes: int  # as stored
    layers: int  # the distinct layer numbers in the names
    bits_per_weight: float
    formats: dict[str, int]  # tensors of each


class Options(NamedTuple):
    """The arguments of `open`."""

    names: str = "auto"
    experts: str = "stacked"
    variant: str | None = None
    access: Access = DEFAULT_ACCESS


class _Opening(NamedTuple):
    """What a checkpoint shares with every checkpoint that is derived from it."""

    origin: Origin
    options: Options
    has_stored_names: bool  # as asked, or because "auto" knew no better ones
    stored: Tensors  # a GGUF's tensors under its own names
    is_whole: bool = True  # nothing has been selected, renamed or cut since


class _KnowsItsCheckpoint:
    """Metadata goes with the loaded weights, and tells what they were loaded from. A copy is a plain dict."""

    checkpoint: Checkpoint

    def __reduce__(self: Any) -> Any:
        return dict, (dict(self),)


class _Metadata(_KnowsItsCheckpoint, dict[str, Any]):
    pass


class _GgufMetadata(_KnowsItsCheckpoint, ChainMap[str, Any]):
    """A view, since a GGUF's long arrays are parsed on first use."""

    def __repr__(self) -> str:
        return repr(self.maps[0])


class Checkpoint(Mapping[str, LazyTensor]):
    """A read-only mapping from names to tensors that have not been read. `gpuload.open` makes one."""

    def __init__(self, tensors: Tensors, opening: _Opening) -> None:
        self._tensors = tensors
        self._opening = opening

    def __getitem__(self, name: str) -> LazyTensor:
        return make_handle(self._tensors[name])

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """A GGUF's keys and values, or safetensors' `__metadata__`."""
        origin = self._opening.origin
        values: Any = origin.metadata
        metadata = _GgufMetadata(values) if origin.kind == "gguf" else _Metadata(values)
        metadata.checkpoint = self
        return metadata

    @property
    def config(self) -> Mapping[str, Any]:
        """A copy of the `config.json` beside the weights. It is empty if there is none."""
        return copy.deepcopy(self._opening.origin.sidecars.get("config.json") or {})

    @property
    def stats(self) -> Stats:
        """The totals: `tensors`, `elements`, `nbytes`, `layers`, `bits_per_weight` and `formats`."""
        elements = sum(math.prod(tensor.shape) for tensor in self._tensors.values())
        nbytes = sum(tensor.nbytes for tensor in self._tensors.values())
        layers = {parse_name(name).layer for name in self} - {None}
        formats = Counter(tensor.format for tensor in self._tensors.values())
        bits = 8 * nbytes / elements if elements else 0.0
        return Stats(len(self), elements, nbytes, len(layers), bits, dict(formats.most_common()))

    def select(self, *patterns: Pattern) -> Checkpoint:
        """A checkpoint of the tensors that match any of the patterns.

            checkpoint.select("model.layers.0.*", lambda name: "norm" in name)

        Args:
            patterns: Each is a name, an `fnmatch` glob, or a function of the name. One that matches nothing raises.
        """
        if not patterns:
            raise ValueError("select() needs at least one pattern")
        names = Names(self._tensors)
        kept: set[str] = set()
        for pattern in patterns:
            kept.update(names.matching(pattern))
        return with_tensors(self, {name: tensor for name, tensor in self._tensors.items() if name in kept})

    def rename(self, function: Callable[[str], str]) -> Checkpoint:
        """A checkpoint of the same tensors under other names.

        Args:
            function: Gives each tensor's new name from its old one. Two that collide raise.
        """
        return with_tensors(self, naming.renamed(self._tensors, function))

    def shard(self, dims: Mapping[str, int], *, rank: int, world_size: int) -> Checkpoint:
        """A checkpoint of one rank's slices, cut as `torch.chunk` would. Tensors that no pattern matches stay whole.

            checkpoint.shard({"*.q_proj.weight": 0, "*.o_proj.weight": 1}, rank=1, world_size=2)

        Args:
            dims: For each name or `fnmatch` glob, the dimension along which its tensors are cut.
            rank: Which slice, from 0.
            world_size: How many slices there are.
        """
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is not in a world of size {world_size}")
        names = Names(self._tensors)
        tensors = dict(self._tensors)
        chosen: dict[str, int] = {}
        for pattern, dim in dims.items():
            for name in names.matching(pattern):
                tensors[name] = shards.share(name, self._tensors[name], dim, rank, world_size)
                earlier = chosen.setdefault(name, dim)
                dimensions = len(self._tensors[name].shape)
                if earlier % dimensions != dim % dimensions:  # either may count from the end
                    raise ValueError(f"patterns cut {name!r} along both {earlier} and {dim}; call shard() twice")
        return with_tensors(self, tensors)

    def __repr__(self) -> str:
        return display.as_text("Checkpoint", rows_of(self))

    def _repr_html_(self) -> str:
        return display.as_html("Checkpoint", rows_of(self))


# What the rest of gpuload needs of a Checkpoint. These are functions so that they stay out of its public interface.


def tensors_of(checkpoint: Checkpoint) -> Mapping[str, Lazy]:
    """The records behind its handles."""
    return checkpoint._tensors


def rows_of(checkpoint: Checkpoint) -> list[display.Row]:
    """A row of a table for each tensor."""
    tensors = checkpoint._tensors.items()
    return [display.Row(name, 1, tensor.format, tensor.shape, tensor.nbytes) for name, tensor in tensors]


def origin_of(checkpoint: Checkpoint) -> Origin:
    """Its first file, that file's metadata, and the sidecars beside it."""
    return checkpoint._opening.origin


def settings_of(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """config.json, flat, where it bears on the weights: not beside a GGUF, and not for stored names."""
    origin = origin_of(checkpoint)
    if origin.kind == "gguf" or checkpoint._opening.has_stored_names:
        return {}
    return origin.sidecars.settings()


def has_stored_names(checkpoint: Checkpoint) -> bool:
    """Whether its tensors are as its files have them, with no experts stacked and no quantized weight joined."""
    return checkpoint._opening.has_stored_names


def is_whole(checkpoint: Checkpoint) -> bool:
    """Whether it is still the model that the configuration beside its files describes."""
    return checkpoint._opening.is_whole and checkpoint._opening.options.names != "llama"


def gguf_tensors(checkpoint: Checkpoint) -> Tensors:
    """A GGUF's tensors as its files have them, whatever was selected or renamed since."""
    return checkpoint._opening.stored


def with_tensors(checkpoint: Checkpoint, tensors: Tensors) -> Checkpoint:
    """Other tensors, from the same files."""
    return Checkpoint(tensors, checkpoint._opening._replace(is_whole=False))


def with_experts(checkpoint: Checkpoint, layout: str) -> Checkpoint:
    """The same weights with their experts in this layout, unless the names are the stored ones."""
    if checkpoint._opening.has_stored_names or expert_layouts.layout_of(checkpoint._tensors) == layout:
        return checkpoint
    configured = expert_layouts.configured_count(settings_of(checkpoint))
    tensors = expert_layouts.arranged(checkpoint._tensors, layout, configured)
    options = checkpoint._opening.options._replace(experts=layout)
    return Checkpoint(tensors, checkpoint._opening._replace(options=options))


Source = PathLike | Sequence[PathLike] | Checkpoint


def open(
    source: Source,
    *,
    names: str | None = None,
    experts: str | None = None,
    variant: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Read and validate a checkpoint's headers, and none of its weights.

        checkpoint = gpuload.open("my-model", experts="fused")

    Args:
        source: A file, a folder, a URL of either, a list of files, or a Hub id. A `Checkpoint` is returned as it is,
            and refuses any option that would have made it another.
        names: "auto" (the default), "hf", "stored" or "llama".
        experts: "stacked" (the default), "fused" or "separate".
        variant: Which of a folder's checkpoints, such as "Q4_K_M" or "fp16".
        revision: A branch, tag or commit of a Hub repository.
        subfolder: The checkpoint's folder within the source.
        token: For the Hub. None takes the one that you logged in with, and False sends none.
        cache_dir: Where a Hub id's files are kept.
        local_files_only: Make no request. The Hub's repositories come from its cache.
        storage_options: For a URL: obstore's configuration keys, `client_options`, `retry_config` and
            `credential_provider`.
    """
    _check_choice("names", names, NAMES)
    _check_choice("experts", experts, EXPERTS)
    access = Access(revision, subfolder, token, cache_dir, local_files_only, storage_options)
    if isinstance(source, Checkpoint):
        _require_opened_with(source._opening, names, experts, variant, access)
        return source
    with pause_collector():
        contents = sources.read(source, variant, access)
        return lay_out(contents, Options(names or "auto", experts or "stacked", variant, access))


def open_source(source: Source, **options: Any) -> Checkpoint:
    """`open`, for a function that passes on its own keywords."""
    for key in options:
        if key not in OPEN_OPTIONS:
            raise TypeError(f"unexpected keyword argument {key!r}; a source's options are {', '.join(OPEN_OPTIONS)}")
    return open(source, **options)


def _check_choice(option: str, value: str | None, allowed: Sequence[str]) -> None:
    if value is not None and value not in allowed:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def _require_opened_with(
    opening: _Opening, names: str | None, experts: str | None, variant: str | None, access: Access
) -> None:
    """A Checkpoint stays as it is, so an option that would change it is an error rather than ignored."""
    options = opening.options
    same_names = {options.names}
    if options.names == "auto":
        same_names.add("stored" if opening.has_stored_names else "hf")
    elif options.names == "hf":
        same_names.add("auto")
    holds = {
        "names": names in same_names,
        "experts": experts == options.experts or opening.has_stored_names,
        "variant": (variant or "").lower() == (options.variant or "").lower(),
        "revision": access.revision == (options.access.revision or "main"),
        "subfolder": (access.subfolder or "") == (options.access.subfolder or ""),
    }
    given = {"names": names, "experts": experts, "variant": variant, **vars(access)}
    for option, is_same in holds.items():
        if given[option] is not None and not is_same:
            cause = f"this Checkpoint was not opened with {option}={given[option]!r}"
            raise ValueError(f"{cause}; pass that to gpuload.open() with its files")


@pause_collector()
def lay_out(contents: Contents, options: Options) -> Checkpoint:
    """The checkpoint that these headers make, under the names and the experts' layout that were asked for."""
    origin = contents.origin
    is_gguf = origin.kind == "gguf"
    stored = _whole(contents.tensors) if is_gguf else {}
    tensors = None
    if options.names != "stored":
        small_values.prefetch(contents)
        tensors = _from_gguf(contents, options) if is_gguf else _from_safetensors(contents, options)

    opening = _Opening(origin, options, has_stored_names=tensors is None, stored=stored)
    if tensors is None:
        raw = quantized.uncast({**_whole(contents.tensors), **contents.sliced})
        return Checkpoint(gate_up.marked(raw), opening)
    if options.names == "llama":
        tensors = naming.in_llama_style(tensors, _model_type(origin))
    return Checkpoint(tensors, opening)


def _whole(stored: Mapping[str, lazy.Stored]) -> Tensors:
    return {name: lazy.from_stored(tensor) for name, tensor in stored.items()}


def _from_gguf(contents: Contents, options: Options) -> Tensors | None:
    """None if the conversion is not known, and the file's own names will do."""
    origin = contents.origin
    required = options.names != "auto"
    tensors = llama_cpp.hugging_face_form(_whole(contents.tensors), origin.metadata, origin.blob, required)
    if tensors is None:
        return None
    return expert_layouts.arranged(tensors, options.experts)


def _from_safetensors(contents: Contents, options: Options) -> Tensors:
    """Join each quantized layer's parts, and arrange the experts. Of experts that are alike, one stands for all."""
    configured = expert_layouts.configured_count(contents.origin.sidecars.settings())
    quantization = quantized.configured(contents.origin)
    if quantization and contents.sliced:
        remedy = "merge them first with torch.distributed.checkpoint's consolidation"
        raise file_error(
            contents.origin.blob, f"quantized weights cannot be decoded from several ranks' slices; {remedy}"
        )
    folded = alike.Folded(contents.tensors, {})
    if options.experts != "separate":
        folded = alike.folded(contents.tensors, configured, quantized.variation(quantization))
    tensors = quantized.grouped({**_whole(folded.tensors), **contents.sliced}, quantization)
    tensors = alike.unfolded(tensors, folded.alike)
    if options.experts != "separate" and contents.origin.sidecars.settings().get("model_type") == "gpt_oss":
        tensors = expert_layouts.gpt_oss_lists_joined(tensors, configured)
    return expert_layouts.arranged(tensors, options.experts, configured)


def _model_type(origin: Origin) -> str:
    if origin.kind == "gguf":
        model_type = origin.metadata.get("general.architecture")
    else:
        model_type = origin.sidecars.settings().get("model_type")
    if not isinstance(model_type, str):
        raise file_error(origin.blob, "names='llama' needs the model_type, from a config.json beside the weights")
    return model_type
