import pytest

from gpuload import display
from gpuload.display import Row


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [(0, "0 B"), (999, "999 B"), (1000, "1.00 kB"), (1_500_000_000, "1.50 GB"), (2e15, "2000.00 TB")],
)
def test_size_text(nbytes, text):
    assert display.size_text(nbytes) == text


def test_only_whole_numbers_that_vary_are_folded():
    names = ["a.0.b.7.c.0", "a.1.b.7.c.10", "w1", "w2"]
    rows = [Row(name, 1, "F32", (2,), 8) for name in names] + [Row("a.2.b.7.c.0", 1, "F32", (3,), 12)]
    assert [(row.name, row.tensors, row.nbytes) for row in display.fold_rows(rows)] == [
        ("a.{i}.b.7.c.{j}", 2, 16),
        ("a.2.b.7.c.0", 1, 12),
        ("w1", 1, 8),
        ("w2", 1, 8),
    ]


def test_a_repr_is_cut_short_but_counts_everything():
    lines = display.as_text("Map", [Row(f"w{n}", 1, "F32", (2,), 8) for n in range(103)]).splitlines()
    assert (lines[0], len(lines), lines[-1]) == ("Map: 103 tensors, 824 B", 102, "  and 3 more rows")


def test_a_name_stays_text_in_html():
    assert "<code>&lt;b&gt;\\x1b</code>" in display.as_html("Map", [Row("<b>\x1b", 1, "F32", (2,), 8)])
