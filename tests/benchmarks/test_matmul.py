import json

import pytest
import torch

from gpuload.benchmarks import timing
from gpuload.cli.main import main
from gpuload.quant import packed

ARGUMENTS = ["bench", "matmul", "--types", "Q4_K", "--sizes", "256x256", "--tokens", "1"]


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(timing, "ceilings", lambda device: {"fill": 10.0, "copy": 10.0})
    monkeypatch.setattr(timing, "cache_bytes", lambda device: 1 << 16)


def test_every_way_is_checked_and_timed(device, tmp_path, capsys):
    assert main([*ARGUMENTS, "--device", str(device), "--json", str(tmp_path / "r.json")]) == 0
    rows = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [row["way"] for row in rows[:3]] == ["packed", "dense", "decoding first"]
    for row in rows[:3]:
        assert 0 < row["error"] < torch.finfo(torch.bfloat16).eps
        assert row["times_packed"] == row["seconds"] / rows[0]["seconds"]
    assert "decoding first" in capsys.readouterr().out


def test_a_wrong_product_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(packed, "decode", lambda format, parts, out, backend: out.zero_())
    assert main([*ARGUMENTS, "--device", "cpu"]) == 1
    assert "Q4_K, packed: wrong result" in capsys.readouterr().out
