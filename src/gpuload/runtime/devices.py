"""Where tensors go: the choice of device, dtypes, and allocation."""

from collections.abc import Sequence

import torch

from gpuload.formats import DENSE
from gpuload.runtime import native

Device = torch.device | str | int

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, format.dtype) for name, format in DENSE.items()}
FORMATS = {dtype: DENSE[name] for name, dtype in DTYPES.items()}
HUGE_PAGE = 2 << 20


def resolve_device(device: Device | None) -> torch.device:
    """The CPU, or a GPU with its index. None is the current GPU if there is one, and an integer is a GPU's index."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise ValueError(f"gpuload loads onto 'cuda' or 'cpu', not '{chosen}'")
    if not torch.cuda.is_available():
        raise RuntimeError(f"'{chosen}' was asked for, but torch {torch.__version__} sees no CUDA device; use 'cpu'")
    index = torch.cuda.current_device() if chosen.index is None else chosen.index
    if index >= torch.cuda.device_count():
        raise RuntimeError(f"'{chosen}' was asked for, but torch sees {torch.cuda.device_count()} CUDA device(s)")
    return torch.device("cuda", index)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """`torch.empty`, in huge pages on the CPU, where page faults would take most of a load's time."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= HUGE_PAGE:
        native.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def allocated_event(device: torch.device) -> torch.cuda.Event | None:
    """After this event, memory that the caller has just allocated is free for other streams to write.

    Until then, work that is queued on the caller's stream may still use it, for tensors that have been freed.
    """
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
