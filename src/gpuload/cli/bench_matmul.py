"""`gpuload bench matmul`: a few tokens times a packed weight, against a dense one and against decoding first."""

import argparse
import itertools

from tqdm import tqdm

from gpuload.benchmarks import matmul
from gpuload.benchmarks.cases import TYPES, type_name
from gpuload.benchmarks.dequant import resolve_backend
from gpuload.benchmarks.results import Figures
from gpuload.cli import options, output
from gpuload.errors import printable
from gpuload.runtime.devices import resolve_device

_USUAL_TYPES = ["Q4_0", "Q4_K", "Q6_K", "Q8_0"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--types",
        nargs="+",
        type=type_name,
        choices=["all", *TYPES],
        default=_USUAL_TYPES,
        metavar="TYPE",
        help=f"'all', or any of {', '.join(TYPES)} (default: {' '.join(_USUAL_TYPES)})",
    )
    parser.add_argument(
        "--sizes", nargs="+", type=options.size, default=[(4096, 4096)], metavar="ROWSxCOLS", help="default: 4096x4096"
    )
    parser.add_argument(
        "--tokens", nargs="+", type=options.count, default=[1, 8, 32, 64], metavar="COUNT", help="default: 1 8 32 64"
    )
    parser.add_argument(
        "--dtypes", nargs="+", choices=options.DTYPES, default=["bfloat16"], help="of the tokens (default: bfloat16)"
    )
    parser.add_argument("--cuda-graphs", action="store_true", help="time the matmuls as replays of a CUDA graph")
    options.add_device(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if a packed matmul failed."""
    device = resolve_device(args.device)
    if args.cuda_graphs and device.type != "cuda":
        raise ValueError("--cuda-graphs needs a CUDA device")
    backend = resolve_backend("auto", device)
    results = output.begin_kernel_results(device, backend, args.json)
    if backend != "triton":
        print("Matmuls are fused only by Triton on CUDA, so here a packed weight decodes first.")

    types = TYPES if "all" in args.types else args.types
    cases = list(itertools.product(types, args.sizes))
    for name, shape in tqdm(cases, unit="case", leave=False, disable=None):
        for row in matmul.compare(name, shape, args.dtypes, args.tokens, device, args.cuda_graphs):
            results.add(row)

    output.print_table(
        ("Type", "Size", "Tokens", "Way"),
        ("µs", "GB/s", "× packed"),
        map(_cells, results.rows),
        "Medians. GB/s counts the bytes of the weight as it is kept.",
    )
    failures = [row for row in results.rows if "failed" in row]
    for row in failures:
        print(printable(f"{row['type']}, {row['way']}: {row['failed']}"))
    return 1 if any(row["way"] == "packed" for row in failures) else 0


def _cells(row: Figures) -> list[str]:
    labels = [row["type"], output.shape_text(row), f"{row['tokens']} {row['dtype']}", row["way"]]
    if "failed" in row:
        return [*labels, "FAILED"]
    ratio = f"{row['times_packed']:.2f}" if "times_packed" in row else ""
    return [*labels, f"{row['seconds'] * 1e6:.1f}", f"{row['gbps']:.1f}", ratio]
