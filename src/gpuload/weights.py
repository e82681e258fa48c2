"""`load`, `stream` and the WeightMap that `load` returns."""

from __future__ import annotations

import copy
import difflib
import math
import time
from collections import OrderedDict
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gpuload import manifest
from gpuload.checkpoint import Checkpoint, Source, opened
from gpuload.errors import clear_frames
from gpuload.layout.quantized import is_scaled
from gpuload.lazy import LazyTensor
from gpuload.quant.backends import check_backend
from gpuload.quant.tensor import QuantTensor
from gpuload.readers.locate import PathLike
from gpuload.readers.sidecars import Sidecars
from gpuload.runtime.devices import DTYPES, Device, resolve_device
from gpuload.saving import write_weights
from gpuload.transfer.executor import Call, Named, transfer
from gpuload.transfer.progress import Progress, check_progress
from gpuload.transfer.ranks import together
from gpuload.transfer.report import Report
from gpuload.transfer.targets import Target, check_dtype, configured_dtype, decoded_dtype, result_dtype, target

_FORMAT_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _format_name(tensor: torch.Tensor) -> str:
    if isinstance(tensor, QuantTensor):
        return tensor.format
    return _FORMAT_NAMES.get(tensor.dtype, str(tensor.dtype))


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
        return sum(tensor.nbytes for tensor in self.values())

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
        """Write the tensors as safetensors, under their names here. Packed weights are written decoded.

        Args:
            path: A `.safetensors` file, or a folder for shards.
            overwrite: Replace a checkpoint that is there. Otherwise that raises `FileExistsError`.
        """
        sizes = {name: tensor.numel() * tensor.itemsize for name, tensor in self.items()}

        def fetch(names: list[str]) -> dict[str, torch.Tensor]:
            return {name: self[name] for name in names}

        write_weights(path, sizes, fetch, overwrite=overwrite)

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
        message = f"no tensor {name!r}"
        near = difflib.get_close_matches(str(name), self, n=3)
        if near:
            message += f"; did you mean {' or '.join(map(repr, near))}?"
        raise KeyError(message)

    def _rows(self) -> list[manifest.Row]:
        rows = []
        for name, tensor in self.items():
            format_and_device = f"{_format_name(tensor)} {tensor.device}"
            rows.append(manifest.Row(name, 1, format_and_device, tuple(tensor.shape), tensor.nbytes))
        return rows

    def __repr__(self) -> str:
        return manifest.as_text("WeightMap", self._rows())

    def _repr_html_(self) -> str:
        return manifest.as_html("WeightMap", self._rows())


def _targets(
    source: Source, device: Device | None, dtype: torch.dtype | None, dequantize: bool, backend: str, **options: Any
) -> tuple[Checkpoint, list[Target]]:
    """Check the arguments of `load`, open its source, and say what each tensor is to become."""
    where = resolve_device(device)
    check_dtype(dtype)
    check_backend(backend, where)
    checkpoint = opened(source, **options)
    decoded = decoded_dtype(checkpoint)
    targets = []
    for name, tensor in checkpoint.items():
        own_dtype = result_dtype(tensor.stored_as, dtype, decoded)
        targets.append(target(name, tensor, where, own_dtype, dequantize))
    return checkpoint, targets


def load_targets(
    targets: Sequence[Target], backend: str, progress: Progress, group: Any = None, started: float | None = None
) -> WeightMap:
    """Load them all, or none.

    `started` is the `perf_counter` at the user's call. Without it the load is gpuload's own, and is not logged.
    """
    opening_seconds = None if started is None else time.perf_counter() - started
    weights = WeightMap()
    try:
        with closing(transfer(targets, Call(backend, progress, group, opening_seconds))) as tensors:
            while True:  # a `for` loop would drop the report that the generator returns
                weights.update([next(tensors)])
    except StopIteration as end:
        weights.report = end.value
        return weights
    except BaseException as error:
        weights.clear()  # a notebook keeps the traceback, and with it this frame
        clear_frames(error)
        raise


def load_part(
    part: LazyTensor,
    whole: LazyTensor,
    index: tuple[slice, ...],
    shape: tuple[int, ...],
    device: Device | None,
    dtype: torch.dtype | None,
) -> torch.Tensor:
    """`part[index].reshape(shape)`, dense and in memory of its own, in the dtype that `load` would give `whole`."""
    check_dtype(dtype)
    decoded = torch.bfloat16
    if is_scaled(whole):
        file = whole.pieces[0].stored[0].blob
        decoded = configured_dtype(Sidecars(file.folder).settings())
    name = whole.pieces[0].name if whole.pieces else ""
    wanted = target(name, part, resolve_device(device), result_dtype(whole.stored_as, dtype, decoded))
    loaded = load_targets([wanted], "auto", progress=False)[name]
    with _disable_current_modes():
        if loaded.numel() > math.prod(shape):
            loaded = loaded[index].flatten().clone()
        return loaded.reshape(shape)


def load(
    source: Source,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    *,
    dequantize: bool = True,
    backend: str = "auto",
    progress: Progress = None,
    group: Any = None,
    **open_options: Any,
) -> WeightMap:
    """Load every tensor of a checkpoint onto a device.

        weights = gpuload.load("model.gguf", "cuda", torch.bfloat16)

    Args:
        source: A file, a folder, a list of files, a URL, a Hub id or a `Checkpoint`.
        device: None is CUDA if there is one, and otherwise the CPU.
        dtype: What floating weights are cast to, rounding once. With None, dense ones stay as they are stored.
        dequantize: False keeps quantized weights packed, as `QuantTensor`s.
        backend: "triton", "torch", or "auto" for Triton on CUDA.
        progress: Whether to show a bar, or a function of (done, total) bytes, which stops the load if it raises.
        group: A process group whose ranks all make this call, and so read each byte once between them.
        open_options: Those of `gpuload.open`.
    """
    started = time.perf_counter()
    with together(group, device) as ranks:
        check_progress(progress)
        checkpoint, targets = _targets(source, device, dtype, dequantize, backend, **open_options)
        weights = load_targets(targets, backend, progress, ranks, started)
    weights.metadata = checkpoint.metadata
    return weights


def stream(
    source: Source,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    *,
    dequantize: bool = True,
    backend: str = "auto",
    progress: Progress = None,
    group: Any = None,
    **open_options: Any,
) -> Generator[Named, None, Report]:
    """Yield `(name, tensor)` in file order, reading ahead in bounded memory. Each tensor is the caller's to keep.

        for name, tensor in gpuload.stream("my-model", names="stored"):
            ...

    The arguments are those of `gpuload.load`.
    """
    started = time.perf_counter()
    with together(group, device) as ranks:
        check_progress(progress)
        _, targets = _targets(source, device, dtype, dequantize, backend, **open_options)
    opening_seconds = time.perf_counter() - started
    return transfer(targets, Call(backend, progress, ranks, opening_seconds, streaming=True))
