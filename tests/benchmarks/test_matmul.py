import json
import sys
from types import SimpleNamespace

import pytest
import torch

from gpuload import QuantTensor
from gpuload.benchmarks import matmul, timing
from gpuload.cli.main import main

pytestmark = pytest.mark.usefixtures("fixed_clock")

ARGUMENTS = ["bench", "matmul", "--types", "Q4_K", "--sizes", "256x256", "--tokens", "1"]


def test_every_way_is_checked_and_timed(device, tmp_path, capsys, monkeypatch):
    seconds = iter([1e-3, 2e-3, 4e-3, 8e-3])

    def measure(call, device):
        call()
        median = next(seconds)
        return timing.Timing(median, median, median)

    monkeypatch.setattr(timing, "measure", measure)
    assert main([*ARGUMENTS, "--device", str(device), "--json", str(tmp_path / "r.json")]) == 0
    rows = json.loads((tmp_path / "r.json").read_text())["results"][:3]
    assert [(row["way"], row["times_packed"]) for row in rows] == [("packed", 1), ("dense", 2), ("decoding first", 4)]
    assert [round(row["gbps"] * row["seconds"] * 1e9) for row in rows] == [256 * 144, 256 * 512, 256 * 144]
    assert all(0 < row["error"] < torch.finfo(torch.bfloat16).eps for row in rows)
    assert "decoding first" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_a_wrong_result_fails_the_run(factor, monkeypatch, capsys):
    def linear(x, weight):
        product = torch.nn.functional.linear(x, weight)
        return product * factor if isinstance(weight, QuantTensor) else product

    monkeypatch.setattr(matmul, "F", SimpleNamespace(linear=linear))
    assert main([*ARGUMENTS, "--device", "cpu"]) == 1
    assert "Q4_K, packed: wrong result" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "rows", "tokens", "kernel"),
    [("Q4_K", 256, 6, "vec_a8"), ("Q4_K", 256, 8, "a8"), ("Q4_K", 5376, 3, "a8"), ("IQ4_XS", 256, 8, "vec_a8")],
)
def test_the_plugin_gets_the_kernel_that_it_would_pick(name, rows, tokens, kernel, monkeypatch, capsys):
    """The plug-in has no kernel here, so its failure names the one that was asked for. The run still passes."""
    monkeypatch.setattr(matmul, "load_vllm_plugin", lambda format, device: None)
    monkeypatch.setattr(torch.ops, "_C_gguf", SimpleNamespace(), raising=False)
    assert main(f"bench matmul --types {name} --sizes {rows}x256 --tokens {tokens} --device cpu".split()) == 0
    (failure,) = [line for line in capsys.readouterr().out.splitlines() if "vllm-gguf-plugin: AttributeError" in line]
    assert failure.endswith(f"'ggml_mul_mat_{kernel}'")


def test_scaled_formats_by_names_in_any_case(tmp_path):
    arguments = ["--types", "awq4", "Nf4", "--sizes", "256x256", "--tokens", "1", "--json", str(tmp_path / "r.json")]
    assert main(["bench", "matmul", *arguments, "--device", "cpu"]) == 0
    rows = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [row["type"] for row in rows if row["way"] == "packed" and "seconds" in row] == ["AWQ4", "NF4"]


@pytest.mark.skipif("softcuda" in sys.modules, reason="the software driver has no graphs")
@pytest.mark.cuda
def test_in_a_cuda_graph(monkeypatch):
    monkeypatch.setattr(timing, "measure", lambda call, device, seconds: call() or timing.Timing(1, 1, 1))
    total = torch.zeros((), device="cuda")
    assert timing.measure_in_graph(lambda: total.add_(1), 5, total.device).median == 1 / 25
    assert total.item() == 1 + 25  # once to warm up, and one replay of whole periods
    assert main([*ARGUMENTS, "--cuda-graphs"]) == 0
