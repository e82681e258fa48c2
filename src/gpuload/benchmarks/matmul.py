"""Check and time a product with a packed weight, beside the other ways to get it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from gpuload.benchmarks import timing, vllm_plugin
from gpuload.benchmarks.cases import DTYPES, Case, Shape, make_case
from gpuload.benchmarks.report import Row
from gpuload.quant.tensor import QuantTensor

# Of the error's norm over the result's. It admits bfloat16, and a peer that rounds the tokens to 8 bits.
_TOLERANCE = 3e-2


class Way(NamedTuple):
    """One way to multiply the tokens by a weight. Only `multiply` is timed."""

    stored: torch.Tensor  # the weight's bytes, as this way keeps them
    prepare: Callable[[torch.Tensor], torch.Tensor]  # from a copy of `stored` to what `multiply` takes
    multiply: Callable[[torch.Tensor], torch.Tensor]


def results(
    name: str, shape: Shape, dtypes: Iterable[str], token_counts: Iterable[int], device: torch.device
) -> Iterator[Row]:
    """For one weight of this type and shape, a row for each dtype, number of tokens and way."""
    case = make_case(name, shape, device)
    for dtype, tokens in itertools.product(dtypes, token_counts):
        by_way = _compare(case, tokens, DTYPES[dtype])
        packed = by_way["packed"]
        for way, figures in by_way.items():
            row = {"type": name, "shape": shape, "dtype": dtype, "tokens": tokens, "way": way, **figures}
            if "seconds" in figures and "seconds" in packed:
                row["times_packed"] = figures["seconds"] / packed["seconds"]
            yield row


def _compare(case: Case, tokens: int, dtype: torch.dtype) -> dict[str, Row]:
    """For each way, its error and its time, or why it failed."""
    weight = case.reference[0]
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, weight.shape[1], generator=generator).to(weight.device, dtype)
    expected = x.double() @ weight.double().T

    by_way: dict[str, Row] = {}
    for name, way in _ways(case, x).items():
        try:
            by_way[name] = _check_and_time(way, expected)
        except Exception as error:  # a peer of another version must not cost the others their results
            by_way[name] = {"failed": f"{type(error).__name__}: {error}"}
    return by_way


def _ways(case: Case, x: torch.Tensor) -> dict[str, Way]:
    name = case.format.name
    weight = case.reference[0]
    blocks = case.parts["blocks"].view(len(weight), -1)

    def as_packed(copy: torch.Tensor) -> torch.Tensor:
        return QuantTensor.from_blocks(copy, name, weight.shape).to(x.dtype)

    def for_plugin(copy: torch.Tensor) -> torch.Tensor:
        vllm_plugin.load()
        return copy

    ways = {
        "packed": Way(blocks, as_packed, lambda packed: F.linear(x, packed)),
        "dense": Way(weight.to(x.dtype), lambda copy: copy, lambda dense: F.linear(x, dense)),
        "decoding first": Way(blocks, as_packed, lambda packed: F.linear(x, packed.dequantize())),
    }
    if vllm_plugin.obstacle(name, x.device) is None:
        ways["vllm-gguf-plugin"] = Way(blocks, for_plugin, lambda copy: vllm_plugin.linear(x, copy, name))
    return ways


def _check_and_time(way: Way, expected: torch.Tensor) -> Row:
    product = way.multiply(way.prepare(way.stored))
    error = float((product - expected).norm() / expected.norm())
    if not error < _TOLERANCE:  # NaN too
        return {"failed": f"wrong result: relative error {error:.2g}"}

    copies = timing.copies_to_outsize_cache(way.stored.nbytes, expected.device)
    weights = itertools.cycle([way.prepare(way.stored.clone()) for _ in range(copies)])
    timed = timing.measure(lambda: way.multiply(next(weights)), expected.device)
    return {"error": error, **timed.rates(way.stored.nbytes)}
