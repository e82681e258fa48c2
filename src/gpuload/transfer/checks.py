"""The checks on a scaled weight that need values, and not just headers. They look at its bytes on the host."""

from typing import NamedTuple

import numpy as np

from gpuload.errors import fault
from gpuload.formats import Part, Scheme
from gpuload.layout.schemes.layer import AS_STORED
from gpuload.lazy import Piece, Stored
from gpuload.transfer.forms import group_count


class Check(NamedTuple):
    """What one part is screened for, before any kernel reads it."""

    role: str
    scheme: Scheme
    groups: int  # that a group index may name
    codes: str  # the last segment of their name, which stands for the layer in messages


def check_for(part: Part, piece: Piece) -> Check | None:
    scheme = piece.format.scheme
    if scheme and part.role == "groups":
        return Check(part.role, scheme, group_count(piece), "")
    if scheme and part.role == "zeros" and scheme.zeros_check:
        return Check(part.role, scheme, 0, piece.format.parts[0].name)
    return None


def screen(check: Check, stored: Stored, data: memoryview, row_bytes: int, gap: int) -> str | None:
    """Raise, or return a warning, or None. `data` is rows of int32, with a gap between each two."""
    pitch = row_bytes + gap
    words = np.ndarray(((len(data) + gap) // pitch, row_bytes // 4), np.uint32, data, strides=(pitch, 4))
    if check.role == "groups":
        if words.max() >= check.groups:  # unsigned, so this finds negative ones too
            signed = words.view(np.int32)
            cause = f"it holds {signed.min()} to {signed.max()}, out of range for {check.groups} groups"
            raise fault(stored.blob, f"{cause}; {AS_STORED}", stored.name)
        return None

    bits = check.scheme.bits
    if check.scheme.zeros_check == "wrapped":
        # Only a borrow out of the whole word leaves its top field all ones.
        if bits != 3 and words.max() >> (32 - bits) == (1 << bits) - 1:
            layer = _layer_name(check, stored)
            return f"{stored.blob}: auto-gptq lost some zero points of '{layer}', so weights are off; quantize anew"
        return None

    # A symmetric zero point is 2^(bits-1), which v1 stores less one.
    is_v1 = check.scheme.zeros_minus_one
    other_version = 1 << (bits - 1) if is_v1 else (1 << (bits - 1)) - 1
    repeated = sum(other_version << shift for shift in range(0, 32, bits)) & 0x7FFFFFFF
    if int(words[0, 0]) & 0x7FFFFFFF == repeated:
        first_words = words[:, 0] if gap else words[0, :: stored.shape[-1]]
        if ((first_words & 0x7FFFFFFF) == repeated).all():
            cause = f"its zero points are those of checkpoint_format '{'gptq_v2' if is_v1 else 'gptq'}'"
            raise fault(stored.blob, f"{cause}; correct the config; {AS_STORED}", _layer_name(check, stored))
    return None


def _layer_name(check: Check, stored: Stored) -> str:
    layer, dot, _ = stored.name.rpartition(".")
    return layer + dot + check.codes
