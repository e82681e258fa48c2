"""`gpuload inspect`: what a checkpoint holds, from its headers and without torch."""

import argparse
import json
from collections.abc import Iterator

from gpuload import manifest
from gpuload.checkpoint import NAMES
from gpuload.cli import options
from gpuload.errors import printable
from gpuload.inspection import Report, reports_on
from gpuload.manifest import size_text
from gpuload.readers.locate import locate_headers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("--names", choices=NAMES, default="auto")
    parser.add_argument("--all", action="store_true", help="list every tensor, unfolded")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    location = locate_headers(args.source, args.variant, options.access(args))
    reports = reports_on(location, args.names, args.all)
    if args.json:
        print(json.dumps({"path": str(location), "components": reports}, indent=2))
    else:
        print("\n\n".join("\n".join(map(printable, _lines(report))) for report in reports))
    return int(any(report["errors"] for report in reports))


def _lines(report: Report) -> Iterator[str]:
    yield report["path"]
    yield from (f"  error: {error}" for error in report["errors"])
    if "stats" not in report:
        return
    stats, memory = report["stats"], report["memory"]
    shares = (f"{role} {nbytes / (stats['nbytes'] or 1):.1%}" for role, nbytes in report["roles"].items())
    summary = {
        "model": ", ".join(f"{fact.replace('_', ' ')} {value}" for fact, value in report["identity"].items()),
        "totals": f"{stats['tensors']:,} tensors, {stats['elements']:,} elements, {size_text(stats['nbytes'])}, "
        f"{stats['layers']} layers, {stats['bits_per_weight']:.2f} bits per weight",
        "formats": ", ".join(f"{format} ×{count}" for format, count in stats["formats"].items()),
        "roles": ", ".join(shares),
        "memory": f"{size_text(memory['packed'])} packed, {size_text(memory['bfloat16'])} in bfloat16",
    }
    yield from (f"  {label:8} {text}" for label, text in summary.items() if text)
    yield from (f"  mismatch {text}" for text in report["disagreements"])
    yield ""
    yield from manifest.aligned([manifest.Row(**row).cells() for row in report["manifest"]])
