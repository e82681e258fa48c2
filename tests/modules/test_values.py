"""When two stored tensors count as one weight."""

from contextlib import nullcontext

import pytest
from torch import nn

import gpuload
from files import randn, write_gguf
from llama_cpp import quantized


@pytest.mark.parametrize("exact", [True, False])
def test_copies_of_a_tied_weight_must_be_equal_whatever_their_formats(exact, tmp_path):
    table = randn(8, 32)
    (packed,) = quantized({"a.weight": table}).values()
    for stored, values in (table.half(), table.half().float()), (packed, packed.values):
        module = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8, bias=False))
        module[1].weight = module[0].weight
        path = write_gguf(tmp_path / "m.gguf", {"0.weight": values if exact else table, "1.weight": stored})
        with nullcontext() if exact else pytest.raises(gpuload.CheckpointError, match=r"tie: .* untie them"):
            gpuload.load_into(module, path)
