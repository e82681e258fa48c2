"""How the benchmarks show what they measure: a heading, a table and a plot."""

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

from gpuload.benchmarks import timing
from gpuload.benchmarks.results import Figures, Results
from gpuload.errors import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def title(results: Results) -> str:
    facts = results.facts
    where = f"{facts['hardware']} ({facts['device']})"
    return f"{where}, backend: {facts['backend']}" if "backend" in facts else where


def begin_kernel_results(device: torch.device, backend: str, json_path: Path | None) -> Results:
    """Measure the memory's ceilings, and say what is about to run."""
    ceilings = timing.ceilings(device)
    results = Results(device, json_path, backend=backend, ceilings_gbps=ceilings)
    print(title(results))
    print(f"Ceilings: fill {ceilings['fill']:.1f} GB/s, copy {ceilings['copy']:.1f} GB/s", flush=True)
    return results


def shape_text(row: Figures) -> str:
    return "×".join(map(str, row["shape"]))


def print_table(labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]], caption: str) -> None:
    """`labels` head the first columns, and `figures` the rest, which align right. A row may end early."""
    columns = [Column(header, overflow="fold") for header in labels]
    columns += [Column(header, justify="right", overflow="fold") for header in figures]
    table = Table(*columns, box=rich.box.SIMPLE_HEAD, caption=caption, collapse_padding=True, pad_edge=False)
    for cells in rows:
        table.add_row(*(Text(printable(cell)) for cell in cells))  # a str would be read as rich's markup
    Console(width=max(Console().width, 100)).print(table)  # in fewer columns, figures would be split


def require_matplotlib() -> None:
    """Make `--plot` fail before the measurements, rather than after them."""
    if importlib.util.find_spec("matplotlib") is None:
        raise RuntimeError("--plot needs matplotlib: pip install 'gpuload[plot]'")


def save_figure(figure: Figure, results: Results, path: Path) -> None:
    figure.suptitle(title(results), fontsize="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
