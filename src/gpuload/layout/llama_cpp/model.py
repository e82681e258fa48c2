"""What a configuration is built from: a GGUF's settings, and the names and shapes of its tensors."""

from collections.abc import Mapping
from typing import Any

from gpuload.layout.llama_cpp.layers import OUTSIDE, Layer, Tensors, layers_of
from gpuload.layout.llama_cpp.settings import as_list, as_written, gguf_settings

LARGEST_SETTING = 1 << 24  # above the longest published context; transformers allocates by some settings


class Model:
    """Answers questions about a GGUF, and notes each setting that is asked for so that `keys` can judge the rest.

    A setting that is missing raises KeyError, and one that makes no sense raises ValueError. Tensors go by llama.cpp's
    names, without the "blk.N." of those in a layer.
    """

    def __init__(self, tensors: Tensors, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata
        self.settings = gguf_settings(metadata)
        self.used: set[str] = set()
        self._by_place = layers_of(tensors, self.settings)
        self.top = self._layer_at(*OUTSIDE)  # the tensors that are in no layer

        # Of an encoder and a decoder, these are the encoder's. transformers builds no layers to predict further tokens.
        main_stack = "enc.blk" if ("enc.blk", 0) in self._by_place else "blk"
        self.layers = self.stack(main_stack, self["block_count"] - self.get("nextn_predict_layers", 0))

    def stack(self, name: str, claimed: int) -> list[Layer]:
        """The first layers of a stack. The file must hold as many as its metadata claims."""
        held = sum(layer.stack == name for layer in self._by_place.values())
        if not 0 < claimed <= held:
            raise ValueError(f"its metadata claims {claimed} layers, and it holds tensors of {held}")
        return [self._layer_at(name, number) for number in range(claimed)]

    def _layer_at(self, stack: str, number: int | None) -> Layer:
        return self._by_place.get((stack, number), Layer(self.settings))

    # Settings

    def stored(self, key: str, default: Any = None) -> Any:
        """A setting as the file has it: a single value, or a list."""
        self.used.add(key)
        value = self.settings.get(key, default)
        for item in as_list(value):
            if type(item) is int and item > LARGEST_SETTING:
                raise ValueError(f"its {key} is {item}, over the limit of {LARGEST_SETTING}")
        return as_written(value)

    def get(self, key: str, default: Any = None) -> Any:
        """A setting that all layers share. In a list by layer, 0 marks the layers that it does not concern."""
        value = self.stored(key, default)
        if type(value) is not list:
            return value
        distinct = set(self.by_layer(key)) - {0}
        if len(distinct) > 1:
            raise ValueError(f"its {key} differs between layers, which transformers does not allow for this model")
        return distinct.pop() if distinct else 0

    def __getitem__(self, key: str) -> Any:
        """`get`, for a setting that must be there."""
        if key not in self.settings:
            raise KeyError(key)
        return self.get(key)

    def by_layer(self, key: str, default: Any = None) -> list[Any]:
        """Each layer's value of a setting. With no default, the setting must be there."""
        value = self.stored(key, default)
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
        """Whether it has any of these tensors, in a layer or outside."""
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
