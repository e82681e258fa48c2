import sys

import pytest

from gpuload.benchmarks import timing
from gpuload.cli import output
from gpuload.cli.main import main


def test_a_cell_stays_text(capsys):
    output.print_table(["Model"], ["GB/s"], [["[/red]\x1b[2J", "1.0"]], "")
    assert r"[/red]\x1b[2J" in capsys.readouterr().out


@pytest.mark.parametrize("benchmark", ["dequant", "load"])
def test_plot_without_matplotlib_fails_before_measuring(benchmark, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delattr(timing, "ceilings")
    monkeypatch.delattr(timing, "host_to_device_gbps")
    assert main(["bench", benchmark, "--plot", "unused.png"]) == 1
    assert "needs matplotlib: pip install" in capsys.readouterr().err
