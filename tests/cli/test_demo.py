import torch

import gpuload
from gpuload.benchmarks import demo
from gpuload.cli.main import main


def test_demo_passes_and_can_fail(device, capsys, monkeypatch):
    assert main(["demo", "--device", str(device)]) == 0
    text = capsys.readouterr().out
    assert f"device: {device}" in text and "backend: " in text and text.count("bit-equal") == 2

    def one_wrong(*args, **options):
        weights = gpuload.load(*args, **options)
        weights["model.norm.weight"][0] = torch.nan
        return weights

    monkeypatch.setattr(demo, "load", one_wrong)
    assert main(["demo", "--device", str(device)]) == 1
    assert capsys.readouterr().out.count(": model.norm.weight\n") == 2
