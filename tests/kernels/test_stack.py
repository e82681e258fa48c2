import itertools
import re

import pytest
import torch

from gpuload_kernels.stack import CASTS, stack

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on overflow and NaN

PAIRS = list(itertools.permutations(sorted(CASTS, key=str), 2))
COPIES = [(t, t) for t in (torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.int32, torch.complex64)]
POISON = 0xA5


def random_values(count, dtype):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(256, (count, dtype.itemsize), dtype=torch.uint8, generator=generator).flatten().view(dtype)


def lay_out(cases, device):
    """Stage (values, out dtype, source shift, target shift); a shift is in elements past a 64-byte boundary."""
    staged = torch.zeros(2**21, dtype=torch.uint8, device=device)
    arena = torch.full((2**21,), POISON, dtype=torch.uint8, device=device)
    pieces, source, target = [], 0, 0
    for values, dtype, source_shift, target_shift in cases:
        source = source // 64 * 64 + 64 + source_shift * values.itemsize
        target = target // 64 * 64 + 128 + target_shift * dtype.itemsize
        staged[source : source + values.nbytes] = values.view(torch.uint8)
        out = arena[target : target + len(values) * dtype.itemsize].view(dtype)
        pieces.append((source, values.dtype, out))
        source, target = source + values.nbytes, target + out.nbytes
    return staged[:source], pieces, arena


def check(cases, pieces, arena):
    for (values, dtype, *_), (_, _, out) in zip(cases, pieces, strict=True):
        got, expected = out.cpu().clone(), values.to(dtype)
        if values.dtype != dtype:  # a cast keeps a NaN, but not its payload
            assert torch.equal(got.isnan(), expected.isnan())
            got[got.isnan()] = expected[expected.isnan()] = 0
        assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8)), (values.dtype, dtype, len(values))
        out.view(torch.uint8).fill_(POISON)
    assert (arena == POISON).all(), "wrote outside a piece"


def awkward_cases():
    sizes_and_shifts = [(8192 + 48, 0, 0), (8192 + 3, 0, 0), (1040, 1, 0), (32, 0, 1), (1, 3, 5), (0, 0, 0)]
    return [
        (random_values(count, stored), dtype, source_shift, target_shift)
        for stored, dtype in PAIRS + COPIES
        for count, source_shift, target_shift in sizes_and_shifts
    ]


def rounding_cases():
    """Every 16-bit value, and float32 values on both sides of ties and exactly on them."""
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    tails = torch.tensor([0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)
    singles = (halves[::31, None].int() << 16 | tails).flatten()
    return [((singles if stored.itemsize == 4 else halves).view(stored), dtype, 0, 0) for stored, dtype in PAIRS]


CASES = pytest.mark.parametrize("make_cases", [awkward_cases, rounding_cases])


@CASES
def test_places_and_casts(make_cases, triton_device):
    cases = make_cases()
    staged, pieces, arena = lay_out(cases, triton_device)
    stack(staged, pieces)
    check(cases, pieces, arena)


@pytest.mark.compiled
@CASES
def test_compiled_code_places_all_in_one_launch(make_cases, ptx_run):
    cases = make_cases()
    staged, pieces, arena = lay_out(cases, "cpu")
    with ptx_run.emulated(arena) as launches:
        stack(staged, pieces)
    assert len(launches) == 1
    check(cases, pieces, arena)


@pytest.mark.compiled
def test_alignment_is_judged_by_address_not_offset(ptx_run):
    cases = [(random_values(64, torch.float32), torch.float16, 1, 0)]
    staged, [(offset, stored, out)], arena = lay_out(cases, "cpu")
    pieces = [(offset - 4, stored, out)]
    with ptx_run.emulated(arena):
        stack(staged[4:], pieces)
    check(cases, pieces, arena)


@pytest.mark.compiled
def test_nothing_to_place_launches_nothing(compile_only):
    with compile_only(90) as kernels:
        stack(torch.empty(0, dtype=torch.uint8), [])
        stack(torch.empty(0, dtype=torch.uint8), [(0, torch.float32, torch.empty(0, 4))])
    assert not kernels


@pytest.mark.parametrize("offset", [-4, 4])
def test_refuses_a_piece_outside_the_staged_bytes(offset):
    with pytest.raises(ValueError, match="outside the 16 staged bytes"):
        stack(torch.zeros(16, dtype=torch.uint8), [(offset, torch.float32, torch.empty(4, dtype=torch.float16))])


@pytest.mark.compiled
@pytest.mark.parametrize("arch", [80, 90])
def test_one_variant_with_wide_accesses(arch, compile_only):
    staged, pieces, _ = lay_out(awkward_cases(), "cpu")
    with compile_only(arch) as kernels:
        stack(staged, pieces)
        stack(staged[1:], [(0, torch.uint8, torch.empty(1, dtype=torch.uint8))])
    assert kernels[0] is kernels[1]
    assert re.search(r"ld\.global\.v4\.b32", kernels[0].asm["ptx"])
    assert re.search(r"st\.global\.v4\.b32", kernels[0].asm["ptx"])


@pytest.mark.compiled
@pytest.mark.parametrize("arch", [80, 90])
def test_no_spills(arch, ptx_run):
    with ptx_run.emulated(execute=False, arch=arch) as launches:
        stack(torch.zeros(4, dtype=torch.uint8), [(0, torch.float32, torch.empty(1))])
    assert launches[0].cost(8192).spills == 0


@pytest.mark.cuda
@pytest.mark.compiled
def test_tables_outlive_a_backlog_on_a_side_stream():
    cases = awkward_cases()
    staged, pieces, arena = lay_out(cases, "cuda")
    stack(staged, [(0, torch.uint8, staged.new_empty(1))])  # compile first, or the backlog is over by then
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for piece in pieces:
            stack(staged, [piece])
    torch.cuda.synchronize()
    check(cases, pieces, arena)
