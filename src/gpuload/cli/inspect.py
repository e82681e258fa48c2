"""`gpuload inspect`: what a checkpoint holds, from its headers and without torch."""

import argparse
import json

from gpuload import display
from gpuload.checkpoint import NAMES
from gpuload.cli import options
from gpuload.display import size_text
from gpuload.errors import printable
from gpuload.inspection import ComponentReport, inspect_location
from gpuload.readers.locate import locate_headers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("--names", choices=NAMES, default="auto", help="as in gpuload.open")
    parser.add_argument("--all", action="store_true", help="list every tensor, unfolded")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any component has an error."""
    location = locate_headers(args.source, args.variant, options.access(args))
    reports = inspect_location(location, args.names, unfolded=args.all)
    if args.json:
        print(json.dumps({"path": str(location), "components": reports}, indent=2))
    else:
        print("\n\n".join(map(_text, reports)))
    return 1 if any(report["errors"] for report in reports) else 0


def _text(report: ComponentReport) -> str:
    lines = [report["path"]]
    lines += [f"  error: {error}" for error in report["errors"]]
    could_be_read = "stats" in report
    if could_be_read:
        lines += [f"  {label:8} {text}" for label, text in _summary(report).items() if text]
        lines += [f"  mismatch {text}" for text in report["disagreements"]]
        lines.append("")
        lines += display.align_columns([display.Row(**row).cells() for row in report["manifest"]])
    return "\n".join(map(printable, lines))


def _summary(report: ComponentReport) -> dict[str, str]:
    """The lines above the table of tensors, by label."""
    stats = report["stats"]
    memory = report["memory"]
    facts = [f"{fact.replace('_', ' ')} {value}" for fact, value in report["identity"].items()]
    totals = [
        f"{stats['tensors']:,} tensors",
        f"{stats['elements']:,} elements",
        size_text(stats["nbytes"]),
        f"{stats['layers']} layers",
        f"{stats['bits_per_weight']:.2f} bits per weight",
    ]
    formats = [f"{format} ×{count}" for format, count in stats["formats"].items()]
    shares = [f"{role} {nbytes / max(stats['nbytes'], 1):.1%}" for role, nbytes in report["roles"].items()]
    return {
        "model": ", ".join(facts),
        "totals": ", ".join(totals),
        "formats": ", ".join(formats),
        "roles": ", ".join(shares),
        "memory": f"{size_text(memory['packed'])} packed, {size_text(memory['bfloat16'])} in bfloat16",
    }
