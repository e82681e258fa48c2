"""`load`, `stream` and the WeightMap that `load` returns."""

from __future__ import annotations

import copy
import difflib
from collections import OrderedDict
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NoReturn

import torch

from gpuload import manifest
from gpuload.checkpoint import Checkpoint, Source, opened
from gpuload.errors import clear_frames
from gpuload.quant.backends import check_backend
from gpuload.quant.tensor import QuantTensor
from gpuload.readers.locate import PathLike
from gpuload.runtime.devices import DTYPES, Device, resolve_device
from gpuload.saving import write_weights
from gpuload.transfer.executor import Named, transfer
from gpuload.transfer.targets import Target, check_dtype, decoded_dtype, result_dtype, target

_FORMAT_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class WeightMap(dict[str, torch.Tensor]):
    """A dict of loaded tensors, dense or packed, with the checkpoint's `metadata`."""

    def __init__(
        self, tensors: Mapping[str, torch.Tensor] | Iterable[Named] = (), metadata: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(tensors)
        self.metadata: Mapping[str, Any] = {} if metadata is None else metadata

    @property
    def nbytes(self) -> int:
        """The memory that the tensors take, packed ones as packed."""
        return sum(tensor.nbytes for tensor in self.values())

    def dense(self) -> WeightMap:
        """The entries that are not packed."""
        return WeightMap({name: t for name, t in self.items() if not isinstance(t, QuantTensor)}, self.metadata)

    def quantized(self) -> WeightMap:
        """The entries that are QuantTensors."""
        return WeightMap({name: t for name, t in self.items() if isinstance(t, QuantTensor)}, self.metadata)

    def subtree(self, prefix: str) -> WeightMap:
        """The entries below a module, named as that module names them."""
        start = prefix.removesuffix(".") + "." if prefix else ""
        below = {name.removeprefix(start): tensor for name, tensor in self.items() if name.startswith(start)}
        return WeightMap(below, self.metadata) if below or not prefix else self.__missing__(f"{start}*")

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one `.safetensors` file, or a folder of shards. Packed weights are written decoded."""
        sizes = {name: tensor.numel() * tensor.itemsize for name, tensor in self.items()}
        write_weights(path, sizes, lambda names: {name: self[name] for name in names}, overwrite=overwrite)

    def copy(self) -> WeightMap:
        return WeightMap(self, self.metadata)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> WeightMap:
        return WeightMap(copy.deepcopy(dict(self), memo), self.metadata)

    def __reduce__(self) -> Any:
        # Saved as an ordinary state dict, which `torch.load` takes without being told to trust this class.
        return OrderedDict, (), None, None, iter(self.items())

    def __missing__(self, name: str) -> NoReturn:
        near = difflib.get_close_matches(str(name), self, n=3)
        raise KeyError(f"no tensor {name!r}" + (f"; did you mean {' or '.join(map(repr, near))}?" if near else ""))

    def _rows(self) -> list[manifest.Row]:
        def format(tensor: torch.Tensor) -> str:
            return str(
                tensor.format if isinstance(tensor, QuantTensor) else _FORMAT_NAMES.get(tensor.dtype, tensor.dtype)
            )

        return [manifest.Row(name, 1, f"{format(t)} {t.device}", tuple(t.shape), t.nbytes) for name, t in self.items()]

    def __repr__(self) -> str:
        return manifest.as_text("WeightMap", self._rows())

    def _repr_html_(self) -> str:
        return manifest.as_html("WeightMap", self._rows())


def _planned(
    source: Source, device: Device | None, dtype: torch.dtype | None, dequantize: bool, backend: str, **options: Any
) -> tuple[Checkpoint, list[Target]]:
    where = resolve_device(device)
    check_dtype(dtype)
    check_backend(backend, where)
    checkpoint = opened(source, **options)
    decoded = decoded_dtype(checkpoint)
    targets = [
        target(name, tensor, where, result_dtype(tensor.stored_as, dtype, decoded), dequantize)
        for name, tensor in checkpoint.items()
    ]
    return checkpoint, targets


def load_targets(targets: Sequence[Target], backend: str, progress: bool | None) -> dict[str, torch.Tensor]:
    try:
        with closing(transfer(targets, backend, progress)) as tensors:
            return dict(tensors)
    except BaseException as error:
        clear_frames(error)
        raise


def load(
    source: Source,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    *,
    dequantize: bool = True,
    backend: str = "auto",
    progress: bool | None = None,
    **open_options: Any,
) -> WeightMap:
    """Load every tensor of a checkpoint onto a device. `open_options` are those of `gpuload.open`."""
    checkpoint, targets = _planned(source, device, dtype, dequantize, backend, **open_options)
    return WeightMap(load_targets(targets, backend, progress), checkpoint.metadata)


def stream(
    source: Source,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    *,
    dequantize: bool = True,
    backend: str = "auto",
    progress: bool | None = None,
    **open_options: Any,
) -> Generator[Named, None, None]:
    """Yield `(name, tensor)` in file order, reading ahead in bounded memory. Each tensor is the caller's to keep."""
    _, targets = _planned(source, device, dtype, dequantize, backend, **open_options)
    return transfer(targets, backend, progress, bounded=True)
