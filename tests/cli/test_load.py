import re

from gpuload.cli.main import main


def test_load_reports_size_and_speed(model, device, capsys):
    assert main(["load", str(model), "--device", str(device), "--packed"]) == 0
    text = capsys.readouterr().out
    # What is read takes in the 24 bytes of padding after each of the four layers.
    assert f"5 tensors, 704 B read, 608 B on {device} in " in text and "GB/s" in text
    assert re.search(r"the bottleneck \(\d+% of the time\), with 1 buffered read\(s\), 0 of them retries.\n$", text)


def test_flags_reach_the_load(model, capsys):
    assert main(["load", str(model), "--device", "cpu", "--dtype", "float32"]) == 0
    assert " read, 2.30 kB on cpu" in capsys.readouterr().out
    assert main(["load", str(model), "--device", "cpu", "--subfolder", "other"]) == 1
    assert "no subfolder 'other'" in capsys.readouterr().err
