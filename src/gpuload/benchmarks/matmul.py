"""Check and time a product with a packed weight, beside the other ways to get it."""

import importlib.util
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
import torch.nn.functional as F

from gpuload.benchmarks import timing
from gpuload.benchmarks.dequant import Case, Report
from gpuload.quant.tensor import QuantTensor

# Of the error's norm over the result's. It admits bfloat16, and a peer that rounds the tokens to 8 bits.
_TOLERANCE = 3e-2
# vllm-gguf-plugin would call no kernel for these, and return what its output happened to hold.
_NOT_IN_VLLM = ("Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4")


class Way(NamedTuple):
    """One way to multiply the tokens by a weight."""

    stored: torch.Tensor  # the weight, as this way keeps it
    multiply: Callable[[torch.Tensor], torch.Tensor]  # takes what `ready` gave
    ready: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach  # untimed, for each copy of `stored`


def ways(case: Case, x: torch.Tensor) -> dict[str, Way]:
    weight = case.reference[0]
    blocks = case.parts["blocks"].view(len(weight), -1)

    def wrapped(copy: torch.Tensor) -> torch.Tensor:
        return QuantTensor.from_blocks(copy, case.format.name, weight.shape).to(x.dtype)

    found = {
        "packed": Way(blocks, lambda packed: F.linear(x, packed), wrapped),
        "dense": Way(weight.to(x.dtype), lambda dense: F.linear(x, dense)),
        "decoding first": Way(blocks, lambda packed: F.linear(x, packed.dequantize()), wrapped),
    }
    plugin = importlib.util.find_spec("vllm_gguf_plugin")  # importing it would import vLLM
    if plugin and plugin.origin and x.is_cuda and case.format.name not in _NOT_IN_VLLM:
        folder = Path(plugin.origin).parent
        kind = int(gguf.GGMLQuantizationType[case.format.name])

        def load(copy: torch.Tensor) -> torch.Tensor:
            torch.ops.load_library(str(next(folder.glob("_C_gguf*.so"))))
            return copy

        def by_plugin(copy: torch.Tensor) -> torch.Tensor:
            result: torch.Tensor = torch.ops._C_gguf.ggml_mul_mat_vec_a8(copy, x, kind, len(copy))
            return result

        found["vllm-gguf-plugin"] = Way(blocks, by_plugin, load)
    return found


def compare(case: Case, tokens: int, dtype: torch.dtype) -> dict[str, Report]:
    """For each way, its error and its time, or why it failed."""
    weight = case.reference[0]
    x = torch.randn(tokens, weight.shape[1], generator=torch.Generator().manual_seed(0)).to(weight.device, dtype)
    exact = x.double() @ weight.double().T
    results: dict[str, Report] = {}
    for name, way in ways(case, x).items():
        try:
            results[name] = _check_and_time(way, exact)
        except (
            OSError,
            RuntimeError,
        ) as error:  # a peer built for another torch must not cost the others their results
            results[name] = {"failed": f"{type(error).__name__}: {error}"}
    return results


def _check_and_time(way: Way, exact: torch.Tensor) -> Report:
    got = way.multiply(way.ready(way.stored))
    error = float((got - exact).norm() / exact.norm())
    if not error < _TOLERANCE:
        return {"failed": f"wrong result: relative error {error:.2g}"}

    # Enough copies that none is still in the L2 cache when its turn comes again.
    count = 2 * timing.cache_bytes(exact.device) // way.stored.nbytes + 1
    weights = itertools.cycle([way.ready(way.stored.clone()) for _ in range(count)])
    timed = timing.measure(lambda: way.multiply(next(weights)), exact.device)
    return {"error": error, **timed.rates(way.stored.nbytes)}
