"""The WeightMap that `load` returns."""

from __future__ import annotations

import copy
import difflib
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from gpuload import display
from gpuload.checkpoint import Checkpoint
from gpuload.quant.tensor import QuantTensor
from gpuload.readers.locate import PathLike
from gpuload.runtime.devices import FORMATS
from gpuload.saving import weight_maps
from gpuload.transfer.report import Report

Named = tuple[str, torch.Tensor]


def _format_name(tensor: torch.Tensor) -> str:
    if isinstance(tensor, QuantTensor):
        return tensor.format
    return str(FORMATS.get(tensor.dtype, tensor.dtype))


class _NoTensorError(KeyError):
    """Near names are sought only if the error is shown. That is slow, and a loop may try for many optional keys."""

    def __init__(self, name: object, names: Sequence[object] = ()) -> None:
        super().__init__(name)
        self._names = names

    def __str__(self) -> str:
        (name,) = self.args
        message = f"no tensor {name!r}"
        near = difflib.get_close_matches(str(name), list(map(str, self._names)), n=3)
        if near:
            message += f"; did you mean {' or '.join(map(repr, near))}?"
        return message


class WeightMap(dict[str, torch.Tensor]):
    """A dict of loaded tensors, dense or packed, with the checkpoint's `metadata` and the load's `report`.

    Args:
        tensors: By name, as `dict` takes them.
        metadata: A GGUF's keys and values, or safetensors' `__metadata__`.
    """

    report: Report | None = None  # only on the map that `load` returned

    def __init__(
        self, tensors: Mapping[str, torch.Tensor] | Iterable[Named] = (), metadata: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(tensors)
        self.metadata: Mapping[str, Any] = {} if metadata is None else metadata

    @property
    def nbytes(self) -> int:
        """The memory that the tensors take, packed ones as packed."""
        return sum(tensor.nbytes for tensor in self.values() if isinstance(tensor, torch.Tensor))

    def dense(self) -> WeightMap:
        """The entries that are not packed."""
        entries = {name: tensor for name, tensor in self.items() if not isinstance(tensor, QuantTensor)}
        return WeightMap(entries, self.metadata)

    def quantized(self) -> WeightMap:
        """The entries that are packed, as `QuantTensor`s."""
        entries = {name: tensor for name, tensor in self.items() if isinstance(tensor, QuantTensor)}
        return WeightMap(entries, self.metadata)

    def subtree(self, prefix: str) -> WeightMap:
        """The entries below a module, named as that module's `load_state_dict` wants them.

        Args:
            prefix: The module's name, such as "model.layers.0". One with no entries raises `KeyError`.
        """
        if not prefix:
            return self.copy()
        start = prefix.removesuffix(".") + "."
        below = {name.removeprefix(start): tensor for name, tensor in self.items() if name.startswith(start)}
        if not below:
            self.__missing__(f"{start}*")
        return WeightMap(below, self.metadata)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a safetensors checkpoint that works: experts apart, packed weights decoded, and config.json true.

        Args:
            path: A `.safetensors` file, or a folder for shards.
            overwrite: Replace a checkpoint that is there. Otherwise that raises `FileExistsError`.
        """
        weight_maps.save(self, self.metadata, source_of(self), path, overwrite)

    def copy(self) -> WeightMap:
        """Another map of the same tensors."""
        return WeightMap(self, self.metadata)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> WeightMap:
        return WeightMap(copy.deepcopy(dict(self), memo), self.metadata)

    def __reduce__(self) -> Any:
        # Saved as an ordinary state dict, which `torch.load` takes without being told to trust this class.
        return OrderedDict, (), None, None, iter(self.items())

    def __missing__(self, name: str) -> NoReturn:
        raise _NoTensorError(name, list(self))

    def _rows(self) -> list[display.Row]:
        rows = []
        for name, tensor in self.items():
            if isinstance(tensor, torch.Tensor):
                format_and_device = f"{_format_name(tensor)} {tensor.device}"
                rows.append(display.Row(str(name), 1, format_and_device, tuple(tensor.shape), tensor.nbytes))
            else:
                rows.append(display.Row(str(name), 1, type(tensor).__name__, (), 0))
        return rows

    def __repr__(self) -> str:
        return display.as_text("WeightMap", self._rows())

    def _repr_html_(self) -> str:
        return display.as_html("WeightMap", self._rows())


def source_of(weights: object) -> Checkpoint | None:
    """The checkpoint that a weight map, or the one that it was made from, was loaded from."""
    return getattr(weights.metadata, "checkpoint", None) if isinstance(weights, WeightMap) else None
