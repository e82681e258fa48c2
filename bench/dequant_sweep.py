"""Rank tile sizes and warp counts for the GGUF kernels, decoding to bfloat16.

python bench/dequant_sweep.py --json FILE [--toy]
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

import torch

from gpuload.benchmarks.dequant import Case, Report, check_and_time, make_case, new_report, record
from gpuload.cli.bench_dequant import size
from gpuload.formats import DECODABLE
from gpuload.runtime.devices import resolve_device

# One of each way to read: by 2 bytes, by 4, from two fields, and through a codebook.
TYPES = ["Q4_0", "Q4_K", "Q6_K", "IQ2_XS"]
SETTINGS = [(32 * warps * rows_a_thread, warps) for warps in (2, 4, 8) for rows_a_thread in (1, 2, 4, 8)]


def try_setting(case: Case, rows: int, warps: int) -> Report:
    from gpuload_kernels.blocks import ROWS, WARPS, launch  # late, because Triton reads TRITON_INTERPRET on import

    figures = check_and_time(
        case, torch.bfloat16, lambda format, parts, out: launch(str(format), parts["blocks"], out, rows, warps)
    )
    return {"rows": rows, "warps": warps, "default": (rows, warps) == (ROWS, WARPS), **figures}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here as they come")
    parser.add_argument(
        "--toy", action="store_true", help="a few seconds under the interpreter; the times mean nothing"
    )
    parser.add_argument("--types", nargs="+", choices=DECODABLE, metavar="TYPE", help=f"default: {' '.join(TYPES)}")
    parser.add_argument("--size", type=size, metavar="ROWSxCOLS", help="default: 8192x8192")
    args = parser.parse_args()
    if args.toy:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.error("the sweep needs a CUDA device; --toy runs it under Triton's interpreter")

    device = resolve_device("cpu" if args.toy else "cuda")
    shape = args.size or ((256, 256) if args.toy else (8192, 8192))
    report = new_report(device, "triton, interpreted" if args.toy else "triton", args.json)
    for name in args.types or (TYPES[:1] if args.toy else TYPES):
        case = make_case(name, shape, device)
        for rows, warps in SETTINGS[-2:] if args.toy else SETTINGS:
            row = {"type": name, "shape": shape, **try_setting(case, rows, warps)}
            record(report, row, args.json)
            result = f"{row['gbps']:7.1f} GB/s {row['share']:4.0%} of ceiling" if row["exact"] else "WRONG"
            print(f"{name:8}{rows:5} rows {warps} warps {result}{' (default)' * row['default']}", flush=True)
    return int(not all(row["exact"] for row in report["results"]))


if __name__ == "__main__":
    sys.exit(main())
