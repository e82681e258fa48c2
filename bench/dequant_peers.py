"""Dequantization to bfloat16 beside each peer that is installed.

    python bench/dequant_peers.py --json FILE [--toy]

Every contender starts from blocks on the device (gguf.quants: on the host) and allocates its own result.
Install vllm-gguf-plugin with --no-deps: only its CUDA library is loaded, which needs no vLLM.
"""

import argparse
import importlib.util
from collections.abc import Callable

import gguf
import torch

from gpuload.benchmarks import timing, vllm_plugin
from gpuload.benchmarks.cases import Case, make_case
from gpuload.benchmarks.dequant import working_backend
from gpuload.benchmarks.report import Row, versions
from gpuload.cli import options, output
from gpuload.formats import DECODABLE
from gpuload.quant.decode import decode
from gpuload.runtime.devices import empty, resolve_device

Decoder = Callable[[torch.Tensor], torch.Tensor]  # flat blocks to bfloat16 values
TYPES = [name for name in DECODABLE if name not in ("Q1_0", "Q2_0")]  # no peer decodes those
DTYPE = torch.bfloat16
TOLERANCE = 1e-2  # of the error's norm over the weight's, for peers that compute in float16

# By where the script runs. A CPU's times scatter more, so it gets longer for each measurement.
DEFAULTS = {
    "cuda": {"types": ["Q4_0", "Q4_K"], "size": (8192, 8192), "seconds": timing.SECONDS},
    "cpu": {"types": ["Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"], "size": (4096, 4096), "seconds": 2.0},
    "toy": {"types": ["Q4_0", "Q4_K"], "size": (256, 256), "seconds": timing.SECONDS},
}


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
    _, rows, _ = case.reference.shape
    on_host = case.parts["blocks"].view(rows, -1).cpu().numpy()
    ggml_type = gguf.GGMLQuantizationType[case.format.name]

    def decoder(blocks: torch.Tensor) -> torch.Tensor:
        values = gguf.quants.dequantize(on_host, ggml_type)
        return torch.from_numpy(values).to(blocks.device).to(DTYPE)

    return decoder


def vllm_gguf_plugin(case: Case) -> Decoder:
    if obstacle := vllm_plugin.obstacle(case.format.name, case.reference.device):
        raise Absent(obstacle)
    vllm_plugin.load()
    _, rows, cols = case.reference.shape
    return lambda blocks: vllm_plugin.dequantize(blocks, case.format.name, rows, cols, DTYPE)


def diffusers(case: Case) -> Decoder:
    if importlib.util.find_spec("diffusers") is None:
        raise Absent("not installed")
    from diffusers.quantizers.gguf.utils import dequantize_functions

    function = dequantize_functions.get(gguf.GGMLQuantizationType[case.format.name])
    if function is None:
        raise Absent(f"has no {case.format} decoder")
    block = case.format.block
    block_bytes = case.format.block_bytes
    return lambda blocks: function(blocks.view(-1, block_bytes), block, block_bytes).to(DTYPE)


def diffusers_compiled(case: Case) -> Decoder:
    eager = diffusers(case)
    torch.compiler.reset()  # or later types would hit the limit on recompiling, and run eagerly
    return torch.compile(eager, fullgraph=True, dynamic=False)


# The slowest to start comes last, so that a run cut short loses least.
PEERS = {
    "gpuload": ours,
    "gpuload, torch backend": ours_in_torch,
    "vllm-gguf-plugin": vllm_gguf_plugin,
    "diffusers": diffusers,
    "gguf.quants": gguf_quants,
    "diffusers, torch.compile": diffusers_compiled,
}


def contend(peer: Callable[[Case], Decoder], case: Case, seconds: float) -> Row:
    """The peer's error and speed, or why it was skipped or failed."""
    try:
        return check_and_time(peer(case), case, seconds)
    except Absent as why:
        return {"skipped": str(why)}
    except Exception as failure:  # a broken peer must not cost the others their results
        return {"failed": f"{type(failure).__name__}: {failure}"}


def check_and_time(decoder: Decoder, case: Case, seconds: float) -> Row:
    values = decoder(case.parts["blocks"]).view(case.reference.shape)
    expected = case.reference.to(DTYPE)
    error = float((values.float() - expected.float()).norm() / case.reference.norm())
    if not error < TOLERANCE:  # NaN too
        return {"failed": f"wrong result: relative error {error:.2g}"}
    inputs = timing.rotation(case.parts)
    timed = timing.measure(lambda: decoder(next(inputs)["blocks"]), values.device, seconds)
    return {"exact": torch.equal(values, expected), "error": error, **timed.rates(case.bytes_moved(DTYPE))}


def describe(row: Row) -> str:
    if "skipped" in row:
        return f"skipped: {row['skipped']}"
    if "failed" in row:
        return f"FAILED: {row['failed']}"
    speed = f"{row['seconds'] * 1e3:9.3f} ms {row['gbps']:7.1f} GB/s {row['share']:4.0%} of ceiling"
    if "times_gpuload" in row:
        speed += f" {row['times_gpuload']:7.1f}× gpuload's time"
    accuracy = "exact" if row["exact"] else f"error {row['error']:.1e}"
    return f"{speed}, {accuracy}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_json(parser)
    parser.add_argument("--toy", action="store_true", help="a few seconds on the CPU, to show that this script runs")
    parser.add_argument("--types", nargs="+", choices=TYPES, metavar="TYPE", help="default: the commonest")
    parser.add_argument("--size", type=options.size, metavar="ROWSxCOLS", help="default: 8192x8192; on a CPU 4096x4096")
    args = parser.parse_args(argv)

    device = resolve_device("cpu" if args.toy else None)
    defaults = DEFAULTS["toy" if args.toy else device.type]
    shape = args.size or defaults["size"]
    report = output.begin_kernel_report(device, working_backend("auto", device), args.json)
    report["versions"] |= versions("diffusers", "vllm-gguf-plugin")
    cases = {name: make_case(name, shape, device) for name in args.types or defaults["types"]}

    our_seconds = {}  # by type
    for label, peer in PEERS.items():
        for name, case in cases.items():
            row: Row = {"peer": label, "type": name, "shape": shape}
            if args.toy and peer is diffusers_compiled:
                row["skipped"] = "too slow for --toy"
            else:
                row |= contend(peer, case, defaults["seconds"])
            if peer is ours and row.get("exact"):
                our_seconds[name] = row["seconds"]
            if "seconds" in row and name in our_seconds:
                row["times_gpuload"] = row["seconds"] / our_seconds[name]
            output.record(report, row, args.json)
            print(f"{label:25}{name:8}{describe(row)}", flush=True)
    return 0 if our_seconds.keys() == cases.keys() else 1  # only gpuload's own failure fails the run


if __name__ == "__main__":
    raise SystemExit(main())
