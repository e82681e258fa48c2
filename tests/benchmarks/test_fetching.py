import torch

from files import assert_same, randn, write_safetensors
from gpuload.benchmarks import fetching
from gpuload.storage.remote import Prefix
from servers import serving


def test_a_download_in_many_ranges_is_whole(tmp_path, monkeypatch):
    tensors = {"w": randn(256, 256)}
    write_safetensors(tmp_path / "m.safetensors", tensors)
    monkeypatch.setattr(Prefix, "tuning", Prefix.tuning._replace(window=50_000, least_depth=2))
    with serving(tmp_path) as server:
        download_and_load = fetching.download_first(f"{server.url}/m.safetensors", [], torch.device("cpu"))
        assert_same(download_and_load(), tensors)
