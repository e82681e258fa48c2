"""Scaled weights with known values, packed here bit by bit, and the check that a decoder gives those values."""

import math
from typing import NamedTuple

import numpy as np
import torch

from gpuload.formats import Scheme

F32, F16, BF16, E4M3, E8M0 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu
PAIRED_ROWS = ("int4", "e2m1_rows")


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
    "int2-zeros": Spec("uint", 2, "rows", (1, 32), BF16, "packed"),
    "int3-zeros": Spec("uint", 3, "rows", (1, 32), F16, "packed"),
    "int6-zeros": Spec("uint", 6, "rows", (1, 0), BF16, "packed"),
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
    "nvfp4-paired-rows": Spec("e2m1_rows", 4, "rows", (16, 1), E4M3, global_scale="times"),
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
    elif spec.code == "e2m1_rows":
        value, parts["codes"] = small_float(code, 2, 1), pack(code, 4, 1, "u1")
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
    return (2, 22 if spec.code in PAIRED_ROWS else max(19, spec.block[0] + 3), 267)
