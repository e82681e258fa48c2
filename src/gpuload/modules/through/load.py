"""`load_through`: give a model's own loader stand-ins, and do the copies that it asks for as one load."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, Source, tensors_of
from gpuload.modules.through.holders import held_outside_python
from gpuload.modules.through.patches import patch_hidden_calls
from gpuload.modules.through.read_ahead import ValueReader, file_position
from gpuload.modules.through.trace import Trace
from gpuload.quant.backends import KERNEL_DTYPES
from gpuload.runtime.devices import resolve_device
from gpuload.transfer.call import Call, Progress, every_tick, public_call

Weights = Iterable[tuple[str, torch.Tensor]]


def load_through(
    model: nn.Module,
    source: Source,
    load_weights: Callable[[Weights], Any] | None = None,
    *,
    progress: Progress = None,
    group: Any = None,
    **open_options: Any,
) -> Any:
    """Fill a model by its own loader, reading only the bytes that the loader copies, straight into place.

        def load_weights(weights):
            for name, tensor in weights:
                model.get_parameter(name).copy_(tensor.chunk(world_size)[rank])

        gpuload.load_through(model, "my-model", load_weights)

    The model ends as if the tensors had been real. Returns what the loader does.

    Args:
        model: The tensors are on its device, and quantized ones decode to its dtype.
        source: A file, a folder, a list of files, a URL, a Hub id or a `Checkpoint`.
        load_weights: Called once, without gradients, on an iterable of `(name, tensor)`. None is `model.load_weights`.
        progress: Whether to show a bar, or a function of (done, total) bytes, which stops the load if it raises.
        group: A process group whose ranks all make this call, and so read each byte once between them.
        open_options: Those of `gpuload.open`. Without `names` or `experts`, safetensors come as they are stored, and a
            GGUF under Hugging Face names with separate experts.
    """
    device = _device_of(model)
    with public_call(progress, group, device) as call:
        if load_weights is None:
            load_weights = getattr(model, "load_weights", None)
        if not callable(load_weights):
            remedy = "pass a function that takes (name, tensor) pairs, or use gpuload.load_into"
            raise TypeError(f"there is no load_weights to call for this {type(model).__name__}; {remedy}")
        with call.opening():
            tensors = tensors_of(open_for_a_loader(source, **open_options))
        names = sorted(tensors, key=lambda name: file_position(tensors[name]))
        reader = ValueReader(names, [tensors[name] for name in names], resolve_device(device), _dtype_of(model))
        with trace_loader(reader, call) as trace:
            with trace.pending.suspend_guard():
                trace.pending.expose(held_outside_python([*model.parameters(), *model.buffers()]))
            positions = check_between(range(len(names)), call)
            return load_weights((names[position], trace.give(position)) for position in positions)


def _device_of(model: nn.Module) -> torch.device | None:
    """The model's first GPU, or else the CPU. None if it has no memory yet."""
    devices = [tensor.device for tensor in (*model.parameters(), *model.buffers())]
    for kind in "cuda", "cpu":
        for device in devices:
            if device.type == kind:
                return device
    return None


def _dtype_of(model: nn.Module) -> torch.dtype:
    """The dtype of most of the model's floating values."""
    elements: Counter[torch.dtype] = Counter()
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in KERNEL_DTYPES and not nn.parameter.is_lazy(tensor):
            elements[tensor.dtype] += tensor.numel()
    return max(elements, key=elements.__getitem__, default=torch.bfloat16)


def open_for_a_loader(source: Source, **options: Any) -> Checkpoint:
    """Open a source in the layout that a model's loader expects, unless the options ask for another."""
    if isinstance(source, Checkpoint) or options.get("names") or options.get("experts"):
        return checkpoints.open_source(source, **options)
    checkpoint = checkpoints.open_source(source, **options | {"names": "stored"})
    if checkpoints.origin_of(checkpoint).kind == "gguf":
        return checkpoints.open_source(source, **options | {"experts": "separate"})
    return checkpoint


def check_between(positions: Iterable[int], call: Call) -> Iterator[int]:
    """Yield the positions, and let a deadline or another rank's failure end a loader that takes long."""
    check = every_tick(call.before_the_total_is_known)
    for position in positions:
        check()
        yield position


@contextmanager
def trace_loader(reader: ValueReader, call: Call) -> Iterator[Trace]:
    """Surround a loader that takes the trace's stand-ins. On leaving, its copies are done, as the call's one load."""
    trace = Trace(reader)
    try:
        with torch.no_grad(), patch_hidden_calls(trace):
            with trace:
                yield trace
            trace.make_survivors_real()
            reader.close()
            with trace.pending.suspend_guard():
                trace.pending.complete_all(call)
    except BaseException as error:
        if not any("partly written" in note for note in getattr(error, "__notes__", ())):
            error.add_note("The model may be partly written. Load it again before using it.")
        raise
    finally:
        reader.close()
        trace.pending.discard()
