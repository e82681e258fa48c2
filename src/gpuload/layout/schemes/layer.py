"""What every method works with: a layer's tensors, the settings of its configuration, and the recipe that it gives."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpuload.formats import Scheme
from gpuload.lazy import LazyTensor, Stored

Config = Mapping[str, Any]

AS_STORED = "names='stored' gives the raw tensors"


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

    def recipe(self, name: str, scheme: Scheme, shape: tuple[int, ...], parts: dict[str, LazyTensor]) -> Recipe:
        if len(shape) != 2 or len(self.codes.shape) != 2:
            raise UnsupportedError(f"its shape {list(self.codes.shape)} is not a matrix's")
        return Recipe(f"{self.prefix}weight", name, scheme, (shape[0], shape[1]), parts)


class Method(NamedTuple):
    """A quantization method, with its configuration applied."""

    recipe: Callable[[Layer], Recipe | None]  # None if the tensor is not a layer's codes
    # Whatever else than a tensor's last segment, format and shape bears on its recipe: a setting for its layer alone,
    # or its values. Experts that agree in this too are laid out once for all.
    variation: Callable[[Stored], object] | None = None


def setting(config: Config, key: str, *allowed: Any, default: Any = None) -> Any:
    """One of the allowed values, whatever its case."""
    value = default if config.get(key) is None else config[key]
    if isinstance(value, str):
        value = value.lower()
    if value not in allowed:
        raise UnsupportedError(f"{key}={value!r} is not supported, only {' or '.join(map(repr, allowed))}")
    return allowed[allowed.index(value)]


def group_size(value: Any, what: str = "group_size") -> int:
    """A group's or a block's size, where 0 stands for the whole dimension."""
    if type(value) is not int or value == 0 or not -1 <= value < 1 << 31:
        raise UnsupportedError(f"{what}={value!r} is neither a positive whole number nor -1")
    return max(value, 0)


def block_size(config: Config, key: str) -> tuple[int, int]:
    value = config.get(key)
    if type(value) is not list or len(value) != 2:
        raise UnsupportedError(f"{key}={value!r} is not a pair of sizes")
    return group_size(value[0], key), group_size(value[1], key)
