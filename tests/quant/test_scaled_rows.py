"""An embedding on a scaled weight decodes only its rows."""

import pytest
import torch
import torch.nn.functional as F

import scaled_weights
from gpuload.formats import Part, scaled_format
from gpuload.quant.tensor import wrap
from scaled_weights import PAIRED_ROWS, SPECS


def pair(name, device):
    scheme, parts, dense = scaled_weights.make(SPECS[name], (1, 136, 96))
    format = scaled_format(name, scheme, [Part(role, role) for role in parts])
    parts = {role: part[0].to(device) for role, part in parts.items()}
    return wrap(format, parts, (136, 96), (136, 96), torch.float32), dense[0]


def assert_equal(got, expected):
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", SPECS)
def test_embedding(name, decodes):
    packed, dense = pair(name, "cpu")
    ids = torch.tensor([[135, 0, 13], [13, 130, 6]])
    assert_equal(F.embedding(ids, packed), dense[ids])
    assert decodes == [dense.numel() if SPECS[name].code in PAIRED_ROWS else 6 * 96]
    assert_equal(packed[-ids], dense[-ids])
    assert_equal(F.embedding(ids[:0], packed), dense[ids[:0]])
    with pytest.raises(IndexError):
        F.embedding(ids + 1, packed)


@pytest.mark.parametrize("name", ["awq", "gptq4-v1", "fp8-block"])
def test_embedding_under_torch_compile(name, device, decodes):
    packed, dense = pair(name, device)
    torch.compiler.reset()
    compiled = torch.compile(F.embedding, backend="aot_eager", fullgraph=True)
    for ids in torch.tensor([135, 7]), torch.tensor([1, 2, 129]):
        assert_equal(compiled(ids.to(device), packed), dense[ids])
    assert decodes == [2 * 96, 3 * 96]
