"""The table kernels of `stack` and `blocks`: a window's jobs in one launch, wherever their rows say."""

import itertools
import re
from typing import NamedTuple

import pytest
import torch

from gpuload.benchmarks.synthetic_blocks import random_blocks, reference_values
from gpuload.formats import DECODABLE, Scheme
from gpuload_kernels import blocks, scaled_table, stack, tables

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on overflow and NaN

CASTS = list(itertools.permutations(sorted(tables.FLOATS, key=str), 2))
COPY = (torch.uint8, torch.uint8)
POISON = 0xA5


def random_values(count, dtype):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(256, (count, dtype.itemsize), dtype=torch.uint8, generator=generator).flatten().view(dtype)


def shifted(values, elements, device):
    return torch.cat([values.new_zeros(elements), values]).to(device)[elements:]


class Job(NamedTuple):
    source: torch.Tensor
    target: torch.Tensor
    values: int
    run: int
    loops: tuple[int, ...] = (1, 1, 0, 1, 0, 0)  # a single contiguous run


def launch(kernel, jobs, device):
    """Returns the table afterwards."""
    rows = []
    tiles = 0
    for job in jobs:
        row, own_tiles = kernel.row(tiles, job.source.data_ptr(), job.target.data_ptr(), job.values, job.run, job.loops)
        rows.append(row)
        tiles += own_tiles
    table = torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.uint8).to(device)
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    kernel.launcher.launch(table.data_ptr(), len(jobs), tiles, stream)
    return memoryview(table.cpu().numpy())


def assert_cast(got, values):
    got, expected = got.cpu().clone(), values.to(got.dtype)
    if values.dtype != got.dtype:  # a cast keeps a NaN, but not its payload
        assert torch.equal(got.isnan(), expected.isnan())
        got[got.isnan()] = expected[expected.isnan()] = 0
    assert torch.equal(got.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def check_flat_jobs(cases, wanted, device):
    """A case is values, and how many elements its source and its target lie past an aligned address."""
    arena = torch.full((1 << 20,), POISON, dtype=torch.uint8, device=device)
    jobs, start = [], 0
    for values, source_shift, target_shift in cases:
        start = start // 64 * 64 + 128 + target_shift * wanted.itemsize
        target = arena[start : start + len(values) * wanted.itemsize].view(wanted)
        jobs.append(Job(shifted(values, source_shift, device), target, len(values), len(values)))
        start += target.nbytes
    launch(stack.table_kernel(cases[0][0].dtype, wanted, device), jobs, device)
    for (values, _, _), job in zip(cases, jobs, strict=True):
        assert_cast(job.target, values)
        job.target.view(torch.uint8).fill_(POISON)
    assert (arena == POISON).all(), "wrote outside a job"


@pytest.mark.parametrize(("stored", "wanted"), [*CASTS, COPY], ids=str)
def test_any_size_at_any_address(stored, wanted, triton_device):
    sizes_and_shifts = [(8192 + 48, 0, 0), (8192 + 3, 0, 0), (1040, 1, 0), (32, 0, 1), (1, 3, 5)]
    cases = [(random_values(count, stored), *shifts) for count, *shifts in sizes_and_shifts]
    check_flat_jobs(cases, wanted, triton_device)


@pytest.mark.parametrize(("stored", "wanted"), CASTS, ids=str)
def test_casts_round_once(stored, wanted, triton_device):
    """Every 16-bit value, and float32 values on both sides of ties and exactly on them."""
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    tails = torch.tensor([0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)
    singles = (halves[::31, None].int() << 16 | tails).flatten()
    check_flat_jobs([((singles if stored.itemsize == 4 else halves).view(stored), 0, 0)], wanted, triton_device)


def test_three_loops_and_a_step_place_the_runs(triton_device):
    values = torch.arange(2 * 3 * 4 * 5.0).view(2, 3, 4, 5)
    target = torch.zeros(5, 3, 2, 4, dtype=torch.float16, device=triton_device).permute(2, 1, 3, 0)
    outer, middle, inner, step = target.stride()
    job = Job(values.to(triton_device), target, values.numel(), 5, (step, 4, 2 * inner, 3, 2 * middle, 2 * outer))
    launch(stack.table_kernel(torch.float32, torch.float16, triton_device), [job], triton_device)
    assert_cast(target, values)


def test_only_a_finite_value_that_becomes_infinite_flags_its_job(triton_device):
    sources = [torch.tensor([value], device=triton_device) for value in (65519.9, 65520.0, torch.inf, -1e9, torch.nan)]
    jobs = [Job(source, source.half(), 1, 1) for source in sources]
    table = launch(stack.table_kernel(torch.float32, torch.float16, triton_device), jobs, triton_device)
    assert tables.find_overflows(table) == [1, 3]


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("name", ["Q4_K", "IQ4_NL"])
def test_jobs_of_blocks(name, step, triton_device):
    """Two jobs of two runs. A run is a tile and part of the next, and a gap follows it."""
    run = 4096 + 256
    block = DECODABLE[name].block
    jobs = []
    expected = []
    for seed in range(2):
        stored = random_blocks(name, 2 * run // block, seed)
        target = torch.zeros(2, run + 8, step, dtype=torch.bfloat16, device=triton_device)
        loops = (step, 2, target[0].nbytes, 1, 0, 0)
        jobs.append(Job(torch.from_numpy(stored).to(triton_device), target, 2 * run, run, loops))
        expected.append(torch.zeros_like(target, device="cpu"))
        expected[-1][:, :run, 0] = torch.from_numpy(reference_values(name, stored)).view(2, run)
    launch(blocks.table_kernel(name, torch.bfloat16, step == 1, triton_device), jobs, triton_device)
    for job, values in zip(jobs, expected, strict=True):
        assert_cast(job.target, values)


def table_kernels():
    """One for each way through the three kernels."""
    cpu, int32, half, bfloat16 = torch.device("cpu"), torch.int32, torch.float16, torch.bfloat16
    awq = Scheme("uint", 4, "awq", (1, 128)), {"scales": half, "zeros": int32}
    gptq = Scheme("uint", 4, "gptq", (1, 128), True), {"scales": half, "zeros": int32, "groups": int32}
    fp8 = Scheme("e4m3", 8, "rows", (128, 128)), {"scales": torch.float32}
    return {
        "copy": lambda: stack.table_kernel(*COPY, cpu),
        "cast": lambda: stack.table_kernel(torch.float32, half, cpu),
        "Q4_K": lambda: blocks.table_kernel("Q4_K", bfloat16, True, cpu),
        "Q6_K": lambda: blocks.table_kernel("Q6_K", half, True, cpu),
        "awq": lambda: scaled_table.table_kernel(*awq, half, True, cpu),
        "gptq": lambda: scaled_table.table_kernel(*gptq, bfloat16, True, cpu),
        "fp8": lambda: scaled_table.table_kernel(*fp8, bfloat16, True, cpu),
    }


@pytest.mark.compiled
@pytest.mark.parametrize("name", table_kernels())
def test_stores_are_wide_and_nothing_spills(name, ptx_run):
    with ptx_run.emulated(execute=False) as launches:
        table_kernels()[name]().launcher.launch(0, 1, 1, 0)
    cost = launches[0].cost(1)
    assert cost.spills == 0
    assert 128 in cost.store_bits


@pytest.mark.compiled
def test_one_variant_whatever_the_table(compile_only):
    launcher = table_kernels()["cast"]().launcher
    with compile_only(80) as compiled:
        for address, jobs in (16, 1), (1 << 40, 16), (1 << 20 | 8, 333):
            launcher.launch(address, jobs, 1, 0)
    assert len({kernel.hash for kernel in compiled}) == 1
    assert re.search(r"ld\.global\.v4\.b32", compiled[0].asm["ptx"])
