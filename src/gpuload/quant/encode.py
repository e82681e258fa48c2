"""Dense values to GGUF blocks, in torch operations on the values' own device. Q8_0 and Q4_0 are ggml's, bit for bit."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuload.formats import BLOCKS, Format
from gpuload.quant.backends import plain_arithmetic
from gpuload.quant.tensor import QuantTensor, wrap
from gpuload.runtime import devices

# How many values are encoded at once: enough to hide a GPU's launches, and few enough to stay in a CPU's cache.
CHUNK_VALUES = {"cuda": 1 << 23, "cpu": 1 << 17}
SCRATCH_BYTES_PER_VALUE = 48  # Q4_K's float32 temporaries, as torch's allocator holds them

_LARGEST_HALF = 65504.0  # a block's scale is a float16
# Q4_K tries to spread each group's range over so many steps. More than 15 clips the top value, to serve the rest.
_STEPS_TO_TRY = [14 + tenth / 10 for tenth in range(21)]


def _divide(values: Tensor, divisor: float) -> Tensor:
    """Divide truly. On CUDA, torch would multiply by the reciprocal of a plain number, which rounds differently."""
    return values / values.new_full((), divisor)


def _inverse(scales: Tensor) -> Tensor:
    """`1 / scales`, but 0 for a scale that has no finite inverse. As a float16, that scale is 0 too."""
    return scales.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _half_bytes(scales: Tensor) -> Tensor:
    return scales.half().view(torch.uint8)


def _q8_0(blocks: Tensor) -> Tensor:
    """half d; int8 codes[32]"""
    scales = _divide(blocks.abs().amax(1, keepdim=True), 127)
    scaled = blocks * _inverse(scales)
    codes = scaled.trunc() + (2 * scaled.frac()).trunc()  # halves round away from zero, as in C's roundf
    return torch.cat([_half_bytes(scales), codes.to(torch.int8).view(torch.uint8)], 1)


def _q4_0(blocks: Tensor) -> Tensor:
    """half d; nibbles codes[32], with the first 16 in the low nibbles"""
    extremes = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    scales = _divide(extremes, -8)
    inverses = torch.where(scales == 0, 0, scales.reciprocal())
    shifted = (blocks * inverses + 8.5).nan_to_num_(posinf=0, neginf=0)
    codes = shifted.clamp_(max=15).to(torch.uint8)
    return torch.cat([_half_bytes(scales), codes[:, :16] | (codes[:, 16:] << 4)], 1)


def _moments(fractions: Tensor, floor: Tensor) -> tuple[Tensor, ...]:
    """Weighted means in each row: of its values, and for each candidate, of code, code * code and code * value.

    The values are fractions of their row's range, so that no sum overflows or vanishes.
    """
    weights = (fractions - floor).abs_()
    weights += weights.square().mean(1, keepdim=True).sqrt()
    weights *= _inverse(weights.sum(1, keepdim=True))
    mean = (weights * fractions).sum(1, keepdim=True)

    codes = torch.empty_like(fractions)
    weighted = torch.empty_like(fractions)
    means = fractions.new_empty(len(_STEPS_TO_TRY), 3, len(fractions))
    for steps, (code_mean, code_square, product) in zip(_STEPS_TO_TRY, means, strict=True):
        torch.mul(fractions, steps, out=codes).round_().clamp_(max=15)
        torch.mul(weights, codes, out=weighted)
        torch.sum(weighted, 1, out=code_mean)
        torch.sum(codes.mul_(weighted), 1, out=code_square)
        torch.sum(weighted.mul_(fractions), 1, out=product)
    return mean, *means.permute(1, 2, 0)


def _fit_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of values, the scale and the minimum with which `scale * code - minimum` comes closest to them.

    Each candidate's codes give a line by weighted least squares. Large values weigh more, as they do in ggml.
    """
    low, high = groups.aminmax(dim=1, keepdim=True)
    low = low.clamp(max=0)  # the stored minimum has no sign
    unit = _inverse(high - low)
    floor = -low * unit  # the fraction of the range at which a value is 0
    mean, code_mean, code_square, product = _moments((groups - low) * unit, floor)

    slopes = (product - code_mean * mean) / (code_square - code_mean.square())
    intercepts = mean - slopes * code_mean
    # Where the line would need a negative minimum, or all codes are equal, it goes through the value 0 instead.
    is_free = (intercepts <= floor) & (slopes > 0) & slopes.isfinite()
    slopes = torch.where(is_free, slopes, (product - code_mean * floor) * _inverse(code_square)).clamp_(min=0)
    intercepts = torch.where(is_free, intercepts, floor)
    # The squared error, less a term that all candidates share.
    errors = slopes * (slopes * code_square + 2 * (intercepts * code_mean - product))
    errors += intercepts * (intercepts - 2 * mean)

    best = errors.argmin(1, keepdim=True)
    width = high - low
    scales = slopes.gather(1, best) * width
    minima = (-low - intercepts.gather(1, best) * width).clamp_(min=0)
    return torch.where(width == 0, 0, scales), minima


def _six_bit_multiples(values: Tensor) -> tuple[Tensor, Tensor]:
    """A unit for each row, which float16 holds, and each value as a multiple of it."""
    units = (values.amax(1, keepdim=True) / 63).clamp_(max=_LARGEST_HALF)
    # A unit that is rounded down would clip the largest values, and by much if it is subnormal.
    units = torch.where(units > 0, units + 2.0**-25, 0).half().float()
    return units, (values * _inverse(units)).round_().clamp_(max=63)


def _q4_k(blocks: Tensor) -> Tensor:
    """half d, dmin; six bits of scale and of minimum for each 32 values, in 12 bytes; nibbles codes[256]"""
    scales, minima = _fit_groups(blocks.view(-1, 32))
    scale_unit, scales = _six_bit_multiples(scales.view(-1, 8))
    minimum_unit, minima = _six_bit_multiples(minima.view(-1, 8))

    lifted = blocks.view(-1, 8, 32) + (minimum_unit * minima)[..., None]
    codes = lifted.mul_(_inverse(scale_unit * scales)[..., None]).round_().clamp_(0, 15).to(torch.uint8)
    nibbles = codes[:, 0::2] | (codes[:, 1::2] << 4)

    # The first four of each take a byte's low six bits. The last four have a nibble, and the two bits left over.
    first_scales, last_scales = scales.to(torch.uint8).chunk(2, 1)
    first_minima, last_minima = minima.to(torch.uint8).chunk(2, 1)
    fields = [
        _half_bytes(scale_unit),
        _half_bytes(minimum_unit),
        first_scales | (last_scales >> 4 << 6),
        first_minima | (last_minima >> 4 << 6),
        (last_scales & 15) | (last_minima << 4),
        nibbles.flatten(1),
    ]
    return torch.cat(fields, 1)


class _Encoder(NamedTuple):
    encode: Callable[[Tensor], Tensor]  # float32 [blocks, values] to uint8 [blocks, bytes]
    largest: float  # the magnitude past which a scale overflows


ENCODERS = {
    "Q8_0": _Encoder(_q8_0, 127 * _LARGEST_HALF),
    "Q4_0": _Encoder(_q4_0, 8 * _LARGEST_HALF),
    "Q4_K": _Encoder(_q4_k, 63 * _LARGEST_HALF),
}


def find_encoding(name: object) -> Format:
    """The format of that name. Raises unless it has an encoder."""
    if not isinstance(name, str) or name not in ENCODERS:
        raise ValueError(f"gpuload quantizes to {', '.join(map(repr, ENCODERS))}, not {name!r}")
    return BLOCKS[name]


def blocks_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // format.block * format.block_bytes)


def empty_packed(format: Format, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> QuantTensor:
    """A weight for `encode_into` to fill."""
    blocks = devices.empty(blocks_shape(format, shape), torch.uint8, device)
    return wrap(format, {"blocks": blocks}, shape, shape, dtype)


def encode_into(format: Format, values: Tensor, out: Tensor) -> Tensor:
    """Fill `out`, which is contiguous bytes on any device, and return the largest magnitude for `why_out_of_range`."""
    blocks = values.reshape(-1, format.block)
    encoded = out.view(-1, format.block_bytes)
    count = CHUNK_VALUES[values.device.type] // format.block
    largest = torch.zeros((), dtype=torch.float32, device=values.device)
    with plain_arithmetic(values.device):
        for start in range(0, len(blocks), count):
            chunk = blocks[start : start + count].float()
            largest = torch.maximum(largest, chunk.abs().amax())
            encoded[start : start + count] = ENCODERS[format.name].encode(chunk)
    return largest


def why_out_of_range(format: Format, largest: Tensor) -> str | None:
    """Why the format cannot hold values of magnitude `largest`, or None if it can. This waits for the device."""
    magnitude = largest.item()
    if magnitude <= ENCODERS[format.name].largest:
        return None
    return f"it holds a value of magnitude {magnitude:g}, which {format} cannot represent"


def quantize(tensor: Tensor, format: str) -> QuantTensor:
    """Pack a dense tensor, on its own device. The result decodes to the tensor's dtype.

        packed = gpuload.quantize(layer.weight, "Q4_K")

    Args:
        tensor: Finite floating values, in rows of whole blocks: 256 values for Q4_K, and otherwise 32.
        format: "Q8_0", "Q4_0" or "Q4_K".
    """
    kind = find_encoding(format)
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise TypeError(f"quantize takes a floating tensor, not {getattr(tensor, 'dtype', type(tensor).__name__)}")
    if not tensor.dim() or tensor.shape[-1] % kind.block:
        raise ValueError(f"the rows of shape {list(tensor.shape)} are not whole {kind} blocks of {kind.block} values")
    values = tensor.dequantize(torch.float32) if isinstance(tensor, QuantTensor) else tensor.detach()
    packed = empty_packed(kind, tensor.shape, tensor.dtype, devices.resolve_device(tensor.device))
    if cause := why_out_of_range(kind, encode_into(kind, values, packed.parts["blocks"])):
        raise ValueError(f"the tensor cannot be quantized: {cause}")
    return packed
