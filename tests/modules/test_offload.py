"""Weights in host memory and on disk."""

import copy
import gc
import io
import os
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuload
from files import Blocks, assert_same, randn, write_gguf, write_safetensors
from gpuload.checkpoint import tensors_of
from gpuload.modules.file_tensor import FileTensor, make_file_tensor
from gpuload.runtime import host_tensors
from gpuload.storage.local import Folder
from gpuload.transfer.plan.targets import make_target
from llama_cpp import logits
from servers import serving

CPU = torch.device("cpu")


@pytest.fixture
def reads(monkeypatch):
    """The size of each read that a load makes."""
    sizes = []
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(size := preadv(*args)) or size)
    return sizes


def homes(device):
    return ["disk", "cpu"] if device.type == "cuda" else ["disk"]


def on_disk(checkpoint, name, dequantize=True):
    return make_file_tensor(make_target(name, tensors_of(checkpoint)[name], CPU, torch.float32, dequantize))


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
@pytest.mark.parametrize("dequantize", [True, False])
def test_experts_give_the_same_logits_wherever_they_are(dequantize, implementation, converted, device):
    options = {"dtype": torch.float32, "dequantize": dequantize, "experts_implementation": implementation}
    source = converted("mixtral").q8
    ids = torch.tensor([[5, 9]], device=device)
    with torch.inference_mode():
        expected = gpuload.from_pretrained(source, device=device, **options)(ids).logits
    for home in homes(device):
        model = gpuload.from_pretrained(source, device_map={"": device, "*.experts": home}, **options)
        assert list(model.offloaded_weights.values()) == [home] * 4
        assert {parameter.device for parameter in model.parameters()} == {device}
        with torch.inference_mode():
            torch.testing.assert_close(model(ids).logits, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("quantize", [None, "Q8_0"])
def test_any_submodule_may_be_offloaded(quantize, converted, device):
    source = converted("llama3").hf  # its head is tied
    on_disk_stays_dense = quantize and (lambda name, _: quantize if "layers.0" in name or "1.mlp.up" in name else None)
    for home in homes(device):
        choice = on_disk_stays_dense if home == "disk" else quantize
        expected = logits(gpuload.from_pretrained(source, device=device, quantize=choice))
        device_map = {"": device, "*.embed_tokens": home, "model.layers.1": home, "*.1.mlp.up_proj": device}
        model = gpuload.from_pretrained(source, device_map=device_map, quantize=quantize)
        assert len(model.offloaded_weights) == 7 and model.lm_head.weight is model.model.embed_tokens.weight
        torch.testing.assert_close(logits(model.to(device)), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("packed", [True, False])
def test_the_host_holds_the_weight_until_it_is_dropped(packed, tmp_path, monkeypatch):
    def watched_empty(*arguments):
        tensors = empty(*arguments)
        storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in tensors)
        return tensors

    storages, empty = [], host_tensors.empty
    monkeypatch.setattr(host_tensors, "empty", watched_empty)
    module = nn.Sequential(nn.Linear(1024, 512, device="meta"))
    stored = [Blocks.random("Q8_0", 512, 1024, seed=seed) for seed in range(2)]
    paths = [write_gguf(tmp_path / f"{n}.gguf", {"0.weight": stored[n], "0.bias": randn(512)}) for n in range(2)]
    gc.collect()
    before = torch.cuda.memory_allocated()
    gpuload.load_into(module, paths[0], device_map={"": 0, "0": "cpu"}, dequantize=not packed)
    assert torch.cuda.memory_allocated() - before == module[0].bias.nbytes
    assert_same(module[0].weight, stored[0].values)

    address = module[0].weight.data_ptr()
    gpuload.load_into(module, paths[1])
    assert module[0].weight.data_ptr() == address
    doubled = module[0].weight.detach() * 2  # it is still queued when the weight goes
    del module
    gc.collect()
    assert_same(doubled, stored[1].values * 2)
    assert storages and not any(storage() is not None for storage in storages)


@pytest.mark.parametrize("dequantize", [True, False])
def test_a_table_reads_only_its_rows(dequantize, tmp_path, reads, device):
    stored = Blocks.random("Q4_K", 4000, 256)
    table = nn.Embedding(4000, 256, device="meta")
    path = write_gguf(tmp_path / "m.gguf", {"weight": stored})
    gpuload.load_into(table, path, device_map={"": device, "weight": "disk"}, dequantize=dequantize)
    assert not reads
    ids = torch.tensor([[3999, 7, 8], [7, 2000, 0]])
    assert_same(table(ids.to(device)), stored.values[ids])
    assert 5 * 144 <= sum(reads) <= 5 * (144 + 8192)
    assert table(ids[:0].to(device)).shape == (0, 3, 256)
    with pytest.raises(IndexError, match="4000 rows of weight"):
        table(ids.to(device) + 1)
    gpuload.load_into(table, path, device=device)
    assert isinstance(table.weight, gpuload.QuantTensor) != dequantize and not table.offloaded_weights


def test_a_compiled_module_reads_its_table(tmp_path):
    stored = Blocks.random("Q8_0", 8, 32)
    table = nn.Embedding(8, 32, device="meta")
    path = write_gguf(tmp_path / "m.gguf", {"weight": stored})
    gpuload.load_into(table, path, device_map={"": "cpu", "weight": "disk"}, dequantize=False)
    ids = torch.tensor([7, 2])
    assert_same(torch.compile(lambda ids: table(ids) * 2, backend="eager")(ids), stored.values[ids] * 2)


def test_experts_read_only_those_that_have_tokens(tmp_path, reads):
    stored = Blocks.random("Q8_0", 6, 64, 256)
    experts = on_disk(gpuload.open(write_gguf(tmp_path / "m.gguf", {"w": stored})), "w", dequantize=False)
    x = randn(3, 256)
    ends = torch.tensor([0, 2, 2, 2, 3, 3], dtype=torch.int32)
    picks = torch.tensor([1, 1, -2])
    for use in (
        lambda w: F.grouped_mm(x, w.mT, offs=ends),
        lambda w: torch.bmm(w[picks], x[..., None]),
        lambda w: F.linear(x, w[1]) + F.linear(x, w[4]),
    ):
        reads.clear()
        assert_same(use(experts), use(stored.values))
        assert sum(reads) == 2 * stored.data[0].nbytes


def test_every_stored_format_reads_as_it_loads(shared):
    formats = set()
    folders = sorted(path.parent for path in shared.rglob("config.json") if "quantization_config" in path.read_text())
    for folder in folders:
        try:
            checkpoint = gpuload.open(folder, experts="fused")
        except (gpuload.CheckpointError, FileNotFoundError):
            continue
        for name, tensor in tensors_of(checkpoint).items():
            kind = tensor.stored_as.name, tensor.stored_as.scheme, len(tensor.shape)
            if tensor.stored_as.kind != "scaled" or kind in formats:
                continue
            formats.add(kind)
            expected = checkpoint[name].load("cpu", torch.float32)
            picks = torch.tensor([len(expected) - 1, 1, 0, 1])
            for dequantize in True, False:
                weight = on_disk(checkpoint, name, dequantize)
                assert torch.equal(weight[picks], expected[picks]), (folder, name)
                assert torch.equal(weight[1:].mT, expected[1:].mT), (folder, name)
    assert len(formats) > 10


def test_a_weight_on_disk_is_cast_copied_and_saved_but_not_written(tmp_path):
    values = randn(6, 4)
    layer = nn.Linear(4, 6, bias=False)
    gpuload.load_into(layer, write_safetensors(tmp_path / "m.safetensors", {"weight": values}), device="cpu")
    gpuload.load_into(layer, tmp_path / "m.safetensors", device_map={"": "cpu", "weight": "disk"})
    twin = copy.deepcopy(layer).double()
    assert isinstance(twin.weight, FileTensor) and not twin.weight.requires_grad
    assert_same(twin(torch.eye(4).double()), values.T.double())

    saved = io.BytesIO()
    torch.save(layer.state_dict(), saved)
    assert_same(torch.load(io.BytesIO(saved.getvalue())), {"weight": values})
    with pytest.raises(RuntimeError, match=r"weight is on disk.*gpuload\.unpack"):
        layer.weight[0].zero_()
    assert layer.offloaded_weights == {"weight": "disk"}
    assert type(gpuload.unpack(layer).weight) is nn.Parameter and not layer.offloaded_weights
    assert_same(layer.weight, values)


def test_a_changed_file_raises_and_other_sources_are_refused(tmp_path):
    table = nn.Embedding(6, 4)
    path = write_safetensors(tmp_path / "m.safetensors", {"weight": randn(6, 4)})
    device_map = {"": "cpu", "weight": "disk"}
    with pytest.raises(ValueError, match="the source is a state dict"):
        gpuload.load_into(table, {"weight": randn(6, 4)}, device_map=device_map)
    with serving(tmp_path) as server, pytest.raises(gpuload.CheckpointError, match="not in a local file"):
        gpuload.load_into(table, f"{server.url}/m.safetensors", device_map=device_map)

    gpuload.load_into(table, path, device_map=device_map)
    write_safetensors(path, {"weight": randn(6, 4, seed=1)})
    with pytest.raises(gpuload.CheckpointError, match="changed after its header was read"):
        table(torch.tensor([1]))


def test_a_file_on_a_network_mount_stays_there_only_if_the_map_says_so(converted, monkeypatch):
    case = converted("mixtral")
    monkeypatch.setattr(Folder, "is_local", False)
    model = gpuload.from_pretrained(case.hf, device_map={"": "cpu", "*.experts": "disk"})
    assert list(model.offloaded_weights.values()) == ["disk"] * 4
    torch.testing.assert_close(logits(model), logits(case.model), atol=1e-5, rtol=1e-5)
    with pytest.raises(MemoryError, match="load from a file on a local disk"):
        gpuload.from_pretrained(case.hf, device_map="auto", max_memory={"cpu": 9999, "disk": "1GiB"})


@pytest.mark.cuda
@pytest.mark.parametrize("quantize", [None, "Q8_0"])
def test_a_failed_load_says_that_host_weights_are_partly_written_only_if_they_were_the_modules(quantize, tmp_path):
    def notes_of_a_failure():
        with pytest.raises(gpuload.CheckpointError) as caught:
            gpuload.load_into(module, bad, **options)
        return "".join(getattr(caught.value, "__notes__", ()))

    options = {"device_map": {"": 0, "*.weight": "cpu"}, "dtype": torch.float16, "quantize": quantize}
    module = nn.Sequential(*(nn.Linear(32, 8, bias=False, device="meta") for _ in range(2)))
    tensors = {f"{n}.weight": randn(8, 32, seed=n) for n in range(2)}
    bad = write_safetensors(tmp_path / "bad.safetensors", tensors | {"1.weight": tensors["1.weight"] * 1e30})
    assert "partly written" not in notes_of_a_failure()
    assert all(parameter.is_meta for parameter in module.parameters())
    gpuload.load_into(module, write_safetensors(tmp_path / "good.safetensors", tensors), **options)
    assert "partly written" in notes_of_a_failure()


def test_lora_gets_the_same_gradients_over_offloaded_weights(converted, device):
    def gradients(**placement):
        model = gpuload.from_pretrained(converted("mixtral").q8, dtype=torch.float32, dequantize=False, **placement)
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["q_proj"], target_parameters=["0.mlp.experts.down_proj"], init_lora_weights=False
        )
        model = peft.get_peft_model(model, config)
        ids = torch.tensor([[5, 9, 3]], device=device)
        model(ids, labels=ids).loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}

    expected = gradients(device=device)
    assert len(expected) == 6 and all(gradient.any() for gradient in expected.values())
    for home in homes(device):
        torch.testing.assert_close(gradients(device_map={"": device, "model.layers": home}), expected)
