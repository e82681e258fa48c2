"""A GGUF as a family sees it: its tensors sorted by layer, and its settings.

In "blk.3.attn_q.weight", the *stack* is "blk", the layer's *number* is 3, and the name within the layer is the *stem*
"attn_q" followed by the *suffix* ".weight".
"""

import re
from collections.abc import Mapping
from typing import Any

from gpuload.layout import Tensors
from gpuload.layout.llama_cpp.metadata import as_list, as_written, gguf_settings
from gpuload.lazy import Lazy

_Place = tuple[str, int | None]  # a stack and a number

_LARGEST_SETTING = 1 << 24  # above the longest published context; transformers allocates by some settings
_OUTSIDE: _Place = ("", None)  # of the tensors that are in no layer, such as the embedding
NUMBER = r"0|[1-9][0-9]{0,8}"  # a number in a name has one spelling, so two names never mean one tensor
_IN_A_LAYER = re.compile(rf"(?P<stack>(?:[a-z]+\.)?blk)\.(?P<number>{NUMBER})\.(?P<name>.+)", re.DOTALL)


class UnknownConversionError(Exception):
    """The Hugging Face form of this GGUF is not known in full."""


class GgufLayer(dict[str, Lazy]):
    """The tensors of one layer, by their names within it. The tensors that are in no layer count as one more layer."""

    def __init__(self, settings: Mapping[str, Any], stack: str = "", number: int | None = None) -> None:
        super().__init__()
        self.settings = settings  # of the whole model
        self.stack = stack  # "blk", "enc.blk", "dec.blk" or "v.blk"
        self.number = number

    def count(self, key: str, default: int | None = None) -> int:
        """Return this layer's value of a setting that must be a positive integer."""
        value = self.settings.get(key, default)
        if type(value) is list and self.number is not None and self.number < len(value):
            value = value[self.number]
        if type(value) is not int or value < 1:
            raise UnknownConversionError(f"its metadata gives no single positive {key}")
        return value

    def suffixes(self, stem: str) -> list[str]:
        """Return which of ".weight" and ".bias" the layer holds with this stem."""
        return [suffix for suffix in (".weight", ".bias") if stem + suffix in self]

    def add(self, name: str, tensor: Lazy) -> None:
        add_once(self, name, tensor)


def add_once(tensors: Tensors, name: str, tensor: Lazy) -> None:
    """Add a tensor under a name that no other has."""
    if tensors.setdefault(name, tensor) is not tensor:
        raise UnknownConversionError(f"it holds {name} in two forms")


def layers_of(tensors: Tensors, settings: Mapping[str, Any]) -> dict[_Place, GgufLayer]:
    """Sort tensors into layers, which come in the order of the file."""
    layers: dict[_Place, GgufLayer] = {}
    for name, tensor in tensors.items():
        place = _OUTSIDE
        match = _IN_A_LAYER.fullmatch(name)
        if match:
            place = (match["stack"], int(match["number"]))
            name = match["name"]
        if place not in layers:
            layers[place] = GgufLayer(settings, *place)
        layers[place][name] = tensor
    return layers


class GgufModel:
    """The settings and the tensors' shapes from which a GGUF's configuration is worked out.

        model["embedding_length"]     # the value of "llama.embedding_length"
        model.has("attn_q.bias")      # whether any layer has "blk.N.attn_q.bias"

    Each setting that is asked for is noted in `used`, so that none can be ignored in silence. A setting that is missing
    raises KeyError, and one that makes no sense raises ValueError.
    """

    def __init__(self, tensors: Tensors, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata
        self.settings = gguf_settings(metadata)
        self.used: set[str] = set()
        self._by_place = layers_of(tensors, self.settings)
        self.top = self._layer_at(*_OUTSIDE)  # the tensors that are in no layer

        # Of an encoder and a decoder, these are the encoder's. transformers builds no layers to predict further tokens.
        main_stack = "enc.blk" if ("enc.blk", 0) in self._by_place else "blk"
        self.layers = self.stack(main_stack, self["block_count"] - self.get("nextn_predict_layers", 0))

    def stack(self, name: str, claimed: int) -> list[GgufLayer]:
        """Return the first `claimed` layers of a stack. The file must hold that many."""
        held = sum(layer.stack == name for layer in self._by_place.values())
        if not 0 < claimed <= held:
            raise ValueError(f"its metadata claims {claimed} layers, and it holds tensors of {held}")
        return [self._layer_at(name, number) for number in range(claimed)]

    def _layer_at(self, stack: str, number: int | None) -> GgufLayer:
        return self._by_place.get((stack, number), GgufLayer(self.settings))

    # Settings

    def get_raw(self, key: str, default: Any = None) -> Any:
        """Return a setting as the file has it: a single value, or a list."""
        self.used.add(key)
        value = self.settings.get(key, default)
        for item in as_list(value):
            if type(item) is int and item > _LARGEST_SETTING:
                raise ValueError(f"its {key} is {item}, over the limit of {_LARGEST_SETTING}")
        return as_written(value)

    def get(self, key: str, default: Any = None) -> Any:
        """Return a setting that all layers share. In a list by layer, 0 marks the layers that it does not concern."""
        value = self.get_raw(key, default)
        if type(value) is not list:
            return value
        distinct = set(self.by_layer(key)) - {0}
        if len(distinct) > 1:
            raise ValueError(f"its {key} differs between layers, which transformers does not allow for this model")
        return distinct.pop() if distinct else 0

    def __getitem__(self, key: str) -> Any:
        """Return a setting that all layers share, and that must be there."""
        if key not in self.settings:
            raise KeyError(key)
        return self.get(key)

    def by_layer(self, key: str, default: Any = None) -> list[Any]:
        """Return each layer's value of a setting. With no default, the setting must be there."""
        value = self.get_raw(key, default)
        if value is None:
            raise KeyError(key)
        layer_count = len(self.layers)
        if type(value) is not list:
            return [value] * layer_count
        if len(value) < layer_count:
            raise ValueError(f"its {key} has {len(value)} values for {layer_count} layers")
        return value[:layer_count]

    @property
    def heads(self) -> int:
        return int(self["attention.head_count"])

    @property
    def head_dim(self) -> int:
        return int(self.get("attention.key_length") or self["embedding_length"] // self.heads)

    # Tensors

    def has(self, *names: str) -> bool:
        """Whether the model has any of these tensors, in a layer or outside."""
        return any(not layer.keys().isdisjoint(names) for layer in (self.top, *self.layers))

    def layers_with(self, name: str) -> list[int]:
        """The numbers of the layers that have this tensor."""
        return [number for number, layer in enumerate(self.layers) if name in layer]

    def shape(self, *names: str) -> tuple[int, ...]:
        """The shape of the first tensor that has one of these names and is not empty."""
        for layer in self.top, *self.layers:
            for name in names:
                if name in layer and 0 not in layer[name].shape:
                    return layer[name].shape
        raise KeyError(names[0])
