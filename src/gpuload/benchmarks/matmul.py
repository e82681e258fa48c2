"""The benchmark of matmuls: check and time one with a packed weight, beside the other ways to compute it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gpuload.benchmarks import timing
from gpuload.benchmarks.cases import DTYPES, Case, Parts, Shape, make_case
from gpuload.benchmarks.dequant import PeerUnavailable, ggml_type, load_vllm_plugin
from gpuload.benchmarks.results import Figures
from gpuload.quant.tensor import wrap

# Of the error's norm over the result's. It admits bfloat16, and a peer that rounds the tokens to 8 bits.
_TOLERANCE = 3e-2


class Way(NamedTuple):
    """One way to multiply the tokens by a weight. Only `multiply` is timed."""

    stored: Parts  # the weight, as this way keeps it
    prepare: Callable[[Parts], Any]  # from a copy of `stored` to what `multiply` takes
    multiply: Callable[[Any], torch.Tensor]


def compare(
    name: str, shape: Shape, dtypes: Iterable[str], token_counts: Iterable[int], device: torch.device, in_graph: bool
) -> Iterator[Figures]:
    """For one weight of this type and shape, a row for each dtype, number of tokens and way."""
    case = make_case(name, shape, device)
    for dtype, tokens in itertools.product(dtypes, token_counts):
        by_way = _measure_ways(case, tokens, DTYPES[dtype], in_graph)
        packed = by_way["packed"]
        for way, figures in by_way.items():
            row = {"type": name, "shape": shape, "dtype": dtype, "tokens": tokens, "way": way, **figures}
            if "seconds" in figures and "seconds" in packed:
                row["times_packed"] = figures["seconds"] / packed["seconds"]
            yield row


def _measure_ways(case: Case, tokens: int, dtype: torch.dtype, in_graph: bool) -> dict[str, Figures]:
    """For each way that can run, its error and its time, or why it failed."""
    weight = case.reference[0]
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, weight.shape[1], generator=generator).to(weight.device, dtype)
    expected = x.double() @ weight.double().T

    by_way: dict[str, Figures] = {}
    for name, make_way in _WAYS.items():
        try:
            by_way[name] = _check_and_time(make_way(case, x), expected, in_graph)
        except PeerUnavailable:
            pass
        except Exception as error:  # a peer of another version must not cost the others their results
            by_way[name] = {"failed": f"{type(error).__name__}: {error}"}
    return by_way


def _packed_way(case: Case, x: torch.Tensor) -> Way:
    rows, _ = case.shape
    is_blocks = case.format.kind == "blocks"
    parts = {name: part.view(rows, -1) if is_blocks else part[0] for name, part in case.parts.items()}
    return Way(
        parts, lambda copy: wrap(case.format, copy, case.shape, case.shape, x.dtype), lambda packed: F.linear(x, packed)
    )


def _dense_way(case: Case, x: torch.Tensor) -> Way:
    return Way({"weight": case.reference[0].to(x.dtype)}, lambda copy: copy["weight"], lambda dense: F.linear(x, dense))


def _decode_first_way(case: Case, x: torch.Tensor) -> Way:
    return _packed_way(case, x)._replace(multiply=lambda packed: F.linear(x, packed.dequantize()))


def _vllm_plugin_way(case: Case, x: torch.Tensor) -> Way:
    """vllm-gguf-plugin has a kernel for vectors and one for matrices. This picks as its version 0.0.3 does."""
    if case.format.kind != "blocks":
        raise PeerUnavailable("has only GGUF types")
    load_vllm_plugin(case.format, x.device)
    rows, _ = case.shape
    most_tokens_as_vectors = 2 if rows > 5120 else 6
    has_matrix_kernel = not case.format.name.startswith("IQ")
    if has_matrix_kernel and len(x) > most_tokens_as_vectors:
        kernel = torch.ops._C_gguf.ggml_mul_mat_a8
    else:
        kernel = torch.ops._C_gguf.ggml_mul_mat_vec_a8
    type_id = int(ggml_type(case.format))
    return Way(case.parts, lambda copy: copy["blocks"].view(rows, -1), lambda blocks: kernel(blocks, x, type_id, rows))


_WAYS = {
    "packed": _packed_way,
    "dense": _dense_way,
    "decoding first": _decode_first_way,
    "vllm-gguf-plugin": _vllm_plugin_way,
}


def _check_and_time(way: Way, expected: torch.Tensor, in_graph: bool) -> Figures:
    result = way.multiply(way.prepare(way.stored))
    error = float((result - expected).norm() / expected.norm())
    if not error < _TOLERANCE:  # NaN too
        return {"failed": f"wrong result: relative error {error:.2g}"}

    nbytes = sum(part.nbytes for part in way.stored.values())
    count = timing.copies_to_outsize_cache(nbytes, expected.device)
    copies = itertools.islice(timing.rotation(way.stored), count)
    weights = itertools.cycle([way.prepare(copy) for copy in copies])
    if in_graph:
        timed = timing.measure_in_graph(lambda: way.multiply(next(weights)), count, expected.device)
    else:
        timed = timing.measure(lambda: way.multiply(next(weights)), expected.device)
    return {"error": error, **timed.rates(nbytes)}
