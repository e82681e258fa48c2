import json

import pytest
import torch

from files import Blocks, randn, write_gguf, write_safetensors
from gpuload import comparison
from gpuload.cli.main import main


def diff(capsys, *arguments):
    assert main(["diff", *map(str, arguments), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    return report, {row["name"]: row for row in report["tensors"]}


def error(a, b):
    return pytest.approx(((b.double() - a.double()).norm() / a.double().norm()).item(), rel=1e-9)


def test_errors_of_each_tensor_and_of_folded_ones(tmp_path, capsys, device, monkeypatch):
    monkeypatch.setattr(comparison, "VALUES_AT_A_TIME", 100)
    blocks = {f"w.{n}": Blocks.random("Q4_0", 2, 5, 32, seed=n) for n in range(2)}
    dense = {name: each.values + randn(2, 5, 32) * (1 + n) for n, (name, each) in enumerate(blocks.items())}
    a = write_safetensors(tmp_path / "a.safetensors", dense | {"same": randn(3), "shape": randn(2), "a": randn(1)})
    b = write_gguf(tmp_path / "b.gguf", {"b": randn(1), "shape": randn(3), "same": randn(3)} | blocks)

    report, rows = diff(capsys, a, b, "--all", "--device", device)
    assert (report["compared"], report["identical"], rows["same"]["relative_error"]) == (3, 1, 0)
    assert [rows[name]["not_compared"] for name in ("a", "b", "shape")] == ["only in A", "only in B", "shapes differ"]
    assert [rows[name]["relative_error"] for name in blocks] == [
        error(dense[name], blocks[name].values) for name in blocks
    ]

    row = diff(capsys, a, b, "--device", device)[1]["w.{i}"]
    assert row["relative_error"] == error(
        torch.cat([*dense.values()]), torch.cat([each.values for each in blocks.values()])
    )
    assert row["worst"] == max(rows[name]["relative_error"] for name in blocks)
    assert (row["tensors"], row["b"]) == (2, {"format": "Q4_0", "shape": [2, 5, 32]})


def test_values_that_are_not_finite_or_not_floats(tmp_path, capsys):
    odd = torch.tensor([float("nan"), float("inf"), 2])
    first = {
        "alike": odd,
        "spoilt": torch.ones(3),
        "zero": torch.zeros(()),
        "ids": torch.tensor([3, 4]),
        "none": randn(0),
    }
    second = first | {"alike": odd * 1.5, "spoilt": odd, "zero": torch.ones(()), "ids": torch.tensor([3, 5])}
    paths = [
        write_safetensors(tmp_path / f"{n}.safetensors", {k: v.clone() for k, v in each.items()})
        for n, each in enumerate([first, second])
    ]
    errors = {name: row["relative_error"] for name, row in diff(capsys, *paths)[1].items()}
    assert errors == {"alike": 0.5, "spoilt": "inf", "zero": "inf", "ids": 0.2, "none": 0}


def test_a_gguf_against_its_folder_as_a_table_and_a_plot(converted, tmp_path, capsys):
    case = converted("mixtral")
    report, _ = diff(capsys, case.hf, case.f32)
    assert report["identical"] == sum(row["tensors"] for row in report["tensors"])
    assert main(["diff", str(case.hf), str(case.q8), "--plot", str(tmp_path / "errors.png")]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "q_proj" in line]
    assert line.split()[:4] == ["model.layers.{i}.self_attn.q_proj.weight", "×2", "F32", "Q8_0"]
    assert 0.001 < float(line.split()[-1]) < 0.01
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
