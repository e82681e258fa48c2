import pytest

from gpuload.cli.main import COMMANDS, main


@pytest.mark.parametrize("command", [["load"], ["bench", "load"], ["inspect"]])
def test_errors_are_one_line(command, tmp_path, capsys):
    assert main([*command, str(tmp_path / "absent")]) == 1
    assert capsys.readouterr().err == f"gpuload: error: [Errno 2] No such file or folder: '{tmp_path}/absent'\n"


def test_an_interrupt_is_one_line(model, monkeypatch, capsys):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("gpuload.cli.load.load", interrupted)
    assert (main(["load", str(model)]), capsys.readouterr().err) == (130, "gpuload: error: interrupted\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert " ".join(capsys.readouterr().out.split()).startswith(f"usage: gpuload {command} [-h] [--")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((f"bench dequant --sizes {size}", "multiples of 256") for size in ("4096", "0x256", "256x100", "big")),
        ("bench matmul --tokens 0", "a whole number above 0"),
        ("bench load --repeats 0", "a whole number above 0"),
        ("bench load --gb nan", "a number above 0"),
    ],
)
def test_bad_numbers_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
