import torch

from files import randn, write_safetensors
from gpuload.benchmarks import trial
from gpuload.benchmarks.trial import checksum


def test_the_checksum_sees_a_moved_row_or_column_but_not_stacking():
    experts = randn(3, 4, 5, dtype=torch.bfloat16)
    assert checksum([experts]) == checksum([*experts.flip(0), torch.empty(0, 2)])
    assert len({checksum([experts]), checksum([experts.flip(1)]), checksum([experts.flip(2)])}) == 3


def test_extra_memory_is_the_peak_less_what_was_there_and_the_weights(tmp_path, monkeypatch):
    path = write_safetensors(tmp_path / "m.safetensors", {"w": randn(2)})
    monkeypatch.setattr(trial, "resident_bytes", {"VmRSS": 1000, "VmHWM": 1500}.get)
    monkeypatch.setattr(trial.gc, "collect", lambda: 0)  # which costs seconds here

    figures = trial.measure(lambda _: {"w": torch.ones(100)}, str(path), torch.device("cpu"), warm_calls=1, cold=True)
    assert (figures["extra_host_bytes"], figures["extra_device_bytes"]) == (100, None)
