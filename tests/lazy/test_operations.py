"""Each operation on lazy tensors against torch's. `transfer/test_plans.py` tries random trees of them."""

import pytest
import torch

import gpuload
from files import Blocks, assert_same, randn, write_gguf
from gpuload import lazy
from gpuload.checkpoint import tensors_of
from gpuload.lazy_tensor import make_handle

BLOCKS = Blocks.random("Q8_0", 12, 96)
DENSE = randn(12, 96)

# The lazy operation, and torch's.
OPERATIONS = {
    "narrow": (lambda t: lazy.narrow(t, 1, 32, 96), lambda t: t[:, 32:]),
    "cat": (lambda t: lazy.cat([t, lazy.narrow(t, 0, 2, 5)], 0), lambda t: torch.cat([t, t[2:5]])),
    "stack": (lambda t: lazy.stack([t, t], 1), lambda t: torch.stack([t, t], 1)),
    "split": (lambda t: lazy.split(t, 0, [5, 4, 3])[1], lambda t: t[5:9]),
    "unbind": (lambda t: lazy.unbind(t)[7], lambda t: t[7]),
    "transpose": (lazy.transpose, lambda t: t.mT),
    "reshape": (lambda t: lazy.reshape(t, [2, 1, 6, 96]), lambda t: t.reshape(2, 1, 6, 96)),
    "unflatten within blocks": (lambda t: lazy.unflatten(t, 1, [6, 2, 8]), lambda t: t.unflatten(1, [6, 2, 8])),
    "transpose runs that pieces straddle": (
        lambda t: lazy.transpose_runs(lazy.cat(lazy.split(t, 0, [3, 3, 3, 3]), 0), 0, (1, 3, 4, 1)),
        lambda t: t.unflatten(0, [3, 4]).transpose(0, 1).flatten(0, 1),
    ),
    "minus one": (lambda t: lazy.apply_fixup(t, lazy.MINUS_ONE), lambda t: t - 1),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = write_gguf(tmp_path_factory.mktemp("lazy") / "m.gguf", {"blocks": BLOCKS, "dense": DENSE})
    return tensors_of(gpuload.open(path))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_gives_what_torchs_does(operation, checkpoint):
    ours, torchs = OPERATIONS[operation]
    for name, values in ("blocks", BLOCKS.values), ("dense", DENSE):
        assert_same(make_handle(ours(checkpoint[name])).load("cpu", torch.float32), torchs(values))


def test_every_range_of_reordered_rows(checkpoint):
    unzipped = lazy.unzip_rows(checkpoint["blocks"], 2)
    expected = BLOCKS.values.view(2, 3, 2, 96).transpose(1, 2).flatten(0, 2)
    for stop in range(1, 13):
        for start in range(stop):
            rows = lazy.narrow(unzipped, 0, start, stop)
            assert rows.nbytes == (stop - start) * unzipped.nbytes // 12
            assert_same(make_handle(rows).load("cpu", torch.float32), expected[start:stop])


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (lambda t: lazy.narrow(t, 1, 16, 64), "falls inside a Q8_0 block of 32"),
        (lambda t: lazy.narrow(t, 1, 0, 48), "falls inside a Q8_0 block of 32"),
        (lambda t: lazy.cat([t, lazy.transpose(t)], 0), "cannot be joined"),
        (lambda t: lazy.stack([t, lazy.transpose(t)]), "cannot be stacked"),
        (lambda t: lazy.split(t, 0, [5, 5]), "does not split"),
        (lambda t: lazy.reshape(t, [5, 96]), "cannot become"),
        (lambda t: lazy.unzip_rows(t, 4), "do not make 4 heads"),
        (lambda t: lazy.apply_fixup(lazy.apply_fixup(t, lazy.Fixup("scale", 2)), lazy.MINUS_ONE), "a second change"),
    ],
)
def test_a_refusal_names_the_file_and_the_tensor(operation, cause, checkpoint):
    with pytest.raises(gpuload.CheckpointError, match=f"m.gguf: tensor 'blocks': .*{cause}"):
        operation(checkpoint["blocks"])
