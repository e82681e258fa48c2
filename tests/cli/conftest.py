import pytest

from files import Blocks, randn, write_gguf


@pytest.fixture
def model(tmp_path):
    """A GGUF of four layers, which claims to have five."""
    stored = {f"blk.{n}.ffn_up.weight": Blocks.random("Q8_0" if n == 2 else "Q4_0", 4, 32) for n in range(4)}
    settings = {"block_count": 5, "embedding_length": 32}
    return write_gguf(tmp_path / "m.gguf", stored | {"token_embd.weight": randn(2, 32)}, "qwen2", settings)
