"""Rank tile sizes and warp counts for the GGUF kernels, decoding to bfloat16.

python bench/dequant_sweep.py --json FILE [--toy]
"""

import argparse
import itertools
import os

import torch

from gpuload.benchmarks.cases import Case, make_case
from gpuload.benchmarks.dequant import check_and_time
from gpuload.benchmarks.report import Row
from gpuload.cli import options, output
from gpuload.formats import DECODABLE
from gpuload.runtime.devices import resolve_device

# One of each way to read: by 2 bytes, by 4, from two fields, and through a codebook.
TYPES = ["Q4_0", "Q4_K", "Q6_K", "IQ2_XS"]
THREADS_A_WARP = 32

# Pairs of a number of warps, and the rows of a tile for each of their threads.
SETTINGS = list(itertools.product((2, 4, 8), (1, 2, 4, 8)))
TOY_SETTINGS = [(8, 4), (8, 8)]  # the interpreter is quickest with few tiles


def try_setting(case: Case, rows: int, warps: int) -> Row:
    from gpuload_kernels.blocks import ROWS, WARPS, launch  # late, because Triton reads TRITON_INTERPRET on import

    def decoder(format, parts, out):
        launch(format.name, parts["blocks"], out, rows, warps)

    figures = check_and_time(case, torch.bfloat16, decoder)
    return {"rows": rows, "warps": warps, "default": (rows, warps) == (ROWS, WARPS), **figures}


def describe(row: Row) -> str:
    setting = f"{row['type']:8}{row['rows']:5} rows {row['warps']} warps"
    result = f"{row['gbps']:7.1f} GB/s {row['share']:4.0%} of ceiling" if row["exact"] else "WRONG"
    note = " (default)" if row["default"] else ""
    return f"{setting} {result}{note}"


def sweep(types, shape, settings, device, json_path) -> int:
    """Returns 1 if any setting gave a wrong result."""
    backend = "triton" if device.type == "cuda" else "triton, interpreted"
    report = output.begin_kernel_report(device, backend, json_path)
    for name in types:
        case = make_case(name, shape, device)
        for warps, rows_a_thread in settings:
            rows = warps * THREADS_A_WARP * rows_a_thread
            row = {"type": name, "shape": shape, **try_setting(case, rows, warps)}
            output.record(report, row, json_path)
            print(describe(row), flush=True)
    return 0 if all(row["exact"] for row in report["results"]) else 1


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_json(parser)
    parser.add_argument("--toy", action="store_true", help="a few seconds under the interpreter; times mean nothing")
    parser.add_argument("--types", nargs="+", choices=DECODABLE, metavar="TYPE", help=f"default: {' '.join(TYPES)}")
    parser.add_argument("--size", type=options.size, metavar="ROWSxCOLS", help="default: 8192x8192")
    args = parser.parse_args(argv)

    if args.toy:
        os.environ["TRITON_INTERPRET"] = "1"
        return sweep(args.types or ["Q4_0"], args.size or (256, 256), TOY_SETTINGS, resolve_device("cpu"), args.json)
    if not torch.cuda.is_available():
        parser.error("the sweep needs a CUDA device; --toy runs it under Triton's interpreter")
    return sweep(args.types or TYPES, args.size or (8192, 8192), SETTINGS, resolve_device("cuda"), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
