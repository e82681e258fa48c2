"""A list of tensors, folded by the numbers in their names, as text and as HTML."""

import html
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpuload.errors import printable

_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")  # a whole segment of a dotted name
_PLACEHOLDERS = "ijklmn"  # for the numbers that vary within a folded row; the last also serves any further ones
_MOST_ROWS = 100  # in a repr
_UNITS = {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3}

Cells = tuple[str, ...]


class Row(NamedTuple):
    """One tensor, or after `fold_rows`, several alike.

    The norms of 32 layers fold into Row("layers.{i}.norm.weight", 32, "BF16", (4096,), 262144).
    """

    name: str
    tensors: int
    format: str
    shape: tuple[int, ...]  # of each
    nbytes: int  # of them all

    def cells(self) -> Cells:
        """The name, format, shape and size, as text that is safe to print."""
        name = printable(self.name)
        if self.tensors > 1:
            name += f" ×{self.tensors}"
        return name, printable(self.format), str(list(self.shape)), size_text(self.nbytes)


def size_text(nbytes: float) -> str:
    """A size in decimal units, such as "1.50 GB" or "608 B"."""
    for unit, unit_bytes in _UNITS.items():
        if nbytes >= unit_bytes:
            return f"{nbytes / unit_bytes:.2f} {unit}"
    return f"{nbytes:.0f} B"


def fold_rows(rows: Iterable[Row]) -> list[Row]:
    """One row for the tensors whose names differ only in numbers, and whose formats and shapes agree."""
    groups: dict[tuple[str, str, tuple[int, ...]], list[Row]] = defaultdict(list)
    for row in rows:
        groups[_with_zeros(row.name), row.format, row.shape].append(row)
    folded_rows = []
    for members in sorted(groups.values(), key=lambda members: _with_zeros(members[0].name)):
        name = _common_name([row.name for row in members])
        nbytes = sum(row.nbytes for row in members)
        folded_rows.append(members[0]._replace(name=name, tensors=len(members), nbytes=nbytes))
    return folded_rows


def _with_zeros(name: str) -> str:
    return _NUMBER.sub("0", name)


def _common_name(names: list[str]) -> str:
    """One name for several, with a placeholder wherever they differ, as in "layers.{i}.experts.{j}.weight"."""
    letters = iter(_PLACEHOLDERS)
    segments = []
    for variants in zip(*(name.split(".") for name in names), strict=True):
        if len(set(variants)) == 1:
            segments.append(variants[0])
        else:
            segments.append("{" + next(letters, _PLACEHOLDERS[-1]) + "}")
    return ".".join(segments)


def align_columns(table: list[Cells]) -> list[str]:
    """An indented line for each row of cells, with the columns padded to line up."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for cells in table:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  " + "  ".join(padded).rstrip())
    return lines


def as_text(kind: str, rows: list[Row]) -> str:
    """The repr of a mapping of tensors. `kind` is the name of its class."""
    return "\n".join([_title(kind, rows), *align_columns(_short_table(rows))])


def as_html(kind: str, rows: list[Row]) -> str:
    """The table that a notebook shows for a mapping of tensors. `kind` is the name of its class."""
    body = ""
    for cells in _short_table(rows):
        body += f"<tr>{''.join(map(_html_cell, cells))}</tr>"
    return f"<table><caption>{_title(kind, rows)}</caption>{body}</table>"


def _html_cell(text: str) -> str:
    # <code> also keeps a notebook's MathJax away from dollar signs.
    return f'<td style="text-align:left"><code>{html.escape(text)}</code></td>'


def _title(kind: str, rows: list[Row]) -> str:
    nbytes = sum(row.nbytes for row in rows)
    return f"{kind}: {len(rows)} tensors, {size_text(nbytes)}"


def _short_table(rows: list[Row]) -> list[Cells]:
    table = [row.cells() for row in fold_rows(rows)]
    left_out = len(table) - _MOST_ROWS
    if left_out > 0:
        table[_MOST_ROWS:] = [(f"and {left_out} more rows", "", "", "")]
    return table
