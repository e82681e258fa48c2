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
from gpuload.layout import Tensors, quantized, schemes, shards
from gpuload.layout import experts as expert_layouts
from gpuload.layout.from_safetensors import lay_out_safetensors
from gpuload.layout.llama_cpp import hf_weights
from gpuload.layout.names import NameIndex, Pattern, rename, rename_like_llama
from gpuload.layout.roles import parse_name
from gpuload.lazy import Lazy
from gpuload.lazy_tensor import LazyTensor, make_handle
from gpuload.readers import source as sources
from gpuload.readers.locate import PathLike
from gpuload.readers.source import Contents, Origin
from gpuload.storage.access import DEFAULT_ACCESS, Access
from gpuload.storage.collector import pause_collector
from gpuload.storage.store import PAGE
from gpuload.storage.waiting import REQUESTS_AT_ONCE, map_concurrently

NAMES = ("auto", "hf", "stored", "llama")
EXPERTS = ("stacked", "fused", "separate")
_ACCESS_OPTIONS = tuple(field.name for field in dataclasses.fields(Access))
OPEN_OPTIONS = ("names", "experts", "variant", *_ACCESS_OPTIONS)


@dataclass(frozen=True)
class Stats:
    """A checkpoint's totals, as `Checkpoint.stats` gives them.

    Attributes:
        tensors: The number of tensors.
        elements: The number of values in all of them, once decoded.
        nbytes: The bytes that they take in their files.
        layers: The number of distinct layer numbers in their names.
        bits_per_weight: The stored bits for each value, scales included.
        formats: The number of tensors in each format, such as `{"Q4_K": 193, "F32": 65}`, commonest first.
    """

    tensors: int
    elements: int
    nbytes: int
    layers: int
    bits_per_weight: float
    formats: dict[str, int]


class OpenOptions(NamedTuple):
    """The arguments of `open`, with their defaults filled in."""

    names: str = "auto"
    experts: str = "stacked"
    variant: str | None = None
    access: Access = DEFAULT_ACCESS


class _Provenance(NamedTuple):
    """How a checkpoint was opened. The checkpoints that `select`, `rename` and `shard` make from it share this."""

    origin: Origin
    options: OpenOptions
    has_stored_names: bool  # as asked, or because "auto" knew no better ones
    stored: Tensors  # a GGUF's tensors under its own names
    is_whole: bool = True  # nothing has been selected, renamed or cut since


# A checkpoint's metadata goes with its loaded weights, which find the checkpoint through it in order to be saved. Once
# pickled, it is a plain dict.


class _SafetensorsMetadata(dict[str, Any]):
    checkpoint: Checkpoint

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _GgufMetadata(ChainMap[str, Any]):
    checkpoint: Checkpoint  # this one is a view, since a GGUF's long arrays are parsed on first use

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(self.maps[0])


class Checkpoint(Mapping[str, LazyTensor]):
    """A read-only mapping from names to tensors that have not been read. `gpuload.open` makes one.

    checkpoint = gpuload.open("model.gguf")
    checkpoint["model.norm.weight"].shape
    weights = gpuload.load(checkpoint.select("model.layers.0.*"))
    """

    def __init__(self, tensors: Tensors, provenance: _Provenance) -> None:
        self._tensors = tensors
        self._provenance = provenance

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
        origin = self._provenance.origin
        values: Any = origin.metadata
        metadata = _GgufMetadata(values) if origin.kind == "gguf" else _SafetensorsMetadata(values)
        metadata.checkpoint = self
        return metadata

    @property
    def config(self) -> Mapping[str, Any]:
        """A copy of the `config.json` beside the weights. It is empty if there is none."""
        return copy.deepcopy(self._provenance.origin.sidecars.get("config.json") or {})

    @property
    def stats(self) -> Stats:
        """The totals of its tensors: `tensors`, `elements`, `nbytes`, `layers`, `bits_per_weight` and `formats`."""
        elements = sum(math.prod(tensor.shape) for tensor in self._tensors.values())
        nbytes = sum(tensor.nbytes for tensor in self._tensors.values())
        layers = {parse_name(name).layer for name in self} - {None}
        formats = Counter(tensor.format for tensor in self._tensors.values())
        bits = 8 * nbytes / elements if elements else 0.0
        return Stats(len(self), elements, nbytes, len(layers), bits, dict(formats.most_common()))

    def select(self, *patterns: Pattern) -> Checkpoint:
        """Make a checkpoint of the tensors that match any of the patterns.

            checkpoint.select("model.layers.0.*", lambda name: "norm" in name)

        Args:
            patterns: Each is a name, an `fnmatch` glob, or a function of the name. One that matches nothing raises.
        """
        if not patterns:
            raise ValueError("select() needs at least one pattern")
        names = NameIndex(self._tensors)
        kept: set[str] = set()
        for pattern in patterns:
            kept.update(names.find(pattern))
        return with_tensors(self, {name: tensor for name, tensor in self._tensors.items() if name in kept})

    def rename(self, function: Callable[[str], str]) -> Checkpoint:
        """Make a checkpoint of the same tensors under other names.

        Args:
            function: Gives each tensor's new name from its old one. Two that collide raise.
        """
        return with_tensors(self, rename(self._tensors, function))

    def shard(self, dims: Mapping[str, int], *, rank: int, world_size: int) -> Checkpoint:
        """Make a checkpoint of one rank's slices, cut as `torch.chunk` would. Unmatched tensors stay whole.

            checkpoint.shard({"*.q_proj.weight": 0, "*.o_proj.weight": 1}, rank=1, world_size=2)

        Args:
            dims: For each name or `fnmatch` glob, the dimension along which its tensors are cut.
            rank: Which slice, from 0.
            world_size: How many slices there are.
        """
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is not in a world of size {world_size}")
        names = NameIndex(self._tensors)
        tensors = dict(self._tensors)
        chosen: dict[str, int] = {}
        for pattern, dim in dims.items():
            for name in names.find(pattern):
                tensors[name] = shards.shard(name, self._tensors[name], dim, rank, world_size)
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
    """Return the `Lazy` record behind each of the checkpoint's `LazyTensor` handles."""
    return checkpoint._tensors


def rows_of(checkpoint: Checkpoint) -> list[display.Row]:
    """Return a row for each tensor, for the table that shows the checkpoint."""
    tensors = checkpoint._tensors.items()
    return [display.Row(name, 1, tensor.format, tensor.shape, tensor.nbytes) for name, tensor in tensors]


def origin_of(checkpoint: Checkpoint) -> Origin:
    """Return the checkpoint's first file, that file's metadata, and the JSON files beside it."""
    return checkpoint._provenance.origin


def settings_of(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Return config.json, flattened. It is empty for a GGUF and for stored names, where it bears on no weight."""
    origin = origin_of(checkpoint)
    if origin.kind == "gguf" or checkpoint._provenance.has_stored_names:
        return {}
    return origin.sidecars.settings()


def has_stored_names(checkpoint: Checkpoint) -> bool:
    """Whether the tensors are as the files have them, with no experts stacked and no quantized weight joined."""
    return checkpoint._provenance.has_stored_names


def is_whole(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint is still the model that the configuration beside its files describes."""
    return checkpoint._provenance.is_whole and checkpoint._provenance.options.names != "llama"


def gguf_tensors(checkpoint: Checkpoint) -> Tensors:
    """Return a GGUF's tensors as its files have them, whatever was selected or renamed since."""
    return checkpoint._provenance.stored


def with_tensors(checkpoint: Checkpoint, tensors: Tensors) -> Checkpoint:
    """Make a checkpoint of other tensors from the same files."""
    return Checkpoint(tensors, checkpoint._provenance._replace(is_whole=False))


def with_experts(checkpoint: Checkpoint, layout: str) -> Checkpoint:
    """Make a checkpoint of the same weights with their experts in `layout`. Stored names stay as they are."""
    if checkpoint._provenance.has_stored_names or expert_layouts.layout_of(checkpoint._tensors) == layout:
        return checkpoint
    configured = expert_layouts.configured_count(settings_of(checkpoint))
    tensors = expert_layouts.arrange_experts(checkpoint._tensors, layout, configured)
    options = checkpoint._provenance.options._replace(experts=layout)
    return Checkpoint(tensors, checkpoint._provenance._replace(options=options))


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
        names: "hf" gives Hugging Face's names and layout, and "stored" the tensors as the files have them. "auto", the
            default, is "hf" where that form is known. "llama" also gives Falcon, GPT-NeoX and DBRX Llama's names.
        experts: "stacked", the default, gives one tensor for each projection of a layer's experts. "fused" also joins
            gate and up, and "separate" gives each expert's tensors apart.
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
        _require_opened_with(source._provenance, names, experts, variant, access)
        return source
    with pause_collector():
        contents = sources.read_contents(source, variant, access)
        return lay_out(contents, OpenOptions(names or "auto", experts or "stacked", variant, access))


def open_source(source: Source, **options: Any) -> Checkpoint:
    """Call `open` with the keywords that another public function was given. An unknown one raises TypeError."""
    for key in options:
        if key not in OPEN_OPTIONS:
            raise TypeError(f"unexpected keyword argument {key!r}; a source's options are {', '.join(OPEN_OPTIONS)}")
    return open(source, **options)


def _check_choice(option: str, value: str | None, allowed: Sequence[str]) -> None:
    if value is not None and value not in allowed:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def _require_opened_with(
    provenance: _Provenance, names: str | None, experts: str | None, variant: str | None, access: Access
) -> None:
    """Raise if an option would change a Checkpoint that is already open, since ignoring it would mislead."""
    options = provenance.options
    same_names = {options.names}
    if options.names == "auto":
        same_names.add("stored" if provenance.has_stored_names else "hf")
    elif options.names == "hf":
        same_names.add("auto")
    holds = {
        "names": names in same_names,
        "experts": experts == options.experts or provenance.has_stored_names,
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
def lay_out(contents: Contents, options: OpenOptions) -> Checkpoint:
    """Make the checkpoint that some headers describe, with the names and the experts' layout that `options` ask for."""
    origin = contents.origin
    is_gguf = origin.kind == "gguf"
    stored = {name: lazy.from_stored(tensor) for name, tensor in contents.tensors.items()} if is_gguf else {}
    if options.names == "stored":
        tensors = None
    elif is_gguf:
        _prefetch(contents, (hf_weights.SCALE_SUFFIX,))
        tensors = hf_weights.lay_out_gguf(stored, origin.metadata, origin.blob, required=options.names != "auto")
        if tensors is not None:
            tensors = expert_layouts.arrange_experts(tensors, options.experts)
    else:
        _prefetch(contents, schemes.READ_AT_OPEN)
        tensors = lay_out_safetensors(contents, options.experts)

    provenance = _Provenance(origin, options, has_stored_names=tensors is None, stored=stored)
    if tensors is None:
        tensors = shards.mark_fused_dims(quantized.mark_raw_parts(contents.tensors, contents.sliced))
    elif options.names == "llama":
        tensors = rename_like_llama(tensors, _model_type(origin))
    return Checkpoint(tensors, provenance)


def _prefetch(contents: Contents, endings: tuple[str, ...]) -> None:
    """Fetch together the small remote tensors that layout will read one by one. The store keeps each page it reads."""
    if contents.origin.blob.store.is_local:
        return
    wanted = [stored for name, stored in contents.tensors.items() if name.endswith(endings)]
    one_for_each_page = {(stored.blob.location, stored.offset // PAGE): stored for stored in wanted}
    map_concurrently(
        lambda stored: stored.blob.read(stored.offset, 1), list(one_for_each_page.values()), REQUESTS_AT_ONCE
    )


def _model_type(origin: Origin) -> str:
    if origin.kind == "gguf":
        model_type = origin.metadata.get("general.architecture")
    else:
        model_type = origin.sidecars.settings().get("model_type")
    if not isinstance(model_type, str):
        raise file_error(origin.blob, "names='llama' needs the model_type, from a config.json beside the weights")
    return model_type
