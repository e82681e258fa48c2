"""What every method works with: a layer's tensors, and the recipe that it makes of them.

In the name `mlp.up_proj.qweight`, the *layer* is `mlp.up_proj` and the *attribute* is `qweight`.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpuload import lazy
from gpuload.formats import DENSE, Scheme
from gpuload.layout import Tensors
from gpuload.lazy import Lazy, Stored

Config = Mapping[str, Any]
Parts = dict[str, Lazy]  # by role, with the codes first
# Returns whatever bears on a tensor's recipe besides its attribute, format and shape, such as its layer's own settings.
# Experts with equal fingerprints share one recipe.
Fingerprint = Callable[[Stored], object]

AS_STORED = "names='stored' gives the raw tensors"
# For each dtype in which a code takes one byte: the name of the weight's format, and its `Scheme.code`.
BYTE_CODES = {"F8_E4M3": ("FP8", "e4m3"), "F8_E5M2": ("FP8", "e5m2"), "I8": ("INT8", "int8")}
_MOST_BYTES = 1 << 16  # in a tensor that is read while a checkpoint is opened
_MOST_ANCESTORS = 64  # so that a name of a million dots takes no longer than any other


class UnsupportedError(Exception):
    """Why a method cannot read a layer or a configuration. The caller adds the file, the tensor and the remedy."""


class Recipe(NamedTuple):
    """How one weight is made of its stored parts. A [256, 512] AWQ weight, in groups of 128 columns, is:

        Recipe("up_proj.weight", "AWQ4", Scheme("uint", 4, "awq", block=(1, 128)), shape=(256, 512), parts=parts)

    Its `parts` are the stored `qweight` as "codes", `scales` as "scales", and `qzeros` as "zeros".
    """

    weight_name: str
    format_name: str
    scheme: Scheme
    shape: tuple[int, int]  # of one decoded matrix
    parts: Parts
    batched: bool = False  # the parts have a leading dimension of experts
    transposed: bool = False  # the model wants each matrix the other way round


class StoredLayer:
    """A stored tensor that may be a layer's codes, with access to the layer's other tensors.

    For "mlp.up_proj.qweight", `name` is "mlp.up_proj" and `attribute` is "qweight". `take("scales")` then removes
    "mlp.up_proj.scales" from `tensors`, the checkpoint's tensors that no weight has claimed yet.
    """

    def __init__(self, codes_name: str, tensors: Tensors) -> None:
        self.name, dot, self.attribute = codes_name.rpartition(".")
        self.prefix = self.name + dot  # of its siblings' names
        self.codes_name = codes_name
        self.codes = tensors[codes_name]
        self.tensors = tensors

    def has(self, attribute: str) -> bool:
        return self.prefix + attribute in self.tensors

    def take(self, attribute: str) -> Lazy:
        """Remove one of the layer's tensors from `tensors`, and return it. It must be there."""
        name = self.prefix + attribute
        if name not in self.tensors:
            raise UnsupportedError(f"its part '{name}' is missing, perhaps with the shard that holds it")
        return self.tensors.pop(name)

    def take_parts(self, **attributes: str) -> Parts:
        """Take the codes, and one more tensor for each role, as in `take_parts(scales="weight_scale")`."""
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

    def byte_recipe(self, dtype: str, block: tuple[int, int], parts: Parts) -> Recipe:
        """The recipe of a matrix with one byte for each value. `dtype` is a key of BYTE_CODES."""
        format_name, code = BYTE_CODES[dtype]
        return self.recipe(format_name, Scheme(code, bits=8, packing="rows", block=block), self.codes_shape(), parts)


class Method(NamedTuple):
    """A quantization method, with its configuration applied."""

    # Gives None if the tensor is not a layer's codes, and the weight itself if that needs no other part.
    recipe: Callable[[StoredLayer], Recipe | Lazy | None]
    fingerprint: Fingerprint | None = None


def fingerprint_by_layer(settings_of: Callable[[str], object], *attributes: str) -> Fingerprint:
    """Make a fingerprint that is a layer's own settings, for a configuration in which a layer may have some.

    Only tensors with one of the `attributes` are looked up, so that each layer costs one look-up.
    """

    def fingerprint(stored: Stored) -> object:
        layer_name, _, attribute = stored.name.rpartition(".")
        return settings_of(layer_name) if attribute in attributes else None

    return fingerprint


def ancestors(name: str, separator: str = ".") -> list[str]:
    """The modules that hold a tensor or a module, innermost first: "a.b.c" gives "a.b" and "a"."""
    found = []
    for _ in range(_MOST_ANCESTORS):
        name = name.rpartition(separator)[0]
        if not name:
            break
        found.append(name)
    return found


# Stored tensors that are not yet part of a weight


def stored_of(tensor: Lazy) -> Stored:
    """Return the header's entry for a tensor that has not been cut or joined."""
    return tensor.pieces[0].stored[0]


def reinterpret(tensor: Lazy, shape: tuple[int, ...], format: str | None = None) -> Lazy:
    """View a stored tensor's bytes in another shape, and perhaps another dtype."""
    stored = stored_of(tensor)._replace(shape=shape)
    if format:
        stored = stored._replace(format=DENSE[format])
    return lazy.from_stored(stored)


def read_bytes(tensor: Lazy) -> bytes:
    stored = stored_of(tensor)
    if tensor.nbytes > _MOST_BYTES:
        raise UnsupportedError(f"its part '{stored.name}' has {tensor.nbytes} bytes, which is far too many")
    return stored.blob.read(stored.offset, tensor.nbytes)


def read_json(tensor: Lazy) -> Config:
    """Read the JSON object whose text a tensor of bytes holds."""
    content: Config = json.loads(read_bytes(tensor))
    return content
