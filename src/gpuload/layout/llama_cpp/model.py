"""A GGUF as a family sees it: its settings, and its tensors block by block."""

import math
import re
import struct
from collections.abc import Mapping
from typing import Any

from gpuload import lazy
from gpuload.lazy import LazyTensor

Tensors = dict[str, LazyTensor]

LARGEST_SETTING = 1 << 24  # above the longest published context; transformers allocates by some settings
_BLOCK_NAME = re.compile(r"((?:[a-z]+\.)?blk)\.(0|[1-9][0-9]{0,8})\.(.+)", re.DOTALL)


class UnknownConversionError(Exception):
    """The Hugging Face form of this GGUF is not known in full."""


def gguf_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The architecture's metadata, without its prefix."""
    prefix = f"{metadata.get('general.architecture')}."
    return {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}


def as_written(value: Any) -> Any:
    """1e-05 is stored as the nearest float32. This gives back the shortest decimal that is stored so."""
    if type(value) is not float or not abs(value) < 1e38:
        return value
    decimals = (float(f"{value:.{digits}e}") for digits in range(9))
    return next((short for short in decimals if struct.pack("f", short) == struct.pack("f", value)), value)


def floats(tensor: LazyTensor) -> list[float]:
    """Read a small stored vector."""
    count = math.prod(tensor.shape)
    if tensor.format != "F32" or not 0 < count <= 1 << 16:
        raise lazy.blame(tensor, f"it is {tensor.format} {list(tensor.shape)}, not a short vector of F32")
    (stored,) = tensor.pieces[0].stored
    data = stored.blob.read(stored.offset, tensor.nbytes)
    stored.blob.store.require_unchanged(stored.blob, stored.name)
    return list(struct.unpack(f"<{count}f", data))


class Block(dict[str, LazyTensor]):
    """The tensors of one layer, or of no layer, by what remains of llama.cpp's names."""

    def __init__(self, settings: Mapping[str, Any], stack: str = "", layer: int | None = None) -> None:
        super().__init__()
        self.settings = settings
        self.stack = stack  # "blk", "enc.blk", "dec.blk" or "v.blk"
        self.layer = layer

    def count(self, key: str, default: int | None = None) -> int:
        """A setting that must be positive. It may be given layer by layer."""
        value = self.settings.get(key, default)
        if type(value) is list and self.layer is not None and self.layer < len(value):
            value = value[self.layer]
        if type(value) is not int or value < 1:
            raise UnknownConversionError(f"its metadata gives no single positive {key}")
        return value

    def put(self, name: str, tensor: LazyTensor) -> None:
        if self.setdefault(name, tensor) is not tensor:
            raise UnknownConversionError(f"it holds {name} in two forms")

    def having(self, stem: str) -> list[str]:
        """The suffixes with which it holds this stem."""
        return [suffix for suffix in (".weight", ".bias") if stem + suffix in self]


def blocks_of(tensors: Tensors, settings: Mapping[str, Any]) -> dict[tuple[str, int | None], Block]:
    """By stack and layer. The tensors of no layer are under ("", None)."""
    blocks: dict[tuple[str, int | None], Block] = {}
    for name, tensor in tensors.items():
        match = _BLOCK_NAME.fullmatch(name)
        place = (match[1], int(match[2])) if match else ("", None)
        if place not in blocks:
            blocks[place] = Block(settings, *place)
        blocks[place][match[3] if match else name] = tensor
    return blocks


class Model:
    """What a configuration is built from. It notes the keys that are read, so that the others can be accounted for.

    A key that is missing raises KeyError, and one that makes no sense ValueError.
    """

    def __init__(self, tensors: Tensors, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata
        self.settings = gguf_settings(metadata)
        self.used: set[str] = set()
        self._blocks = blocks_of(tensors, self.settings)
        stack = "enc.blk" if ("enc.blk", 0) in self._blocks else "blk"
        self.top = self._blocks.get(("", None), Block(self.settings))
        self.layers = self.stack(stack, self["block_count"] - self.get("nextn_predict_layers", 0))

    def stack(self, name: str, claimed: int) -> list[Block]:
        """The layers, of which the file must hold as many as it claims."""
        held = sum(stack == name for stack, _ in self._blocks)
        if not 0 < claimed <= held:
            raise ValueError(f"its metadata claims {claimed} layers, and it holds tensors of {held}")
        return [self._blocks.get((name, layer), Block(self.settings)) for layer in range(claimed)]

    def stored(self, key: str, default: Any = None) -> Any:
        """A setting, which may be a list."""
        self.used.add(key)
        value = self.settings.get(key, default)
        for item in value if type(value) is list else [value]:
            if type(item) is int and item > LARGEST_SETTING:
                raise ValueError(f"its {key} is {item}, over the limit of {LARGEST_SETTING}")
        return [as_written(item) for item in value] if type(value) is list else as_written(value)

    def get(self, key: str, default: Any = None) -> Any:
        """A setting that all layers share. In a list by layer, 0 marks those that it does not concern."""
        value = self.stored(key, default)
        if type(value) is not list:
            return value
        distinct = set(self.by_layer(key)) - {0}
        if len(distinct) > 1:
            raise ValueError(f"its {key} differs between layers, which transformers does not allow for this model")
        return max(distinct, default=0)

    def __getitem__(self, key: str) -> Any:
        if key not in self.settings:
            raise KeyError(key)
        return self.get(key)

    def by_layer(self, key: str, default: Any = None) -> list[Any]:
        value = self.stored(key, default)
        if value is None:
            raise KeyError(key)
        if type(value) is not list:
            return [value] * len(self.layers)
        if len(value) < len(self.layers):
            raise ValueError(f"its {key} has {len(value)} values for {len(self.layers)} layers")
        return value[: len(self.layers)]

    def has(self, *names: str) -> bool:
        """Whether it has any of these tensors, within a layer or not."""
        return any(name in block for block in (self.top, *self.layers) for name in names)

    def where(self, *names: str) -> list[bool]:
        """Whether each layer has any of these tensors."""
        return [any(name in block for name in names) for block in self.layers]

    def shape(self, *names: str) -> tuple[int, ...]:
        """That of the first such tensor."""
        for block in self.top, *self.layers:
            for name in names:
                if name in block and math.prod(block[name].shape):
                    return block[name].shape
        raise KeyError(names[0])

    @property
    def heads(self) -> int:
        return int(self["attention.head_count"])

    @property
    def head_dim(self) -> int:
        return int(self.get("attention.key_length") or self["embedding_length"] // self.heads)
