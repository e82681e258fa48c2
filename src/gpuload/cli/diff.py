"""`gpuload diff`: how far one checkpoint's tensors are from another's."""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from gpuload import checkpoint as checkpoints
from gpuload import comparison, display
from gpuload.cli import options, output
from gpuload.comparison import Difference
from gpuload.errors import printable
from gpuload.layout.roles import parse_name
from gpuload.runtime.devices import resolve_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the reference: a file, a folder, a URL or a Hub id")
    parser.add_argument("b", metavar="B", help="the checkpoint to judge")
    parser.add_argument("--names", choices=checkpoints.NAMES, default="auto", help="as in gpuload.open")
    parser.add_argument("--all", action="store_true", help="list every tensor, unfolded")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options.add_device(parser)
    options.add_plot(parser)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        output.require_matplotlib()
    a, b = (checkpoints.open(source, names=args.names) for source in (args.a, args.b))
    differences = comparison.compare(checkpoints.tensors_of(a), checkpoints.tensors_of(b), resolve_device(args.device))
    rows = differences if args.all else comparison.fold_differences(differences)
    compared = [each for each in differences if not each.why_not_compared]
    overall = comparison.total(compared).relative_error if compared else None
    identical = sum(not each.squared_error for each in compared)

    if args.json:
        summary = {"compared": len(compared), "identical": identical, "relative_error": _number(overall)}
        print(json.dumps(summary | {"tensors": [_as_json(row) for row in rows]}, indent=2))
    else:
        heading = ("tensor", "A", "B", "shape", "error", "worst")
        print("\n".join(display.align_columns([heading, *map(_cells, rows)])))
        counts = f"{len(compared)} of {len(differences)} tensors compared, {identical} identical"
        print(f"\n{counts}" if overall is None else f"\n{counts}; relative error {overall:.3g}")
    if args.plot:
        _plot(compared, args.plot)
    return 0


def _number(error: float | None) -> float | str | None:
    """JSON has no infinity."""
    return "inf" if error == math.inf else error


def _as_json(row: Difference) -> dict[str, Any]:
    return {
        "name": row.name,
        "tensors": row.tensors,
        "a": row.a and row.a._asdict(),
        "b": row.b and row.b._asdict(),
        "not_compared": row.why_not_compared or None,
        "relative_error": None if row.why_not_compared else _number(row.relative_error),
        "worst": None if row.why_not_compared else _number(row.worst),
    }


def _cells(row: Difference) -> display.Cells:
    name = row.name if row.tensors == 1 else f"{row.name} ×{row.tensors}"
    formats = [entry.format if entry else "" for entry in (row.a, row.b)]
    shapes = " and ".join(dict.fromkeys(str(list(entry.shape)) for entry in (row.a, row.b) if entry))
    errors = (row.why_not_compared, "") if row.why_not_compared else (f"{row.relative_error:.3g}", f"{row.worst:.3g}")
    return tuple(map(printable, (name, *formats, shapes, *errors)))


def _plot(compared: list[Difference], path: Path) -> None:
    """Each role's error, layer by layer. A tensor outside the layers is drawn before the first."""
    from matplotlib.figure import Figure

    by_role: dict[str, dict[int, list[Difference]]] = defaultdict(lambda: defaultdict(list))
    for each in compared:
        parsed = parse_name(each.name)
        by_role[parsed.role][-1 if parsed.layer is None else parsed.layer].append(each)

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for (role, by_layer), marker in zip(sorted(by_role.items()), "os^vD" * len(by_role), strict=False):
        layers = sorted(by_layer)
        errors = [comparison.total(by_layer[layer]).relative_error for layer in layers]
        axes.plot(layers, errors, marker=marker, markersize=4, linewidth=0.8, label=role)
    axes.set(xlabel="layer (-1: outside the layers)", ylabel="|B - A| / |A|")
    if by_role:
        figure.legend(loc="outside right upper")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
