import pytest

from gpuload.quant import matmul, packed


@pytest.fixture
def decodes(monkeypatch):
    """The sizes of the decoded copies that packed weights have made so far."""
    sizes = []
    decode = packed.decode

    def spy(format, parts, out, backend):
        sizes.append(out.numel())
        decode(format, parts, out, backend)

    monkeypatch.setattr(packed, "decode", spy)
    monkeypatch.setattr(matmul, "decode", spy)
    return sizes
