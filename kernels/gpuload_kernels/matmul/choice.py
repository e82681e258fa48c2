"""The choice among the tensor cores, the CUDA cores, and decoding the whole weight first."""

import functools
from typing import Literal

import torch
import triton

from gpuload_kernels.matmul import scaled_spans
from gpuload_kernels.matmul.problem import Problem
from gpuload_kernels.matmul.tensor_cores import Tile, is_tuned

# A tile for the tensor cores, or the other kernel, or None to decode first.
Choice = Tile | Literal["cuda cores"] | None

# For each kind of weight: up to so many tokens for each matrix, the choice. With more than the last, decode first.
TABLE: dict[str, dict[int, Choice]] = {
    "tuned": {8: Tile(8, 16, 4), 16: Tile(16, 32, 4), 64: Tile(32, 32, 4)},
    "awq": {8: Tile(8, 32, 4), 16: Tile(16, 32, 4), 64: Tile(32, 32, 4)},
    "any type": {2: "cuda cores", 8: Tile(8, 16, 4), 16: Tile(16, 16, 4), 64: Tile(32, 16, 4)},
    "no tensor cores": {8: "cuda cores"},
    "no kernel": {},
}


@functools.cache
def has_tensor_cores(device: torch.device) -> bool:
    """Triton uses them from sm_80 on, and the spans hold PTX. The CPU counts, as kernels run there only in tests."""
    if device.type != "cuda":
        return True
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def _kind(problem: Problem, device: torch.device) -> str:
    can_use_tensor_cores = problem.dtype != torch.float32 and has_tensor_cores(device)
    if not isinstance(problem.format, str):
        if not can_use_tensor_cores or not scaled_spans.has_span(problem):
            return "no kernel"
        return "awq" if problem.format.packing == "awq" else "tuned"
    if "global_scale" in problem.roles:
        return "tuned" if can_use_tensor_cores else "no kernel"
    if not can_use_tensor_cores:
        return "no tensor cores"
    return "tuned" if is_tuned(problem) else "any type"


def choose(problem: Problem, device: torch.device) -> Choice:
    """What `TABLE` says for this problem."""
    tokens_each = triton.cdiv(problem.tokens, problem.matrices)
    for most_tokens, choice in TABLE[_kind(problem, device)].items():
        if tokens_each <= most_tokens:
            return choice
    return None
