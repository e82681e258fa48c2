"""How the benchmarks show what they measure: a heading, a table, a JSON file and a plot."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import rich.box
import torch
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpuload.benchmarks import report as reports
from gpuload.benchmarks.report import Report, Row
from gpuload.errors import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def title(report: Report) -> str:
    where = f"{report['hardware']} ({report['device']})"
    return f"{where}, backend: {report['backend']}" if "backend" in report else where


def begin_kernel_report(device: torch.device, backend: str, json_path: Path | None) -> Report:
    """Measure the ceilings, and say what is about to run."""
    report = reports.kernel_report(device, backend)
    reports.save(report, json_path)
    ceilings = report["ceilings_gbps"]
    print(title(report))
    print(f"Ceilings: fill {ceilings['fill']:.1f} GB/s, copy {ceilings['copy']:.1f} GB/s", flush=True)
    return report


def record(report: Report, row: Row, json_path: Path | None) -> None:
    """Add a result to a report on kernels, and save the report so far."""
    reports.add_result(report, row)
    reports.save(report, json_path)


def shape_text(row: Row) -> str:
    return "×".join(map(str, row["shape"]))


def print_table(labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]], caption: str) -> None:
    """`labels` head the first columns, and `figures` the rest, which align right. A row may end early."""
    columns = [Column(header, overflow="fold") for header in labels]
    columns += [Column(header, justify="right", overflow="fold") for header in figures]
    table = Table(*columns, box=rich.box.SIMPLE_HEAD, caption=caption, collapse_padding=True, pad_edge=False)
    for cells in rows:
        table.add_row(*(Text(printable(cell)) for cell in cells))  # a str would be read as rich's markup
    Console().print(table)


def require_matplotlib() -> None:
    """For `--plot`, so that it fails before the measurements rather than after them."""
    if importlib.util.find_spec("matplotlib") is None:
        raise RuntimeError("--plot needs matplotlib: pip install 'gpuload[plot]'")


def save_figure(figure: Figure, report: Report, path: Path) -> None:
    figure.suptitle(title(report), fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
