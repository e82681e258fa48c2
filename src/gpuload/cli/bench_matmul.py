"""`gpuload bench matmul`: a few tokens times a packed weight, against a dense one and against decoding first."""

import argparse
import itertools
from pathlib import Path

from tqdm import tqdm

from gpuload.benchmarks.dequant import Report, make_case, new_report, record, working_backend
from gpuload.benchmarks.matmul import compare
from gpuload.cli.bench_dequant import DTYPES, size
from gpuload.formats import DECODABLE
from gpuload.runtime.devices import resolve_device

_USUAL_TYPES = ["Q4_0", "Q4_K", "Q6_K", "Q8_0"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    types = f"'all', or any of {', '.join(DECODABLE)} (default: {' '.join(_USUAL_TYPES)})"
    add("--types", nargs="+", choices=["all", *DECODABLE], default=_USUAL_TYPES, metavar="TYPE", help=types)
    add("--sizes", nargs="+", type=size, default=[(4096, 4096)], metavar="ROWSxCOLS", help="default: 4096x4096")
    add("--tokens", nargs="+", type=count, default=[1, 8], metavar="COUNT", help="default: 1 8")
    add("--dtypes", nargs="+", choices=DTYPES, default=["bfloat16"], help="of the tokens (default: bfloat16)")
    add("--device", help="default: CUDA if there is one, else the CPU")
    add("--json", type=Path, metavar="PATH", help="write the results here as they come")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if a packed product failed."""
    device = resolve_device(args.device)
    backend = working_backend("auto", device)
    report = new_report(device, backend, args.json)
    if backend != "triton":
        print("Products are fused only by Triton on CUDA, so here a packed weight decodes first.")

    types = list(DECODABLE) if "all" in args.types else args.types
    for name, shape in tqdm(list(itertools.product(types, args.sizes)), unit="case", leave=False, disable=None):
        case = make_case(name, shape, device)
        for dtype, tokens in itertools.product(args.dtypes, args.tokens):
            results = compare(case, tokens, DTYPES[dtype])
            packed = results["packed"]
            for way, figures in results.items():
                row = {"type": name, "shape": shape, "dtype": dtype, "tokens": tokens, "way": way, **figures}
                if "seconds" in figures and "seconds" in packed:
                    row["times_packed"] = figures["seconds"] / packed["seconds"]
                record(report, row, args.json)
    _print_table(report["results"])
    return int(any("failed" in row for row in report["results"] if row["way"] == "packed"))


def _print_table(rows: list[Report]) -> None:
    import rich.box
    from rich.table import Column, Table

    numbers = (Column(header, justify="right") for header in ("µs", "GB/s", "× packed"))
    caption = "Medians. GB/s counts the bytes of the weight as it is kept."
    headers = ("Type", "Size", "Tokens", "Way", *numbers)
    table = Table(*headers, box=rich.box.SIMPLE_HEAD, caption=caption, collapse_padding=True)
    for row in rows:
        cells = ["[red]FAILED[/]"]
        if "seconds" in row:
            ratio = f"{row['times_packed']:.2f}" if "times_packed" in row else ""
            cells = [f"{row['seconds'] * 1e6:.1f}", f"{row['gbps']:.1f}", ratio]
        shape = "×".join(map(str, row["shape"]))
        table.add_row(row["type"], shape, f"{row['tokens']} {row['dtype']}", row["way"], *cells)
    rich.print(table)
    for row in rows:
        if "failed" in row:
            print(f"{row['type']}, {row['way']}: {row['failed']}")
