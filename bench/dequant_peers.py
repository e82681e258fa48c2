"""Dequantization to bfloat16 beside each peer that is installed.

    python bench/dequant_peers.py --json FILE [--toy]

Every contender starts from blocks on the device (gguf.quants: on the host) and allocates its own result.
Install vllm-gguf-plugin with --no-deps: only its CUDA library is loaded, which needs no vLLM.
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

import gguf
import torch

from gpuload.benchmarks import timing
from gpuload.benchmarks.dequant import Case, Report, make_case, new_report, record, working_backend
from gpuload.cli.bench_dequant import size
from gpuload.formats import DECODABLE
from gpuload.quant.decode import decode
from gpuload.runtime.devices import empty, resolve_device

Decoder = Callable[[torch.Tensor], torch.Tensor]  # flat blocks to bfloat16 values
TYPES = [name for name in DECODABLE if name not in ("Q1_0", "Q2_0")]  # no peer decodes those
DTYPE = torch.bfloat16
TOLERANCE = 1e-2  # of the relative error's norm, for peers that compute in float16


class Absent(Exception):
    """Why a peer cannot run."""


def ours(case: Case, backend: str = "auto") -> Decoder:
    def decoder(blocks: torch.Tensor) -> torch.Tensor:
        out = empty(case.reference.shape, DTYPE, blocks.device)
        decode(case.format, {"blocks": blocks}, out, backend)
        return out

    return decoder


def ours_in_torch(case: Case) -> Decoder:
    if working_backend("auto", case.reference.device) == "torch":
        raise Absent("gpuload already ran on torch")
    return ours(case, "torch")


def gguf_quants(case: Case) -> Decoder:
    rows = case.parts["blocks"].view(case.reference.shape[1], -1).cpu().numpy()
    kind = gguf.GGMLQuantizationType[case.format.name]
    return lambda blocks: torch.from_numpy(gguf.quants.dequantize(rows, kind)).to(blocks.device).to(DTYPE)


def vllm_plugin(case: Case) -> Decoder:
    # Importing the package would import vLLM.
    spec = importlib.util.find_spec("vllm_gguf_plugin")
    if spec is None or spec.origin is None:
        raise Absent("not installed")
    if not case.reference.is_cuda:
        raise Absent("needs CUDA")
    if case.format.name in ("TQ1_0", "TQ2_0", "MXFP4", "NVFP4"):  # it would call a null pointer
        raise Absent(f"has no {case.format} kernel")
    torch.ops.load_library(str(next(Path(spec.origin).parent.glob("_C_gguf*.so"))))
    kind = int(gguf.GGMLQuantizationType[case.format.name])
    _, rows, cols = case.reference.shape
    return lambda blocks: torch.ops._C_gguf.ggml_dequantize(blocks, kind, rows, cols, DTYPE)


def diffusers(case: Case) -> Decoder:
    if importlib.util.find_spec("diffusers") is None:
        raise Absent("not installed")
    functions = importlib.import_module("diffusers.quantizers.gguf.utils").dequantize_functions
    function = functions.get(gguf.GGMLQuantizationType[case.format.name])
    if function is None:
        raise Absent(f"has no {case.format} decoder")
    block, block_bytes = case.format.block, case.format.block_bytes
    return lambda blocks: function(blocks.view(-1, block_bytes), block, block_bytes).to(DTYPE)


def diffusers_compiled(case: Case) -> Decoder:
    eager = diffusers(case)
    torch.compiler.reset()  # or later types would hit the limit on recompiling, and run eagerly
    return torch.compile(eager, fullgraph=True, dynamic=False)


# The slowest to start comes last, so that a run cut short loses least.
PEERS = {
    "gpuload": ours,
    "gpuload, torch backend": ours_in_torch,
    "vllm-gguf-plugin": vllm_plugin,
    "diffusers": diffusers,
    "gguf.quants": gguf_quants,
    "diffusers, torch.compile": diffusers_compiled,
}


def contend(peer: Callable[[Case], Decoder], case: Case, seconds: float) -> Report:
    try:
        decoder = peer(case)
        got, expected = decoder(case.parts["blocks"]).view(case.reference.shape), case.reference.to(DTYPE)
        error = float((got.float() - expected.float()).norm() / case.reference.norm())
        if not error < TOLERANCE:
            return {"failed": f"wrong result: relative error {error:.2g}"}
        inputs = timing.rotation(case.parts)
        timed = timing.measure(lambda: decoder(next(inputs)["blocks"]), got.device, seconds)
        return {"exact": torch.equal(got, expected), "error": error, **timed.rates(case.moved(DTYPE))}
    except Absent as why:
        return {"skipped": str(why)}
    except Exception as failure:  # a broken peer must not cost the others their results
        return {"failed": f"{type(failure).__name__}: {failure}"}


def describe(row: Report) -> str:
    if "seconds" not in row:
        return f"skipped: {row['skipped']}" if "skipped" in row else f"FAILED: {row['failed']}"
    accuracy = "exact" if row["exact"] else f"error {row['error']:.1e}"
    speed = f"{row['seconds'] * 1e3:9.3f} ms {row['gbps']:7.1f} GB/s {row['share']:4.0%} of ceiling"
    return f"{speed} {row.get('times_gpuload', float('nan')):7.1f}× gpuload's time, {accuracy}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here as they come")
    parser.add_argument("--toy", action="store_true", help="a few seconds on the CPU, to show that this script runs")
    parser.add_argument("--types", nargs="+", choices=TYPES, metavar="TYPE", help="default: those with a target")
    parser.add_argument("--size", type=size, metavar="ROWSxCOLS", help="default: 8192x8192, or 4096x4096 on the CPU")
    args = parser.parse_args()

    device = resolve_device("cpu" if args.toy else None)
    cuda = device.type == "cuda"
    types = args.types or (["Q4_0", "Q4_K"] if cuda or args.toy else ["Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"])
    shape = args.size or ((256, 256) if args.toy else (8192, 8192) if cuda else (4096, 4096))
    seconds = timing.SECONDS if cuda or args.toy else 2.0  # a CPU's times scatter more
    report = new_report(device, working_backend("auto", device), args.json)
    report["versions"] |= timing.versions("diffusers", "vllm-gguf-plugin")
    cases = {name: make_case(name, shape, device) for name in types}
    our_seconds = {}
    for label, peer in PEERS.items():
        for name in types:
            row: Report = {"peer": label, "type": name, "shape": shape}
            too_slow = args.toy and peer is diffusers_compiled
            row |= {"skipped": "too slow for --toy"} if too_slow else contend(peer, cases[name], seconds)
            if peer is ours and row.get("exact"):
                our_seconds[name] = row["seconds"]
            if "seconds" in row and name in our_seconds:
                row["times_gpuload"] = row["seconds"] / our_seconds[name]
            record(report, row, args.json)
            print(f"{label:25}{name:8}{describe(row)}", flush=True)
    return int(set(our_seconds) != set(types))  # only gpuload's own failure fails the run


if __name__ == "__main__":
    sys.exit(main())
