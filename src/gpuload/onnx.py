"""Run an ONNX model on torch tensors, through onnxruntime. Nothing else imports onnxruntime."""

import importlib.metadata
import os
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch  # before onnxruntime, which then finds torch's CUDA libraries
from torch.utils.dlpack import from_dlpack

from gpuload.errors import file_error, listing, printable
from gpuload.readers import magic
from gpuload.runtime.devices import Device, resolve_device

__all__ = ["Session"]

_CUDA_PROVIDER = "CUDAExecutionProvider"
_CPU_PROVIDER = "CPUExecutionProvider"
_ALIGNMENT = 16  # bytes, for onnxruntime's vector loads


class _ElementType(NamedTuple):
    number: int  # in ONNX's TensorProto.DataType
    dtype: torch.dtype


# By onnxruntime's name.
ELEMENT_TYPES = {
    "tensor(float)": _ElementType(1, torch.float32),
    "tensor(uint8)": _ElementType(2, torch.uint8),
    "tensor(int8)": _ElementType(3, torch.int8),
    "tensor(uint16)": _ElementType(4, torch.uint16),
    "tensor(int16)": _ElementType(5, torch.int16),
    "tensor(int32)": _ElementType(6, torch.int32),
    "tensor(int64)": _ElementType(7, torch.int64),
    "tensor(bool)": _ElementType(9, torch.bool),
    "tensor(float16)": _ElementType(10, torch.float16),
    "tensor(double)": _ElementType(11, torch.float64),
    "tensor(uint32)": _ElementType(12, torch.uint32),
    "tensor(uint64)": _ElementType(13, torch.uint64),
    "tensor(bfloat16)": _ElementType(16, torch.bfloat16),
}

_Shape = list[int | str | None]  # a dynamic size is a name, None or negative


class _DeclaredInput(NamedTuple):
    """What the model declares of one input."""

    type: _ElementType
    shape: _Shape | None  # None if any rank will do


class Session:
    """An ONNX model whose inputs and outputs are torch tensors on one device, which is `.device`.

    Args:
        path: The `.onnx` file. External data is found beside it.
        device: None picks CUDA if both torch and onnxruntime can use it. Asking for CUDA raises if they cannot.
        threads: The CPU threads of one operator. By default there is one for each physical core.
    """

    def __init__(self, path: str | os.PathLike[str], device: Device | None = None, *, threads: int | None = None):
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a positive integer or None, not {threads!r}")
        self._path = Path(path)
        _refuse_other_formats(self._path)
        self._session, self.device = _open(self._path, device, threads)
        self._inputs = _declared_inputs(self._path, self._session.get_inputs())
        self._outputs = {node.name: _element_type(self._path, node) for node in self._session.get_outputs()}

    @property
    def input_names(self) -> list[str]:
        """The names of the model's inputs, in the order that `run` takes them."""
        return list(self._inputs)

    @property
    def output_names(self) -> list[str]:
        """The names of the model's outputs, in the order that `run` returns them."""
        return list(self._outputs)

    def __repr__(self) -> str:
        signature = f"{listing(self._inputs)} -> {listing(self._outputs)}"
        return f"<Session {printable(self._path)} on {self.device}: {signature}>"

    def run(self, /, *ordered: torch.Tensor, **named: torch.Tensor) -> dict[str, torch.Tensor]:
        """Run the model once. Every input is required, on `.device` and with the dtype that the model declares.

        Args:
            *ordered: Inputs in the order of `input_names`.
            **named: The other inputs, by name.

        Returns:
            The outputs by name. They are new tensors, which later runs leave alone.
        """
        # The binding holds only addresses, so this keeps the tensors alive.
        inputs = {name: self._prepare_input(name, value) for name, value in self._name_inputs(ordered, named).items()}
        if self.device.type == "cuda":
            # onnxruntime does not wait for torch's stream, and it copies some inputs as soon as they are bound.
            torch.cuda.current_stream(self.device).synchronize()
        try:
            with _keep_current_gpu(self.device):
                binding = self._bind(inputs)
                self._session.run_with_iobinding(binding)
        except Exception as error:  # onnxruntime's exceptions share no other base
            raise RuntimeError(printable(f"{self._path}: the run failed: {error}")) from error

        results = {}
        for name, value in zip(self._outputs, binding.get_outputs(), strict=True):
            result = from_dlpack(value).view(self._outputs[name].dtype)  # before onnxruntime 1.32, bools are bytes
            # An input that is also an output comes back as the same memory, which the result would not keep alive.
            results[name] = result.clone() if name in inputs else result
        return results

    def _bind(self, inputs: dict[str, torch.Tensor]) -> Any:
        """A new binding for each run, since a reused one would overwrite earlier results."""
        binding = self._session.io_binding()
        device_index = self.device.index or 0
        for name, tensor in inputs.items():
            type_number = self._inputs[name].type.number
            binding.bind_input(name, self.device.type, device_index, type_number, tensor.shape, tensor.data_ptr())
        for name in self._outputs:
            binding.bind_output(name, self.device.type, device_index)
        return binding

    def _name_inputs(self, ordered: tuple[object, ...], named: dict[str, torch.Tensor]) -> dict[str, object]:
        """The arguments of `run` by name, if each input is given exactly once."""
        in_order = dict(zip(self._inputs, ordered, strict=False))
        given = {**in_order, **named}
        mistakes = {
            "unknown input": [name for name in named if name not in self._inputs],
            "input given both in order and by name": [name for name in named if name in in_order],
            "missing input": [name for name in self._inputs if name not in given],
        }
        causes = []
        if len(ordered) > len(self._inputs):
            causes.append(f"too many inputs: {len(ordered)} for {len(self._inputs)}")
        for mistake, names in mistakes.items():
            if names:
                causes.append(f"{mistake}: {listing(map(repr, names))}")
        if causes:
            expected = listing(map(repr, self._inputs)) or "none"
            raise ValueError(f"{'; '.join(causes)}; the model takes {expected}")
        return given

    def _prepare_input(self, name: str, value: object) -> torch.Tensor:
        """The input as onnxruntime must find it at its address: as the model declares it, contiguous and aligned."""
        declared = self._inputs[name]
        if not isinstance(value, torch.Tensor):
            raise _mismatch(name, "a torch.Tensor", type(value).__name__)
        if value.dtype != declared.type.dtype:
            raise _mismatch(name, f"dtype {declared.type.dtype}", value.dtype)
        if value.device != self.device:
            raise _mismatch(name, f"device {self.device}", value.device)
        # A wrapper subclass, such as QuantTensor, has no values at its address.
        is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if value.layout != torch.strided or is_wrapper:
            raise _mismatch(name, "a dense tensor", "a sparse or quantized one")
        if declared.shape is not None and not _is_allowed(value.shape, declared.shape):
            raise _mismatch(name, f"shape {declared.shape}", list(value.shape))

        tensor = value.detach().resolve_neg().contiguous()
        return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def _mismatch(name: str, expected: object, got: object) -> ValueError:
    return ValueError(printable(f"input {name!r}: expected {expected}, got {got}"))


def _is_allowed(shape: torch.Size, declared: _Shape) -> bool:
    """Whether a shape has the declared rank, and each size that the model fixes."""
    fixed = {dim: size for dim, size in enumerate(declared) if isinstance(size, int) and size >= 0}
    return len(shape) == len(declared) and all(shape[dim] == size for dim, size in fixed.items())


def _element_type(path: Path, node: Any) -> _ElementType:
    """The element type of one of onnxruntime's inputs or outputs."""
    if node.type not in ELEMENT_TYPES:
        raise file_error(path, f"its type is {node.type}, which a Session cannot pass as a tensor", node.name)
    return ELEMENT_TYPES[node.type]


def _declared_inputs(path: Path, nodes: list[Any]) -> dict[str, _DeclaredInput]:
    # onnxruntime reports the shape [] both for a scalar and for an input of any rank. Only the file tells them apart.
    have_shapes = {node.name for node in nodes if node.shape}
    if len(have_shapes) < len(nodes):
        have_shapes |= _inputs_with_shapes(path)
    inputs = {}
    for node in nodes:
        shape = node.shape if node.name in have_shapes else None
        inputs[node.name] = _DeclaredInput(_element_type(path, node), shape)
    return inputs


def _refuse_other_formats(path: Path) -> None:
    """ONNX has no magic number, so this can only refuse what is plainly something else."""
    with path.open("rb") as file:
        head = file.read(magic.HEAD_BYTES)
    if not head:
        raise file_error(path, "the file is empty; download it again")
    if kind := magic.detect_format(head):
        raise file_error(path, f"this is a {kind} checkpoint, not an ONNX model; read it with gpuload.load")
    if cause := magic.explain_impostor(head):
        raise file_error(path, f"not an ONNX model: {cause}")


def _open(path: Path, asked: Device | None, threads: int | None) -> tuple[Any, torch.device]:
    """onnxruntime's session, and the device that it runs on. Only `asked=None` may fall back on the CPU."""
    device = resolve_device(asked)
    has_cuda_provider = _CUDA_PROVIDER in _onnxruntime().get_available_providers()
    if device.type == "cuda" and asked is not None and not has_cuda_provider:
        raise RuntimeError(_no_cuda(device, "this build has no CUDA provider; replace it with gpuload[onnx-gpu]"))
    if device.type != "cuda" or not has_cuda_provider:
        return _cpu_session(path, threads), torch.device("cpu")

    try:
        return _cuda_session(path, device, threads), device
    except Exception as error:
        problem = _no_cuda(device, str(error))
    # Even when CUDA is required: if the CPU fails as well, then the file is to blame, and this says so.
    session = _cpu_session(path, threads)
    if asked is not None:
        raise RuntimeError(problem)
    warnings.warn(f"running on the CPU: {problem}", RuntimeWarning, stacklevel=3)
    return session, torch.device("cpu")


def _onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        remedy = "install gpuload[onnx], or gpuload[onnx-gpu] for CUDA, but not both"
        raise ImportError(f"gpuload.onnx needs onnxruntime ({error}); {remedy}") from error
    return onnxruntime


def _new_session(path: Path, provider: object, threads: int | None) -> Any:
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0  # 0 is onnxruntime's default
    # By path, so that external data is found.
    return onnxruntime.InferenceSession(str(path), options, [provider], enable_fallback=0)


def _keep_current_gpu(device: torch.device) -> AbstractContextManager[object]:
    """Restore the current GPU afterwards. The CUDA provider leaves its own selected, which changes what "cuda" is."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _cuda_session(path: Path, device: torch.device, threads: int | None) -> Any:
    with _keep_current_gpu(device):
        session = _new_session(path, (_CUDA_PROVIDER, {"device_id": device.index}), threads)
    # A provider that fails to load leaves a working CPU session and no error.
    if _CUDA_PROVIDER not in session.get_providers():
        raise RuntimeError("its CUDA provider did not load; check the CUDA and cuDNN versions that it needs")
    return session


def _cpu_session(path: Path, threads: int | None) -> Any:
    try:
        return _new_session(path, _CPU_PROVIDER, threads)
    except Exception as error:
        is_unparsed = type(error).__name__ == "InvalidProtobuf"
        cause = "cut short, damaged or not an ONNX model" if is_unparsed else "onnxruntime refuses this graph"
        raise file_error(path, f"{cause}: {error}") from error


def _no_cuda(device: torch.device, cause: str) -> str:
    if _is_installed("onnxruntime") and _is_installed("onnxruntime-gpu"):
        cause += ". onnxruntime and onnxruntime-gpu overwrite each other: uninstall both, then install only the second"
    return printable(f"onnxruntime cannot use {device}: {cause}")


def _is_installed(package: str) -> bool:
    return bool(list(importlib.metadata.distributions(name=package)))


# Just enough of protobuf to find the inputs that declare a shape. The onnx package would load all the weights to say.

# Paths of field numbers in onnx.proto.
_GRAPH_INPUTS = (7, 11)  # ModelProto.graph.input
_INPUT_NAME = (1,)  # ValueInfoProto.name
_INPUT_SHAPE = (2, 1, 2)  # ValueInfoProto.type.tensor_type.shape

# Wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}


def _inputs_with_shapes(path: Path) -> set[str]:
    names = set()
    with path.open("rb") as file:
        if file.read(8)[4:] == b"ORTM":  # onnxruntime's own format, which is not protobuf
            return set()
        model = range(path.stat().st_size)
        for graph_input in _fields_at(file, model, _GRAPH_INPUTS):
            if not _fields_at(file, graph_input, _INPUT_SHAPE):
                continue
            for name in _fields_at(file, graph_input, _INPUT_NAME):
                file.seek(name.start)
                names.add(file.read(len(name)).decode())
    return names


def _fields_at(file: BinaryIO, message: range, numbers: tuple[int, ...]) -> list[range]:
    """The byte ranges of the strings or messages at a path of field numbers. onnxruntime has found the file valid."""
    if not numbers:
        return [message]
    found = []
    position = message.start
    while position < message.stop:
        file.seek(position)
        number, wire_type = divmod(_read_varint(file), 8)
        length = _read_length(file, wire_type)
        content = range(file.tell(), file.tell() + length)
        if number == numbers[0] and wire_type == _LENGTH_DELIMITED:
            found += _fields_at(file, content, numbers[1:])
        position = content.stop
    return found


def _read_length(file: BinaryIO, wire_type: int) -> int:
    """How many bytes are left of the field whose tag was just read. A varint is read through, and leaves none."""
    if wire_type == _LENGTH_DELIMITED:
        return _read_varint(file)
    if wire_type == _VARINT:
        _read_varint(file)
    return _FIXED_BYTES.get(wire_type, 0)


def _read_varint(file: BinaryIO) -> int:
    """Seven bits a byte, the lowest first. The top bit says that another byte follows."""
    [byte] = file.read(1)
    if byte < 0x80:
        return byte
    return (byte & 0x7F) | (_read_varint(file) << 7)
