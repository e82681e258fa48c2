"""Known codes, packed here bit by bit, must decode exactly through torch, Triton and the compiled PTX."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch

from gpuload.benchmarks.synthetic_scaled import SCALED_CASES
from gpuload.formats import Scheme
from gpuload.quant import scaled as twin
from gpuload_kernels.scaled import dequantize_scaled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, on overflow and NaN

F32, F16, BF16, E4M3, E8M0 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu
DECODERS = {"torch": twin.decode_scaled, "triton": dequantize_scaled}


class Spec(NamedTuple):
    code: str
    bits: int
    packing: str
    block: tuple[int, int]
    scales: torch.dtype
    zeros: str | None = None  # "packed", "v1" or "int8"
    groups: bool = False
    global_scale: str | None = None  # "times" or "over"
    column_scales: str | None = None  # the same


SPECS = {
    "awq": Spec("uint", 4, "awq", (1, 128), F16, "packed"),
    "awq-g32": Spec("uint", 4, "awq", (1, 32), BF16, "packed"),
    "awq-ungrouped": Spec("uint", 4, "awq", (1, 0), F16, "packed"),
    "awq-divided": Spec("uint", 4, "awq", (1, 32), F16, "packed", column_scales="over"),
    "gptq2-v1": Spec("uint", 2, "gptq", (1, 64), F16, "v1"),
    "gptq3-v1": Spec("uint", 3, "gptq", (1, 128), F16, "v1", groups=True),
    "gptq4-v1": Spec("uint", 4, "gptq", (1, 128), F16, "v1", groups=True),
    "gptq8-v1": Spec("uint", 8, "gptq", (1, 0), BF16, "v1"),
    "gptq3-v2": Spec("uint", 3, "gptq", (1, 20), F32, "packed"),
    "gptq4-no-zeros": Spec("uint", 4, "gptq", (1, 256), F16),
    "int4": Spec("uint", 4, "rows", (1, 128), BF16),
    "int4-zeros": Spec("uint", 4, "rows", (1, 32), F16, "packed"),
    "int4-act-order": Spec("uint", 4, "rows", (1, 32), F16, "packed", groups=True),
    "int4-plain-zeros": Spec("uint", 4, "rows", (1, 12), F16, "int8"),
    "uint8-zeros": Spec("uint", 8, "rows", (3, 64), BF16, "packed"),
    "int8": Spec("int8", 8, "rows", (1, 0), BF16, "int8"),
    "int4-paired-rows": Spec("int4", 4, "rows", (1, 128), F32, column_scales="times"),
    "e5m2": Spec("e5m2", 8, "rows", (0, 0), F32),
    "fp8-column": Spec("e4m3", 8, "rows", (0, 1), F32),
    "fp8-block": Spec("e4m3", 8, "rows", (128, 128), F32),
    "fp8-small-block": Spec("e4m3", 8, "rows", (24, 40), E8M0),
    "fp8-tensor": Spec("e4m3", 8, "rows", (0, 0), BF16),
    "mxfp4": Spec("e2m1", 4, "rows", (1, 32), torch.uint8),
    "nvfp4-times": Spec("e2m1", 4, "rows", (1, 16), E4M3, global_scale="times"),
    "nvfp4-over": Spec("e2m1", 4, "rows", (1, 16), E4M3, global_scale="over"),
}


def small_float(code, exponent_bits, mantissa_bits):
    mantissa, exponent = code % 2**mantissa_bits, (code >> mantissa_bits) % 2**exponent_bits
    size = (mantissa / 2**mantissa_bits + (exponent > 0)) * 2.0 ** (
        np.maximum(exponent, 1) + 1 - 2 ** (exponent_bits - 1)
    )
    return np.where(code >> (exponent_bits + mantissa_bits), -size, size).astype("f4")


def e4m3(code):
    return np.where(code % 128 == 127, np.float32("nan"), small_float(code, 4, 3))


def pack(fields, bits, axis, word="<i4"):
    """One little-endian bit string along an axis. Padding is all ones, so that reading it shows."""
    fields = np.moveaxis(fields, axis, -1)
    string = (fields[..., None] >> np.arange(bits) & 1).reshape(*fields.shape[:2], -1)
    string = np.pad(string, [(0, 0), (0, 0), (0, -string.shape[2] % (8 * np.dtype(word).itemsize))], constant_values=1)
    return np.moveaxis(np.ascontiguousarray(np.packbits(string, -1, bitorder="little")).view(word), -1, axis)


def pack_outputs(fields, spec):
    if spec.packing == "awq":
        fields = fields[:, np.arange(fields.shape[1]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()]
    if spec.zeros != "v1":
        return pack(fields, spec.bits, 1)
    if spec.bits == 3:
        return pack((fields - 1) % 8, 3, 1)
    return pack(fields, spec.bits, 1) - np.int32({2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[spec.bits])


def random_scales(shape, dtype, rng):
    """(stored, float32). One-byte scales take every value, in turn; others include zero and a subnormal."""
    if dtype.itemsize == 1:
        byte = (rng.permutation(math.prod(shape)).reshape(shape) - 2) % 256
        value = e4m3(byte) if dtype == E4M3 else np.where(byte == 255, np.nan, 2.0 ** (byte - 127)).astype("f4")
        return torch.from_numpy(byte.astype("u1")).view(dtype), value
    stored = torch.from_numpy(rng.normal(size=shape)).to(dtype)
    stored.view(-1)[5:7] = torch.tensor([0, torch.finfo(dtype).tiny / 4], dtype=dtype)[: max(0, stored.numel() - 5)]
    return stored, stored.float().numpy()


def make(spec, shape):
    """A scheme, its parts by role, and the float32 weight."""
    rng = np.random.default_rng(shape)
    B, N, K = shape
    row, column = (np.arange(n) // (block or n) for n, block in zip((N, K), spec.block, strict=True))
    column = np.tile(column, (B, 1, 1))
    cells = (B, row[-1] + 1, column.max() + 1 + 2 * spec.groups)  # a column shard keeps all of the groups
    parts = {}
    if spec.groups:
        column = rng.integers(cells[2], size=(B, 1, K))
        parts["groups"] = column.astype("i4")

    def spread(per_cell):
        return np.take_along_axis(per_cell[:, row], column, 2)

    code, middle = rng.integers(2**spec.bits, size=shape), 2 ** (spec.bits - 1)
    if spec.code == "uint":
        value = (code - middle).astype("f4")
        parts["codes"] = pack_outputs(code, spec) if spec.packing == "awq" else pack(code, spec.bits, 2)
    elif spec.code == "int8":
        value, parts["codes"] = (code - middle).astype("f4"), (code - middle).astype("i1")
    elif spec.code == "int4":
        value, parts["codes"] = (code - middle).astype("f4"), pack((code - middle) % 16, 4, 1, "u1")
    elif spec.code == "e5m2":
        parts["codes"] = torch.from_numpy(code.astype("u1")).view(torch.float8_e5m2)
        value = parts["codes"].float().numpy()
    elif spec.code == "e4m3":
        value, parts["codes"] = e4m3(code), torch.from_numpy(code.astype("u1")).view(E4M3)
    else:
        value, parts["codes"] = small_float(code, 2, 1), pack(code, 4, 2, "u1")
    if spec.zeros:
        zero = rng.integers(2**spec.bits, size=cells)
        parts["zeros"] = (zero - middle).astype("i1") if spec.zeros == "int8" else pack_outputs(zero, spec)
        value -= spread(zero - middle)
    parts["scales"], scale = random_scales(cells, spec.scales, rng)
    if spec.global_scale:
        factor = parts["global_scale"] = rng.uniform(3, 3000, (B, 1, 1)).astype("f4")
        scale = scale / factor if spec.global_scale == "over" else scale * factor

    parts = {role: torch.as_tensor(part) for role, part in parts.items()}
    if spec.packing != "rows":
        parts |= {role: parts[role].mT for role in ("codes", "scales", "zeros") if role in parts}
    weight = torch.from_numpy(value * spread(scale))
    if spec.column_scales:
        factors = parts["column_scales"] = torch.from_numpy(rng.uniform(0.3, 3, (B, 1, K))).half()
        weight = weight / factors.float() if spec.column_scales == "over" else weight * factors.float()
    scheme = Scheme(*spec[:4], spec.zeros == "v1", spec.global_scale == "over", "", spec.column_scales == "over")
    return scheme, {role: part.contiguous() for role, part in parts.items()}, weight


def make_flat(shape, block, nested_block):
    """The same for table codes, one value at a time."""
    generator = torch.Generator().manual_seed(0)
    B, N, K = shape
    blocks = -(-N * K // block)
    code = torch.randint(16, shape, generator=generator)
    parts = {"codes": (code[..., 0::2] * 16 + code[..., 1::2]).byte()}
    parts["codebook"] = torch.randn(B, 1, 16, generator=generator)
    parts["scales"] = scale = torch.randn(B, 1, blocks, generator=generator)
    if nested_block:
        parts["scales"] = torch.randint(256, (B, 1, blocks), generator=generator, dtype=torch.uint8)
        sizes = {"scale_codebook": 256, "scale_scales": -(-blocks // nested_block), "scale_offset": 1}
        parts |= {role: torch.randn(B, 1, size, generator=generator) for role, size in sizes.items()}
        factors = parts["scale_scales"][..., torch.arange(blocks) // nested_block]
        scale = parts["scale_codebook"].gather(2, parts["scales"].long()) * factors + parts["scale_offset"]
    weight = parts["codebook"].gather(2, code.view(B, 1, -1)) * scale[..., torch.arange(N * K) // block]
    return Scheme("table", 4, "rows", (1, block), nested_block=nested_block), parts, weight.view(shape)


def placed(tensor, device, shift):
    """A copy that starts `shift` elements past an aligned address."""
    buffer = torch.empty(tensor.numel() + shift, dtype=tensor.dtype, device=device)
    return buffer[shift:].view(tensor.shape).copy_(tensor)


def check(decode, case, dtype, device="cpu", shift=0):
    scheme, parts, weight = case
    start = 64 + shift
    arena = torch.full((start + weight.numel() + 64,), 777, dtype=dtype, device=device)
    out = arena[start:-64].view(weight.shape)
    given = {role: placed(part, device, shift) for role, part in parts.items()}
    decode(scheme, out, **given)
    got, expected = out.cpu(), weight.to(dtype)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), expected.signbit() | expected.isnan()), "a zero lost its sign"
    assert (torch.cat([arena[:start], arena[-64:]]) == 777).all(), "wrote outside the output"
    for role, part in parts.items():
        assert torch.equal(*(t.cpu().flatten().view(torch.uint8) for t in (given[role], part))), f"changed the {role}"


def ragged(spec):
    """More than a tile each way, ending inside a word and inside a block."""
    if spec.packing != "rows":
        return (2, 72 if spec.packing == "awq" else 75, 139)
    return (2, 22 if spec.code == "int4" else max(19, spec.block[0] + 3), 267)


@pytest.mark.parametrize(("name", "dtype"), list(zip(SPECS, itertools.cycle([F16, BF16, F32]))), ids=str)
def test_ragged_and_unaligned(name, dtype, backend, device):
    check(DECODERS[backend], make(SPECS[name], ragged(SPECS[name])), dtype, device, shift=1)


@pytest.mark.parametrize("name", SPECS)
def test_smallest_weight(name, backend, device):
    spec = SPECS[name]
    rows = 8 if spec.packing == "awq" else 2 if spec.code == "int4" else 1
    check(DECODERS[backend], make(spec, (1, rows, 1)), BF16, device)


@pytest.mark.parametrize(
    ("shape", "block", "nested_block", "dtype"),
    [((2, 19, 266), 32, 32, BF16), ((2, 70, 64), 128, 0, F32), ((1, 1, 2), 32, 32, BF16)],
    ids=str,
)
def test_blocks_that_cross_rows(shape, block, nested_block, dtype, backend, device, monkeypatch):
    monkeypatch.setattr(twin, "_CPU_CHUNK", 1024)
    monkeypatch.setattr(twin, "_DEVICE_CHUNK", 1024)
    check(DECODERS[backend], make_flat(shape, block, nested_block), dtype, device, shift=1)


@pytest.mark.parametrize("shape", [(0, 8, 32), (1, 0, 32), (1, 8, 0)])
def test_empty_weight(shape, backend, device):
    B, N, K = shape
    codes = torch.empty(B, N, K // 8, dtype=torch.int32, device=device)
    scheme = Scheme("uint", 4, "rows", (1, 32))
    DECODERS[backend](scheme, torch.empty(shape, device=device), codes, torch.empty(B, N, K // 32, device=device))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4-times", "nvfp4-over"])
def test_every_scale_byte(name, backend, device):
    check(DECODERS[backend], make(SPECS[name], (1, 32, 256)), F32, device)


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("shape", [(2, 168, 300), (2, 136, 384), (11, 8, 32)])
def test_torch_across_chunks(name, shape, device, monkeypatch):
    monkeypatch.setattr(twin, "_CPU_CHUNK", 32 * 128)
    monkeypatch.setattr(twin, "_DEVICE_CHUNK", 32 * 128)
    check(twin.decode_scaled, make(SPECS[name], shape), F32, device)


@pytest.mark.parametrize("name", SCALED_CASES)
def test_synthetic_cases_decode_to_their_reference(name, backend, device):
    format, stored, weight = SCALED_CASES[name](144, 256, torch.Generator().manual_seed(0))
    assert format.name == name
    assert len(weight.unique()) > 100
    parts = {part.role: stored[part.name] for part in format.parts}
    check(DECODERS[backend], (format.scheme, parts, weight), BF16, device)


def test_kernels_refuse_what_they_would_misread():
    scheme, parts, weight = make(SPECS["int8"], (1, 4, 4))
    with pytest.raises(ValueError, match="contiguous"):
        dequantize_scaled(scheme, weight.mT, **parts)
    with pytest.raises(ValueError, match="limit"):
        dequantize_scaled(scheme, torch.empty(1, 1, 2**31, device="meta"), **parts)


# A variant takes seconds to compile, so these are the fewest that reach every branch of both kernels.
BENCHMARKED = {"awq": 14, "gptq4-v1": 17, "fp8-block": 14}  # the most instructions an element
ALIGNED = [(name, BF16) for name in BENCHMARKED] + [
    ("gptq2-v1", F16),
    ("mxfp4", F32),
    ("nvfp4-over", F32),
    ("int8", BF16),
]
UNALIGNED = [("gptq3-v1", F16), ("int4-act-order", BF16)]


@pytest.mark.compiled
@pytest.mark.parametrize(("name", "dtype"), ALIGNED + UNALIGNED, ids=str)
def test_compiled_code_is_exact_and_lean(name, dtype, ptx_run):
    aligned = (name, dtype) in ALIGNED
    with ptx_run.emulated() as launches:
        shape = (2, 144, 288) if aligned else ragged(SPECS[name])
        check(dequantize_scaled, make(SPECS[name], shape), dtype, shift=0 if aligned else 1)
    [launch] = launches
    cost = launch.cost(16 * 256 if SPECS[name].packing == "rows" else 64 * 128)
    print(name, cost)  # shown by `pytest -s`
    assert cost.spills == 0
    assert cost.instructions <= BENCHMARKED.get(name, math.inf)
    assert cost.store_bits == ({128} if aligned else {16})


@pytest.mark.compiled
def test_compiled_table_codes_are_exact_and_lean(ptx_run):
    with ptx_run.emulated() as launches:
        check(dequantize_scaled, make_flat((2, 48, 288), 64, 256), BF16)
    cost = launches[0].cost(16 * 256)
    print(cost)
    assert (cost.spills, cost.store_bits) == (0, {128})


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["gptq4-v1", "fp8-block", "e5m2"])
def test_compiles_for_sm_80(name, ptx_run):
    scheme, parts, weight = make(SPECS[name], (1, 16, 32))
    with ptx_run.emulated(execute=False, arch=80) as launches:
        dequantize_scaled(scheme, weight.bfloat16(), **parts)
    assert launches[0].cost(1).spills == 0


def blank(spec, shape, device="cpu"):
    """An output and parts of any size, as untouched memory; `shape` is a multiple of (1, 128, 128)."""
    scheme, parts, _ = make(spec._replace(groups=False), (1, 128, 128))
    B, *sides = shape
    down, across = (side // 128 for side in (sides if spec.packing == "rows" else reversed(sides)))
    parts = {r: p.new_empty(B, p.shape[1] * down, p.shape[2] * across, device=device) for r, p in parts.items()}
    if spec.groups:
        parts["groups"] = torch.zeros(B, 1, shape[2], dtype=torch.int32, device=device)
    return scheme, torch.empty(shape, dtype=BF16, device=device), parts


@pytest.mark.compiled
@pytest.mark.parametrize("name", BENCHMARKED)
def test_a_model_needs_one_variant(name, compile_only):
    with compile_only(90) as kernels:
        for shape in [(1, 4096, 4096), (1, 128, 11008), (8, 768, 2048), (1, 2048, 128)]:
            scheme, out, parts = blank(SPECS[name], shape)
            dequantize_scaled(scheme, out, **parts)
    assert len({kernel.hash for kernel in kernels}) == 1


@pytest.mark.compiled
@pytest.mark.parametrize("name", BENCHMARKED)
@pytest.mark.parametrize("shape", [(1, 2**16 + 128, 2**15), (130, 4096, 4096)])
def test_offsets_past_2_to_the_31(name, shape, ptx_run, monkeypatch):
    """Only the last program runs, so only a corner of each tensor is ever touched."""

    class LastProgram(ptx_run._Machine):
        def __init__(self, kernel, grid, *rest):
            super().__init__(kernel, (1,), *rest)
            self.registers["%ctaid.x"] += np.uint64(grid[0] - 1)

    monkeypatch.setattr(ptx_run, "_Machine", LastProgram)
    scheme, out, parts = blank(SPECS[name], shape)
    _, corner, weight = make(SPECS[name]._replace(groups=False), (1, 128, 128))
    for role, part in corner.items():
        parts[role][-1:, -part.shape[1] :, -part.shape[2] :] = part
    if "groups" in parts:
        parts["groups"][-1] = shape[2] // 128 - 1
    with ptx_run.emulated():
        dequantize_scaled(scheme, out, **parts)
    torch.testing.assert_close(out[-1, -16:, -128:], weight[0, -16:].bfloat16(), rtol=0, atol=0, equal_nan=True)
