"""The table of GGUF block types that the kernels decode, and the types' codebooks."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

from gpuload_kernels import affine_decoders, codebook_decoders


class BlockType(NamedTuple):
    """What the kernels need to know of a GGUF type. For example, a Q4_0 block holds 32 `values` in 18 `nbytes`."""

    decoder: Any
    values: int
    nbytes: int
    codebook: str = ""  # the type in `gguf.quants` that has the int8 entries which this one's codes index

    @property
    def alignment(self) -> int:
        """What every block's address must be a multiple of, since the decoder loads words of up to 4 bytes."""
        return math.gcd(self.nbytes, 4)


TYPES = {
    "Q1_0": BlockType(affine_decoders.q1_0, values=128, nbytes=18),
    "Q2_0": BlockType(affine_decoders.q2_0, values=64, nbytes=18),
    "Q4_0": BlockType(affine_decoders.q4_0, values=32, nbytes=18),
    "Q4_1": BlockType(affine_decoders.q4_1, values=32, nbytes=20),
    "Q5_0": BlockType(affine_decoders.q5_0, values=32, nbytes=22),
    "Q5_1": BlockType(affine_decoders.q5_1, values=32, nbytes=24),
    "Q8_0": BlockType(affine_decoders.q8_0, values=32, nbytes=34),
    "Q2_K": BlockType(affine_decoders.q2_k, values=256, nbytes=84),
    "Q3_K": BlockType(affine_decoders.q3_k, values=256, nbytes=110),
    "Q4_K": BlockType(affine_decoders.q4_k, values=256, nbytes=144),
    "Q5_K": BlockType(affine_decoders.q5_k, values=256, nbytes=176),
    "Q6_K": BlockType(affine_decoders.q6_k, values=256, nbytes=210),
    "TQ1_0": BlockType(affine_decoders.tq1_0, values=256, nbytes=54),
    "TQ2_0": BlockType(affine_decoders.tq2_0, values=256, nbytes=66),
    "IQ1_S": BlockType(codebook_decoders.iq1_s, values=256, nbytes=50, codebook="IQ1_S"),
    "IQ1_M": BlockType(codebook_decoders.iq1_m, values=256, nbytes=56, codebook="IQ1_M"),
    "IQ2_XXS": BlockType(codebook_decoders.iq2_xxs, values=256, nbytes=66, codebook="IQ2_XXS"),
    "IQ2_XS": BlockType(codebook_decoders.iq2_xs, values=256, nbytes=74, codebook="IQ2_XS"),
    "IQ2_S": BlockType(codebook_decoders.iq2_s, values=256, nbytes=82, codebook="IQ2_S"),
    "IQ3_XXS": BlockType(codebook_decoders.iq3_xxs, values=256, nbytes=98, codebook="IQ3_XXS"),
    "IQ3_S": BlockType(codebook_decoders.iq3_s, values=256, nbytes=110, codebook="IQ3_S"),
    "IQ4_NL": BlockType(codebook_decoders.iq4_nl, values=32, nbytes=18, codebook="IQ4_NL"),
    "IQ4_XS": BlockType(codebook_decoders.iq4_xs, values=256, nbytes=136, codebook="IQ4_NL"),
    "MXFP4": BlockType(codebook_decoders.mxfp4, values=32, nbytes=17, codebook="MXFP4"),
    "NVFP4": BlockType(codebook_decoders.nvfp4, values=64, nbytes=36, codebook="NVFP4"),
}

uploaded_codebooks: dict[tuple[str, torch.device], torch.Tensor] = {}


def device_codebook(format: str, device: torch.device) -> torch.Tensor | None:
    """A type's codebook, if it has one, uploaded on first use. It is never freed, since kernels hold its address."""
    source = TYPES[format].codebook
    if not source:
        return None
    if (format, device) in uploaded_codebooks:
        return uploaded_codebooks[format, device]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        remedy = f"decode or wrap any {format} tensor on {device} before the capture"
        raise RuntimeError(f"{format}'s codebook cannot be uploaded while a CUDA graph is being captured; {remedy}")

    def upload() -> torch.Tensor:
        reference = getattr(gguf.quants, source)
        reference.init_grid()
        entries = reference.kvalues if reference.grid is None else reference.grid
        on_host = torch.from_numpy(np.array(entries, np.int8).ravel())
        return on_host.to(device)  # the copy blocks, so it is complete before another stream sees it

    # A MemPool takes its own thread's allocations, and its owner may discard it, as a server does to sleep.
    with ThreadPoolExecutor(1) as other_thread:
        uploaded = other_thread.submit(upload).result()
    return uploaded_codebooks.setdefault((format, device), uploaded)  # if two threads race, both use the first
