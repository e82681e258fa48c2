"""When two stored tensors count as one weight."""

from contextlib import nullcontext

import pytest
from torch import nn

import gpuload
from files import randn, write_gguf
from llama_cpp import quantized


@pytest.mark.parametrize(("scale", "tied"), [(1, True), (1.05, False)])
def test_copies_of_a_tied_weight_may_differ_only_by_their_formats(scale, tied, tmp_path):
    table = randn(8, 32)
    (packed,) = quantized({"a.weight": table}).values()
    for other in table.half(), packed:
        module = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8, bias=False))
        module[1].weight = module[0].weight
        path = write_gguf(tmp_path / "m.gguf", {"0.weight": table * scale, "1.weight": other})
        with nullcontext() if tied else pytest.raises(gpuload.CheckpointError, match="tie: "):
            gpuload.load_into(module, path)
