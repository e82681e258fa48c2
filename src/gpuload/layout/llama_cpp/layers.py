"""A GGUF's tensors, sorted by layer.

In "blk.3.attn_q.weight", the *stack* is "blk", the layer's *number* is 3, and its name within the layer is the *stem*
"attn_q" followed by the *suffix* ".weight".
"""

import re
from collections.abc import Mapping
from typing import Any

from gpuload.lazy import Lazy

Tensors = dict[str, Lazy]
Place = tuple[str, int | None]  # a stack and a number

OUTSIDE: Place = ("", None)  # of the tensors that are in no layer, such as the embedding
NUMBER = r"0|[1-9][0-9]{0,8}"  # a number in a name has one spelling, so two names never mean one tensor
_IN_A_LAYER = re.compile(rf"(?P<stack>(?:[a-z]+\.)?blk)\.(?P<number>{NUMBER})\.(?P<name>.+)", re.DOTALL)


class UnknownConversionError(Exception):
    """The Hugging Face form of this GGUF is not known in full."""


class Layer(dict[str, Lazy]):
    """The tensors of one layer, by their names within it. Those that are in no layer make one more, at OUTSIDE."""

    def __init__(self, settings: Mapping[str, Any], stack: str = "", number: int | None = None) -> None:
        super().__init__()
        self.settings = settings  # of the whole model
        self.stack = stack  # "blk", "enc.blk", "dec.blk" or "v.blk"
        self.number = number

    def count(self, key: str, default: int | None = None) -> int:
        """This layer's value of a setting that must be a positive integer."""
        value = self.settings.get(key, default)
        if type(value) is list and self.number is not None and self.number < len(value):
            value = value[self.number]
        if type(value) is not int or value < 1:
            raise UnknownConversionError(f"its metadata gives no single positive {key}")
        return value

    def suffixes(self, stem: str) -> list[str]:
        """Those of ".weight" and ".bias" that it holds with this stem."""
        return [suffix for suffix in (".weight", ".bias") if stem + suffix in self]

    def add(self, name: str, tensor: Lazy) -> None:
        add_once(self, name, tensor)


def add_once(tensors: Tensors, name: str, tensor: Lazy) -> None:
    """Add a tensor under a name that no other has."""
    if tensors.setdefault(name, tensor) is not tensor:
        raise UnknownConversionError(f"it holds {name} in two forms")


def layers_of(tensors: Tensors, settings: Mapping[str, Any]) -> dict[Place, Layer]:
    """Sort tensors into layers, which come in the order of the file."""
    layers: dict[Place, Layer] = {}
    for name, tensor in tensors.items():
        place = OUTSIDE
        match = _IN_A_LAYER.fullmatch(name)
        if match:
            place = (match["stack"], int(match["number"]))
            name = match["name"]
        if place not in layers:
            layers[place] = Layer(settings, *place)
        layers[place][name] = tensor
    return layers
