"""A table of the kernels' sm_90 machine code, in bfloat16. It needs no GPU, and times nothing.

python bench/machine_code.py [TYPE ...]
"""

import sys
from pathlib import Path

import torch
import triton

import sass_bound
from gpuload.benchmarks.cases import TYPES, make_case, type_name
from gpuload.formats import DECODABLE
from gpuload.quant.decode import parts_by_role
from gpuload.quant.packed import stored_parts
from gpuload_kernels import blocks, scaled
from gpuload_kernels.matmul import plans
from gpuload_kernels.matmul.tensor_cores import Tile

sys.path.append(str(Path(__file__).parents[1] / "tests/tools"))
import ptx_run

SHAPE = (64, 4096)
TOKENS = 8
DTYPE = torch.bfloat16
HEADINGS = ["Type", "Decoding: instructions", "Registers", "Matmul: instructions", "Registers"]


def format_cells(kernel, weights_for_each_thread):
    counts = sass_bound.count(kernel, weights_for_each_thread)
    spills = f", and {counts.spills} spills" if counts.spills else ""
    return [f"{sum(counts.opcodes.values()):.1f}", f"{counts.registers}{spills}"]


def count_decoding(case):
    out = torch.empty_like(case.reference, dtype=DTYPE)
    with ptx_run.emulated(execute=False) as launches:
        if case.name in DECODABLE:
            blocks.dequantize(case.name, case.parts["blocks"], out)
        else:
            scaled.dequantize_scaled(case.format.scheme, out, **parts_by_role(case.format, case.parts, out.shape))
    (launch,) = launches
    threads = launch.grid[0] * launch.kernel.metadata.num_warps * ptx_run.WARP
    return format_cells(launch.kernel, out.numel() / threads)


def count_matmul(case):
    format = case.format
    parts = {part.role: case.parts[part.name] for part in stored_parts(format)}
    with ptx_run.emulated(execute=False) as launches:
        plans.multiply(format.scheme or format.name, SHAPE, parts, torch.empty(TOKENS, SHAPE[1], dtype=DTYPE))
    if not launches:
        return ["not fused", ""]
    (launch,) = launches
    (tile,) = [value for value in launch.kernel.src.constants.values() if isinstance(value, Tile)]
    return format_cells(launch.kernel, tile.rows * 8)  # a thread has 64 weights of every eighth row


def main(names):
    print(f"Triton {triton.__version__}\n")
    print(f"| {' | '.join(HEADINGS)} |\n|---|--:|--:|--:|--:|")
    for name in names:
        case = make_case(name, SHAPE, torch.device("cpu"))
        print(f"| {' | '.join([name, *count_decoding(case), *count_matmul(case)])} |", flush=True)


if __name__ == "__main__":
    main([type_name(name) for name in sys.argv[1:]] or [name for name in TYPES if name != "GPTQ4_ACT"])
