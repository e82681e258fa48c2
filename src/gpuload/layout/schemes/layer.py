"""What every method works with: a layer's tensors, and the recipe that it makes of them.

In the name `mlp.up_proj.qweight`, the *layer* is `mlp.up_proj` and the *attribute* is `qweight`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpuload.formats import Scheme
from gpuload.layout import Tensors
from gpuload.lazy import Lazy, Stored

Config = Mapping[str, Any]
Parts = dict[str, Lazy]  # by role, with the codes first
# Gives whatever bears on a tensor's recipe besides its attribute, format and shape: a setting for its layer alone, or
# its values. Experts that agree in this too are laid out once for all.
Variation = Callable[[Stored], object]

AS_STORED = "names='stored' gives the raw tensors"
_MOST_ANCESTORS = 64  # so that a name of a million dots takes no longer than any other


class UnsupportedError(Exception):
    """Why a method cannot read a layer or a configuration. The caller adds the file, the tensor and the remedy."""


class Recipe(NamedTuple):
    """How one weight is made of its stored parts."""

    weight_name: str
    format_name: str
    scheme: Scheme
    shape: tuple[int, int]  # of one decoded matrix
    parts: Parts
    batched: bool = False  # the parts have a leading dimension of experts
    transposed: bool = False  # the model wants each matrix the other way round


class Layer:
    """A tensor that may be a layer's codes, and its siblings. Taking one removes it from `tensors`."""

    def __init__(self, codes_name: str, tensors: Tensors) -> None:
        self.name, dot, self.attribute = codes_name.rpartition(".")
        self.prefix = self.name + dot  # of its siblings' names
        self.codes_name = codes_name
        self.codes = tensors[codes_name]
        self.tensors = tensors

    def has(self, attribute: str) -> bool:
        return self.prefix + attribute in self.tensors

    def sibling(self, attribute: str) -> Lazy:
        """A sibling that must be there. It stays in `tensors`."""
        name = self.prefix + attribute
        if name not in self.tensors:
            raise UnsupportedError(f"its part '{name}' is missing, perhaps with the shard that holds it")
        return self.tensors[name]

    def take(self, attribute: str) -> Lazy:
        """A sibling that must be there."""
        tensor = self.sibling(attribute)
        del self.tensors[self.prefix + attribute]
        return tensor

    def take_parts(self, **attributes: str) -> Parts:
        """The codes, and a sibling for each role, as in `take_parts(scales="weight_scale")`."""
        parts = {"codes": self.take(self.attribute)}
        for role, attribute in attributes.items():
            parts[role] = self.take(attribute)
        return parts

    def codes_shape(self) -> tuple[int, int]:
        """The stored rows and columns of the codes, which must be a matrix."""
        if len(self.codes.shape) != 2:
            raise UnsupportedError(f"its shape {list(self.codes.shape)} is not a matrix's")
        rows, columns = self.codes.shape
        return rows, columns

    def recipe(self, format_name: str, scheme: Scheme, shape: tuple[int, int], parts: Parts) -> Recipe:
        """The recipe of the matrix `<layer>.weight`."""
        return Recipe(f"{self.prefix}weight", format_name, scheme, shape, parts)


class Method(NamedTuple):
    """A quantization method, with its configuration applied."""

    # Gives None if the tensor is not a layer's codes, and the weight itself if that needs no other part.
    recipe: Callable[[Layer], Recipe | Lazy | None]
    variation: Variation | None = None


def variation_by_layer(settings_of: Callable[[str], object], *attributes: str) -> Variation:
    """For a configuration in which a layer may have settings of its own.

    They are looked up only for the tensors with one of these attributes, and so once for each layer.
    """

    def variation(stored: Stored) -> object:
        layer_name, _, attribute = stored.name.rpartition(".")
        return settings_of(layer_name) if attribute in attributes else None

    return variation


def ancestors(name: str, separator: str = ".") -> list[str]:
    """The modules that hold a tensor or a module, innermost first: "a.b.c" gives "a.b" and "a"."""
    found = []
    for _ in range(_MOST_ANCESTORS):
        name = name.rpartition(separator)[0]
        if not name:
            break
        found.append(name)
    return found
