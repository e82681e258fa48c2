"""Run an ONNX model on torch tensors, through onnxruntime. Nothing else imports onnxruntime."""

import importlib.metadata
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch  # before onnxruntime, which then finds torch's CUDA libraries
from torch.utils.dlpack import from_dlpack

from gpuload.errors import fault, listing, printable
from gpuload.readers import sniff
from gpuload.runtime.devices import Device, resolve_device

__all__ = ["Session"]

_CUDA = "CUDAExecutionProvider"
_CPU = torch.device("cpu")
# By onnxruntime's name: the number in ONNX's TensorProto, and the dtype.
_TYPES = {
    "tensor(float)": (1, torch.float32),
    "tensor(uint8)": (2, torch.uint8),
    "tensor(int8)": (3, torch.int8),
    "tensor(uint16)": (4, torch.uint16),
    "tensor(int16)": (5, torch.int16),
    "tensor(int32)": (6, torch.int32),
    "tensor(int64)": (7, torch.int64),
    "tensor(bool)": (9, torch.bool),
    "tensor(float16)": (10, torch.float16),
    "tensor(double)": (11, torch.float64),
    "tensor(uint32)": (12, torch.uint32),
    "tensor(uint64)": (13, torch.uint64),
    "tensor(bfloat16)": (16, torch.bfloat16),
}


class _Input(NamedTuple):
    type_number: int
    dtype: torch.dtype
    shape: list[int | str | None] | None  # a name or None for a dynamic size; None for any rank


class Session:
    """An ONNX model whose inputs and outputs are torch tensors on one device.

    `device=None` picks CUDA if both torch and onnxruntime can use it. Asking for CUDA raises if they cannot.
    `threads` bounds the CPU threads of one operator; by default there is one for each physical core.
    """

    def __init__(self, path: str | os.PathLike[str], device: Device | None = None, *, threads: int | None = None):
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a positive integer or None, not {threads!r}")
        self._path = Path(path)
        _check_head(self._path)
        self._session, self.device = _open(self._path, device, threads)
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        for node in (*inputs, *outputs):
            if node.type not in _TYPES:
                raise fault(self._path, f"its type is {node.type}, which a Session cannot pass as a tensor", node.name)
        scalars = _shaped_inputs(self._path) if any(not node.shape for node in inputs) else set()
        self._inputs = {
            node.name: _Input(*_TYPES[node.type], node.shape if node.shape or node.name in scalars else None)
            for node in inputs
        }
        self._outputs = {node.name: _TYPES[node.type][1] for node in outputs}

    @property
    def input_names(self) -> list[str]:
        return list(self._inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self._outputs)

    def __repr__(self) -> str:
        return f"<Session {self._path} on {self.device}: {listing(self._inputs)} -> {listing(self._outputs)}>"

    def run(self, /, *ordered: torch.Tensor, **named: torch.Tensor) -> dict[str, torch.Tensor]:
        """Run once. The results are new tensors, in output order, and later runs leave them alone."""
        # The binding holds only addresses, so this keeps the tensors alive.
        tensors = {name: self._checked(name, value) for name, value in self._match(ordered, named).items()}
        place = self.device.type, self.device.index or 0
        if (
            self.device.type == "cuda"
        ):  # onnxruntime does not wait for torch's stream, and copies some inputs on binding
            torch.cuda.current_stream(self.device).synchronize()
        try:
            binding = self._session.io_binding()  # a reused one would overwrite earlier results
            for name, tensor in tensors.items():
                binding.bind_input(name, *place, self._inputs[name].type_number, tensor.shape, tensor.data_ptr())
            for name in self._outputs:
                binding.bind_output(name, *place)
            self._session.run_with_iobinding(binding)
        except Exception as error:  # onnxruntime's exceptions share no other base
            raise RuntimeError(printable(f"{self._path}: the run failed: {error}")) from error
        results = {}
        for (name, dtype), value in zip(self._outputs.items(), binding.get_outputs(), strict=True):
            result = from_dlpack(value).view(dtype)  # before onnxruntime 1.32, bools arrive as bytes
            # An input that is also an output comes back as the same memory, which the result would not keep alive.
            results[name] = result.clone() if name in tensors else result
        return results

    def _match(self, ordered: tuple[object, ...], named: dict[str, torch.Tensor]) -> dict[str, object]:
        given = dict(zip(self._inputs, ordered, strict=False))
        mistakes = {
            "unknown input": [name for name in named if name not in self._inputs],
            "input given both in order and by name": [name for name in named if name in given],
            "missing input": [name for name in self._inputs if name not in given and name not in named],
        }
        causes = [f"{mistake}: {listing(map(repr, names))}" for mistake, names in mistakes.items() if names]
        if len(ordered) > len(self._inputs):
            causes.insert(0, f"too many inputs: {len(ordered)} for {len(self._inputs)}")
        if causes:
            raise ValueError(f"{'; '.join(causes)}; the model takes {listing(map(repr, self._inputs)) or 'none'}")
        return {**given, **named}

    def _checked(self, name: str, value: object) -> torch.Tensor:
        """The tensor as onnxruntime must find it at its address: contiguous, and aligned for vector loads."""
        _, dtype, shape = self._inputs[name]

        def mismatch(expected: object, got: object) -> ValueError:
            return ValueError(printable(f"input {name!r}: expected {expected}, got {got}"))

        if not isinstance(value, torch.Tensor):
            raise mismatch("a torch.Tensor", type(value).__name__)
        if value.dtype != dtype:
            raise mismatch(f"dtype {dtype}", value.dtype)
        if value.device != self.device:
            raise mismatch(f"device {self.device}", value.device)
        # A wrapper subclass, such as QuantTensor, has no values at its address.
        if value.layout != torch.strided or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise mismatch("a dense tensor", "a sparse or quantized one")
        if shape is not None:
            wanted = f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
            if value.dim() != len(shape):
                raise mismatch(f"rank {len(shape)}, shape {wanted}", f"rank {value.dim()}, shape {list(value.shape)}")
            if any(isinstance(size, int) and 0 <= size != got for size, got in zip(shape, value.shape, strict=True)):
                raise mismatch(f"shape {wanted}", list(value.shape))
        tensor = value.detach().resolve_neg().contiguous()
        return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _check_head(path: Path) -> None:
    """ONNX has no magic number, so this can only refuse what is plainly something else."""
    with path.open("rb") as file:
        head = file.read(sniff.HEAD_BYTES)
    if not head:
        raise fault(path, "the file is empty; download it again")
    if kind := sniff.kind(head):
        raise fault(path, f"this is a {kind} checkpoint, not an ONNX model; read it with gpuload.load")
    if cause := sniff.impostor(head):
        raise fault(path, f"not an ONNX model: {cause}")


def _open(path: Path, asked: Device | None, threads: int | None) -> tuple[Any, torch.device]:
    device = resolve_device(asked)
    try:
        import onnxruntime
    except ImportError as error:
        remedy = "install gpuload[onnx], or gpuload[onnx-gpu] for CUDA, but not both"
        raise ImportError(f"gpuload.onnx needs onnxruntime ({error}); {remedy}") from error

    def create(provider: object) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        # By path, so that external data is found.
        return onnxruntime.InferenceSession(str(path), options, [provider], enable_fallback=0)

    problem = None
    if device.type == "cuda" and _CUDA in onnxruntime.get_available_providers():
        try:
            session = create((_CUDA, {"device_id": device.index}))
        except Exception as error:
            problem = str(error)
        else:
            # A provider that fails to load leaves a working CPU session and no error.
            if _CUDA in session.get_providers():
                return session, device
            problem = "its CUDA provider did not load; check the CUDA and cuDNN versions that it needs"
            del session
    elif device.type == "cuda" and asked is not None:
        raise RuntimeError(_no_cuda(device, "this build has no CUDA provider; replace it with gpuload[onnx-gpu]"))

    # Even when CUDA is required: if the CPU fails as well, then the fault lies in the file.
    try:
        session = create("CPUExecutionProvider")
    except Exception as error:
        unparsed = type(error).__name__ == "InvalidProtobuf"
        cause = "cut short, damaged or not an ONNX model" if unparsed else "onnxruntime refuses this graph"
        raise fault(path, f"{cause}: {error}") from error
    if problem is not None and asked is not None:
        raise RuntimeError(_no_cuda(device, problem))
    if problem is not None:
        warnings.warn(f"running on the CPU: {_no_cuda(device, problem)}", RuntimeWarning, stacklevel=3)
    return session, _CPU


def _no_cuda(device: torch.device, cause: str) -> str:
    if all(list(importlib.metadata.distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        cause += ". onnxruntime and onnxruntime-gpu overwrite each other: uninstall both, then install only the second"
    return printable(f"onnxruntime cannot use {device}: {cause}")


def _shaped_inputs(path: Path) -> set[str]:
    """The inputs that declare a shape. onnxruntime reports [] both for a scalar and for an input of any rank."""
    with path.open("rb") as file:
        if file.read(8)[4:] == b"ORTM":  # onnxruntime's own format, which is not protobuf
            return set()
        names = set()
        for value in _submessages(file, range(path.stat().st_size), 7, 11):  # model.graph.input
            if any(True for _ in _submessages(file, value, 2, 1, 2)):  # .type.tensor_type.shape
                for name in _submessages(file, value, 1):
                    file.seek(name.start)
                    names.add(file.read(len(name)).decode())
        return names


def _submessages(file: BinaryIO, span: range, number: int, *deeper: int) -> Iterator[range]:
    """The byte ranges at a path of field numbers, in protobuf that onnxruntime has already parsed."""
    position = span.start
    while position < span.stop:
        file.seek(position)
        field, wire = divmod(_varint(file), 8)
        length = _varint(file) if wire in (0, 2) else 0
        position = file.tell() + {1: 8, 2: length, 5: 4}.get(wire, 0)
        if (field, wire) == (number, 2):
            inner = range(position - length, position)
            yield from _submessages(file, inner, *deeper) if deeper else [inner]


def _varint(file: BinaryIO) -> int:
    [byte] = file.read(1)
    return byte if byte < 128 else byte - 128 + (_varint(file) << 7)
