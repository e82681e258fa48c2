"""What a matmul is asked to do, and the launch that a kernel answers with."""

from typing import Any, NamedTuple

import torch

from gpuload_kernels.schemes import SchemeLike


class MatmulSpec(NamedTuple):
    """Everything about one matmul except its addresses.

    For example, 5 tokens through one Q4_K layer of 4096 inputs and 1024 outputs have `tokens=5`, `matrices=1`,
    `rows=1024` and `columns=4096`.
    """

    format: str | SchemeLike  # a GGUF type's name, or a scaled format's arithmetic
    roles: frozenset[str]  # the weight's parts, as `gpuload.formats.Part` names them; GGUF blocks are "codes"
    dtype: torch.dtype  # of the tokens, the bias and the result
    tokens: int  # in all
    matrices: int
    rows: int  # N, of each matrix
    columns: int  # K
    has_ends: bool  # whether a tensor says where each matrix's tokens end; if not, all have equally many
    pieces: int = 1  # of a matrix, each stored with scales of its own, as a gate's rows and then an up projection's are
    scales: int = 0  # how many each piece has, in a scaled format
    is_aligned: bool = True  # whether the codes start and end on multiples of 16 bytes


class LaunchSpec(NamedTuple):
    """The launch `kernel[(programs,)](x, bias, ends, out, *the parts that have `roles`, *sizes, *constants)`."""

    kernel: Any
    programs: int
    warps: int
    roles: tuple[str, ...]  # a part that the weight lacks is passed as None
    alignment: int  # what the address of the codes must be a multiple of
    sizes: tuple[int, ...]
    constants: tuple[object, ...]
