"""The checks on a scaled weight that need values, and not just headers. They look at its bytes on the host."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuload.errors import file_error
from gpuload.formats import Part, Scheme
from gpuload.layout.schemes.layer import AS_STORED
from gpuload.lazy import Piece, Stored
from gpuload.transfer.plan.matrices import group_count

Words = NDArray[np.uint32]  # [rows, words]

_WORD_BITS = 32
_WORD_BYTES = 4
_BUT_THE_TOP_BIT = 0x7FFFFFFF  # in a word of 3-bit fields, that bit is part of a field which the next word ends


class Check(NamedTuple):
    """What a group index or the zero points are checked against, before any kernel reads them."""

    role: str
    scheme: Scheme
    groups: int = 0  # that a group index may name
    codes_name: str = ""  # its last segment, which stands for the layer in messages about zero points


def check_for(part: Part, piece: Piece) -> Check | None:
    """None if this part of the piece needs none."""
    scheme = piece.format.scheme
    if scheme and part.role == "groups":
        return Check(part.role, scheme, groups=group_count(piece))
    if scheme and part.role == "zeros" and scheme.zeros_check:
        return Check(part.role, scheme, codes_name=piece.format.parts[0].name)
    return None


def run(check: Check, stored: Stored, data: memoryview, row_bytes: int, gap: int) -> None:
    """Raise if the check fails. `data` is rows of int32, with a gap between each two."""
    pitch = row_bytes + gap
    shape = ((len(data) + gap) // pitch, row_bytes // _WORD_BYTES)
    words: Words = np.ndarray(shape, np.uint32, data, strides=(pitch, _WORD_BYTES))
    if check.role == "groups":
        _require_groups_in_range(check, stored, words)
    elif check.scheme.zeros_check == "wrapped":
        _require_no_lost_zeros(check, stored, words)
    elif gap:
        _require_labelled_version(check, stored, words[:, 0])
    else:  # with no gaps, all the stored rows are one row here
        _require_labelled_version(check, stored, words[0, :: stored.shape[-1]])


def _require_groups_in_range(check: Check, stored: Stored, words: Words) -> None:
    if words.max() >= check.groups:  # unsigned, so this finds negative ones too
        signed = words.view(np.int32)
        cause = f"it holds {signed.min()} to {signed.max()}, out of range for {check.groups} groups"
        raise file_error(stored.blob, f"{cause}; {AS_STORED}", stored.name)


def _require_no_lost_zeros(check: Check, stored: Stored, words: Words) -> None:
    """auto-gptq subtracts one from each zero point, so a zero point of 0 borrows from its neighbours in the word.

    Only a borrow out of the whole word leaves a sure sign, which is a top field of all ones.
    """
    bits = check.scheme.bits
    if bits == 3:  # its fields do not end with the word
        return
    highest_top_field = words.max() >> (_WORD_BITS - bits)
    if highest_top_field == (1 << bits) - 1:
        cause = "auto-gptq lost some of its zero points, so its weights would be wrong"
        raise file_error(stored.blob, f"{cause}; quantize it anew, or {AS_STORED}", _layer_name(check, stored))


def _require_labelled_version(check: Check, stored: Stored, first_words: Words) -> None:
    """A symmetric zero point is 2^(bits-1), which GPTQ v1 stores less one. `first_words` has one word of each group."""
    bits = check.scheme.bits
    symmetric = 1 << (bits - 1)
    if check.scheme.zeros_minus_one:
        other_version = "gptq_v2"
        its_zero = symmetric
    else:
        other_version = "gptq"
        its_zero = symmetric - 1
    its_word = sum(its_zero << shift for shift in range(0, _WORD_BITS, bits)) & _BUT_THE_TOP_BIT
    if int(first_words[0]) & _BUT_THE_TOP_BIT != its_word:  # the usual case, at the least cost
        return
    if ((first_words & _BUT_THE_TOP_BIT) == its_word).all():
        cause = f"its zero points are those of checkpoint_format '{other_version}'"
        raise file_error(stored.blob, f"{cause}; correct the config; {AS_STORED}", _layer_name(check, stored))


def _layer_name(check: Check, stored: Stored) -> str:
    layer, dot, _ = stored.name.rpartition(".")
    return layer + dot + check.codes_name
