"""The choice among the tensor cores, the CUDA cores, and decoding the whole weight first.

It was made from the machine code, not from timings. bench/matmul_sweep.py ranks the alternatives.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import torch

from gpuload_kernels.matmul import scaled_spans
from gpuload_kernels.matmul.spec import MatmulSpec
from gpuload_kernels.matmul.tensor_cores import Tile, count_tiles, is_tuned

# A tile for the tensor cores, or the other kernel, or None to decode first.
Choice = Tile | Literal["cuda cores"] | None

# Each program reads all of its tokens from the L2 cache, so more tokens want more rows to share that.
_MANY_TOKENS = {16: Tile(tokens=16, rows=32, warps=4), 64: Tile(tokens=32, rows=32, warps=4)}

# For each kind of weight: up to so many tokens for each matrix, the choice. With more than the last, decode first.
TABLE: dict[str, dict[int, Choice]] = {
    "wide loads": {2: Tile(8, 16, 4, direct=True), 8: Tile(8, 16, 4), **_MANY_TOKENS},
    # A thread needs four rows, to share the words that it loads.
    "awq": {2: Tile(8, 32, 4, direct=True), 8: Tile(8, 32, 4), **_MANY_TOKENS},
    # On the tensor cores, each of a decoder's narrow loads touches eight rows' cache lines.
    "narrow loads": {2: "cuda cores", 8: Tile(8, 16, 4), **_MANY_TOKENS},
    "no tensor cores": {8: "cuda cores"},
    "no kernel": {},
}

_STEP = 256  # the columns that a warp takes at a time
_BUSY_WARPS = 12  # for each multiprocessor: about as many as keep enough loads in flight to use all of the bandwidth


class GpuTraits(NamedTuple):
    """What the choice needs to know of a GPU."""

    has_tensor_cores: bool  # that this kernel can use: Triton does from sm_80 on, and the spans hold NVIDIA's PTX
    multiprocessors: int


def describe_gpu(device: torch.device) -> GpuTraits:
    """The traits of a device. The CPU stands for an H100, since kernels run there only in tests."""
    if device.type != "cuda":
        return GpuTraits(has_tensor_cores=True, multiprocessors=132)
    properties = torch.cuda.get_device_properties(device)
    return GpuTraits(torch.version.hip is None and properties.major >= 8, properties.multi_processor_count)


def choose(spec: MatmulSpec, gpu: GpuTraits) -> Choice:
    """What `TABLE` says for this matmul."""
    tokens_each = math.ceil(spec.tokens / spec.matrices)
    # The CUDA cores take no global scale, and decode an expert again for each of its tokens.
    experts_are_shared = spec.has_ends and 2 * spec.tokens > spec.matrices
    avoid_cuda_cores = experts_are_shared or "global_scale" in spec.roles
    kind = _kind(spec, gpu)
    for most_tokens, choice in TABLE[kind].items():
        if tokens_each > most_tokens or (kind == "narrow loads" and choice == "cuda cores" and avoid_cuda_cores):
            continue
        return _fit_warps(choice, spec, gpu) if isinstance(choice, Tile) else choice
    return None


def _kind(spec: MatmulSpec, gpu: GpuTraits) -> str:
    """The key of `TABLE` for this weight on this GPU."""
    is_gguf = isinstance(spec.format, str)
    if spec.dtype == torch.float32 or not gpu.has_tensor_cores:
        return "no tensor cores" if is_gguf and "global_scale" not in spec.roles else "no kernel"
    if isinstance(spec.format, str):
        return "wide loads" if is_tuned(spec) else "narrow loads"
    if not scaled_spans.has_span(spec):
        return "no kernel"
    return "awq" if spec.format.packing == "awq" else "wide loads"


def _fit_warps(tile: Tile, spec: MatmulSpec, gpu: GpuTraits) -> Tile:
    """Fewer warps if the rows are too short for them, and twice as many if the programs cannot keep the GPU busy."""
    steps = math.ceil(spec.columns / _STEP)
    if steps <= tile.warps // 2:
        return dataclasses.replace(tile, warps=steps)
    programs = count_tiles(spec, tile) * math.ceil(spec.rows / tile.rows)
    is_idle = programs * tile.warps < _BUSY_WARPS * gpu.multiprocessors
    has_room = tile.tokens <= 16  # x takes 512 bytes of shared memory for each token and warp, and sm_86 has 99 KiB
    if is_idle and has_room and steps >= 4 * tile.warps:
        return dataclasses.replace(tile, warps=2 * tile.warps)
    return tile
