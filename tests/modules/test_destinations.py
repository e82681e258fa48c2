import os

import pytest
import torch
from accelerate import cpu_offload
from torch import nn

import gpuload
from files import Blocks, assert_same, randn, write_gguf, write_safetensors


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


@pytest.fixture(params=["file", "state dict"])
def source(request, tmp_path):
    if request.param == "file":
        return lambda tensors: write_safetensors(tmp_path / "m.safetensors", {n: t.clone() for n, t in tensors.items()})
    return lambda tensors: tensors


ODD = {
    "expanded": lambda zeros: zeros(6).expand(4, 6),
    "windows": lambda zeros: zeros(9).unfold(0, 6, 1),
    "conjugate": lambda zeros: zeros(4, 6).cfloat().conj(),
    "negative": lambda zeros: zeros(4, 6).cfloat().conj().imag,
    "transposed": lambda zeros: zeros(6, 4).T,
    "every other": lambda zeros: zeros(9, 13)[1::2, 1::2],
}


@pytest.mark.parametrize("kind", ODD)
def test_any_view_gets_the_right_values(kind, source, device):
    module = holding(w=ODD[kind](lambda *shape: torch.zeros(shape, device=device)))
    values = randn(4, 6) * (1 + 2j if module.w.is_complex() else 1)
    gpuload.load_into(module, source({"w": values}))
    assert torch.equal(module.w.cpu(), values)


def freed(nbytes):
    tensor = torch.zeros(4, 6)
    tensor.untyped_storage().resize_(nbytes)
    return holding(weight=tensor)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: freed(0), "freed"),
        (lambda: freed(92), "freed"),
        (lambda: holding(weight=torch.zeros(4, 6).to_sparse()), "sparse"),
        (lambda: nn.LazyLinear(4, bias=False), "no shape yet"),
        (lambda: cpu_offload(nn.Linear(6, 4, bias=False), "cpu"), "offloaded"),
    ],
)
def test_what_cannot_be_filled_is_refused_before_any_write(make, cause, source):
    module = nn.Sequential(holding(weight=torch.zeros(2)), make())
    with pytest.raises(ValueError, match=rf"1\.weight .*{cause}"):
        gpuload.load_into(module, source({"0.weight": torch.ones(2), "1.weight": randn(4, 6)}))
    assert not module[0].weight.any()


@pytest.mark.parametrize("view", [lambda t: t[:], lambda t: t.T, lambda t: t[1:3], lambda t: t[:, 5]])
def test_tensors_that_share_memory_must_agree(view, source, device):
    whole = torch.zeros(4, 6, device=device)
    module = holding(a=whole, b=view(whole))
    values = randn(4, 6)
    with pytest.raises(gpuload.CheckpointError, match="share memory"):
        gpuload.load_into(module, source({"a": values, "b": view(values) + 1}))
    assert not whole.any()
    gpuload.load_into(module, source({"a": values, "b": view(values)}))
    assert_same({"a": whole, "b": module.b}, {"a": values, "b": view(values)})


def test_a_tensor_may_contain_several_others(source):
    whole = torch.zeros(4, 6)
    values = randn(4, 6)
    module = holding(fused=whole, first=whole[1], second=whole[3])
    with pytest.raises(gpuload.CheckpointError, match="share memory"):
        gpuload.load_into(module, source({"fused": values, "first": values[1], "second": values[3] + 1}))
    assert not whole.any()


def test_interleaved_tensors_do_not_share_memory(source, device):
    whole = torch.zeros(4, 6, device=device)
    values = randn(4, 6)
    gpuload.load_into(holding(a=whole[:, :2], b=whole[:, 2:]), source({"a": values[:, :2], "b": values[:, 2:]}))
    assert_same(whole, values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("odd", [torch.nan, torch.inf])
def test_tied_copies_agree_on_what_is_not_finite(odd, dtype, source):
    module = holding(**dict.fromkeys("ab", torch.zeros(8)))
    good = randn(8).half().float()
    bad = good.index_fill(0, torch.tensor(3), odd)
    for first, second in (good, bad), (bad, good), (bad, bad + 1):
        with pytest.raises(gpuload.CheckpointError, match="tie: "):
            gpuload.load_into(module, source({"a": first, "b": second.to(dtype)}))
    gpuload.load_into(module, source({"a": bad, "b": bad.to(dtype, copy=True)}))
    assert_same(module.b, bad)


@pytest.mark.parametrize("values", [[2**60, 2**60 + 1], [1 + 1j, 1 + 2j]])
def test_tied_copies_are_compared_in_full(values, source):
    first, second = torch.tensor(values).split(1)
    with pytest.raises(gpuload.CheckpointError, match="tie: "):
        gpuload.load_into(holding(**dict.fromkeys("ab", first * 0)), source({"a": first, "b": second}))


@pytest.mark.parametrize("in_memory", [False, True])
def test_packed_weights_of_the_same_format_keep_their_addresses(in_memory, tmp_path, device):
    module = nn.Linear(64, 8, bias=False, device=device)
    seen = []
    for seed, format in enumerate(["Q8_0", "Q8_0", "Q4_0"]):
        blocks = Blocks.random(format, 8, 64, seed=seed)
        source = write_gguf(tmp_path / f"{seed}.gguf", {"weight": blocks})
        if in_memory:
            source = gpuload.load(source, "cpu", dequantize=False)
        gpuload.load_into(module, source, dequantize=False)
        assert_same(module.weight, blocks.values)
        seen.append((module.weight, module.weight.parts["blocks"].data_ptr()))
    assert seen[0][0] is seen[1][0] and seen[0][1] == seen[1][1]
    assert module.weight.format == "Q4_0"


def test_views_that_interleave_but_share_no_byte_are_read_once(tmp_path, device, monkeypatch):
    stored = {"gate": randn(4, 8, 16), "up": randn(4, 8, 16, seed=1)}
    path = write_safetensors(tmp_path / "m.safetensors", stored)
    fused = torch.zeros(4, 16, 16, device=device)
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(got := preadv(*args)) or got)
    gpuload.load_into(torch.nn.ParameterDict({"gate": fused[:, :8], "up": fused[:, 8:]}), path)
    assert_same(fused, torch.cat([stored["gate"], stored["up"]], 1))
    assert sum(counts) == fused.nbytes
