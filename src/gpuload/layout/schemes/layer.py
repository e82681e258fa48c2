"""What every method works with: a layer's tensors, the settings of its configuration, and the recipe that it gives."""

import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpuload import lazy
from gpuload.formats import DENSE, Scheme
from gpuload.lazy import LazyTensor, Stored

Config = Mapping[str, Any]

AS_STORED = "names='stored' gives the raw tensors"
_MOST_HELD_BYTES = 1 << 16  # in a tensor that is read while a checkpoint is opened
_MOST_SEGMENTS = 64  # that are looked at in a name


class UnsupportedError(Exception):
    """The caller adds the file, the tensor and the way out."""


class Recipe(NamedTuple):
    """How one weight is made of its stored parts."""

    weight: str
    name: str  # of its format
    scheme: Scheme
    shape: tuple[int, int]
    parts: dict[str, LazyTensor]  # by role, with the codes first
    batched: bool = False  # the parts have a leading dimension of experts
    transposed: bool = False


class Layer:
    """A tensor that may be a layer's codes, and its siblings. Taking one removes it from the checkpoint."""

    def __init__(self, name: str, tensors: dict[str, LazyTensor]) -> None:
        self.name, dot, self.last = name.rpartition(".")
        self.prefix = self.name + dot
        self.tensors = tensors
        self.codes = tensors[name]

    def has(self, last: str) -> bool:
        return self.prefix + last in self.tensors

    def take(self, **roles: str | None) -> dict[str, LazyTensor]:
        """The codes, and for each role the sibling with that last segment. A role of None is left out."""
        names = {role: self.prefix + last for role, last in {"codes": self.last, **roles}.items() if last}
        if missing := [name for name in names.values() if name not in self.tensors]:
            raise UnsupportedError(f"its part '{missing[0]}' is missing, perhaps with the shard that holds it")
        return {role: self.tensors.pop(name) for role, name in names.items()}

    def remove(self, last: str) -> LazyTensor:
        """One sibling, which is known to be there."""
        return self.tensors.pop(self.prefix + last)

    def recipe(self, name: str, scheme: Scheme, shape: tuple[int, ...], parts: dict[str, LazyTensor]) -> Recipe:
        if len(shape) != 2 or len(self.codes.shape) != 2:
            raise UnsupportedError(f"its shape {list(self.codes.shape)} is not a matrix's")
        return Recipe(f"{self.prefix}weight", name, scheme, (shape[0], shape[1]), parts)


class Method(NamedTuple):
    """A quantization method, with its configuration applied."""

    # None if the tensor is not a layer's codes, and the weight itself if it needs no other part.
    recipe: Callable[[Layer], Recipe | LazyTensor | None]
    # Whatever else than a tensor's last segment, format and shape bears on its recipe: a setting for its layer alone,
    # or its values. Experts that agree in this too are laid out once for all.
    variation: Callable[[Stored], object] | None = None


def setting(config: Config, key: str, *allowed: Any, default: Any = None) -> Any:
    """One of the allowed values, whatever its case."""
    value = default if config.get(key) is None else config[key]
    if isinstance(value, str):
        value = value.lower()
    if value not in allowed:
        raise UnsupportedError(f"{key}={reprlib.repr(value)} is not supported, only {' or '.join(map(repr, allowed))}")
    return allowed[allowed.index(value)]


def group_size(value: Any, what: str = "group_size") -> int:
    """A group's or a block's size, where 0 stands for the whole dimension."""
    if type(value) is not int or value == 0 or not -1 <= value < 1 << 31:
        raise UnsupportedError(f"{what}={reprlib.repr(value)} is neither a positive whole number nor -1")
    return max(value, 0)


def block_size(config: Config, key: str) -> tuple[int, int]:
    value = config.get(key)
    if type(value) is not list or len(value) != 2:
        raise UnsupportedError(f"{key}={reprlib.repr(value)} is not a pair of sizes")
    return group_size(value[0], key), group_size(value[1], key)


def row_or_tensor(scales_shape: tuple[int, ...]) -> tuple[int, int]:
    """The block, for a matrix that has a scale for each row or else only one."""
    is_by_row = bool(scales_shape) and scales_shape[0] != 1
    return (1, 0) if is_by_row else (0, 0)


def ancestors(name: str) -> list[str]:
    """The modules that hold a tensor or a module, innermost first."""
    found: list[str] = []
    while len(found) < _MOST_SEGMENTS and (name := name.rpartition(".")[0]):
        found.append(name)
    return found


def stored_of(tensor: LazyTensor) -> Stored:
    return tensor.pieces[0].stored[0]


def reshaped(tensor: LazyTensor, shape: tuple[int, ...], format: str | None = None) -> LazyTensor:
    """A stored tensor's bytes in another shape, and perhaps another dtype."""
    stored = stored_of(tensor)
    return lazy.whole(stored._replace(shape=shape, format=DENSE[format] if format else stored.format))


def bytes_held(tensor: LazyTensor) -> bytes:
    """The content of a tiny tensor, read now."""
    stored = stored_of(tensor)
    if tensor.nbytes > _MOST_HELD_BYTES:
        raise UnsupportedError(f"its part '{stored.name}' has {tensor.nbytes} bytes, which is far too many")
    return stored.blob.read(stored.offset, tensor.nbytes)


def json_held(tensor: LazyTensor) -> Config:
    content = json.loads(bytes_held(tensor))
    if not isinstance(content, dict):
        raise UnsupportedError(f"its part '{stored_of(tensor).name}' is not a JSON object")
    return content
