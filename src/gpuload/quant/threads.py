"""Torch's own threads meet after every small operation, which on a busy machine takes ten times the work."""

import ctypes

import torch

_set_omp_threads = getattr(ctypes.pythonapi, "omp_set_num_threads", None)
CAN_RUN_ALONE = _set_omp_threads is not None


def run_alone() -> None:
    """Keep this thread's torch operations on this thread. `torch.set_num_threads` would reach other threads too."""
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    if _set_omp_threads is not None:
        _set_omp_threads(1)
