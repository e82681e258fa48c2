"""A list of tensors, folded by the numbers in their names, as text and as HTML."""

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuload.errors import printable
from gpuload.lazy import LazyTensor

_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_MOST_ROWS = 100


class Row(NamedTuple):
    name: str
    tensors: int
    format: str
    shape: tuple[int, ...]
    nbytes: int

    def cells(self) -> tuple[str, ...]:
        name = printable(self.name) + (f" ×{self.tensors}" if self.tensors > 1 else "")
        return name, printable(self.format), str(list(self.shape)), size_text(self.nbytes)


def rows(tensors: Mapping[str, LazyTensor]) -> list[Row]:
    return [Row(name, 1, tensor.format, tensor.shape, tensor.nbytes) for name, tensor in tensors.items()]


def size_text(nbytes: float) -> str:
    scale, unit = next(
        (s, u) for s, u in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (0, "B")) if nbytes >= s
    )
    return f"{nbytes / scale:.2f} {unit}" if scale else f"{nbytes:.0f} B"


def folded(rows: Iterable[Row]) -> list[Row]:
    """One row for the tensors whose names differ only in numbers, and whose formats and shapes agree."""
    groups: dict[tuple[str, str, tuple[int, ...]], list[Row]] = defaultdict(list)
    for row in rows:
        groups[_NUMBER.sub("0", row.name), row.format, row.shape].append(row)
    result = []
    for _, members in sorted(groups.items(), key=lambda group: group[0][0]):
        letters = iter("ijklmn")
        columns = zip(*(row.name.split(".") for row in members), strict=True)
        name = ".".join(f"{{{next(letters, 'n')}}}" if len(set(column)) > 1 else column[0] for column in columns)
        result.append(members[0]._replace(name=name, tensors=len(members), nbytes=sum(row.nbytes for row in members)))
    return result


def _title_and_cells(kind: str, rows: list[Row]) -> tuple[str, list[tuple[str, ...]]]:
    cells = [row.cells() for row in folded(rows)]
    if len(cells) > _MOST_ROWS:
        cells[_MOST_ROWS:] = [(f"and {len(cells) - _MOST_ROWS} more rows", "", "", "")]
    return f"{kind}: {len(rows)} tensors, {size_text(sum(row.nbytes for row in rows))}", cells


def aligned(cells: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def as_text(kind: str, rows: list[Row]) -> str:
    title, cells = _title_and_cells(kind, rows)
    return "\n".join([title, *aligned(cells)])


def as_html(kind: str, rows: list[Row]) -> str:
    title, cells = _title_and_cells(kind, rows)
    # <code> also keeps a notebook's MathJax away from dollar signs.
    cell = '<td style="text-align:left"><code>{}</code></td>'
    body = "".join(f"<tr>{''.join(cell.format(html.escape(text)) for text in line)}</tr>" for line in cells)
    return f"<table><caption>{title}</caption>{body}</table>"
