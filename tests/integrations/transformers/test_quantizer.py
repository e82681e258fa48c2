"""A packed model under Trainer, PEFT, accelerate and torch's own wrappers."""

import copy
import weakref

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import gpuload
from files import Blocks, assert_same, randn, write_gguf
from gpuload import QuantTensor
from llama_cpp import logits

IDS = torch.tensor([[1, 5, 9, 22]])


@pytest.fixture
def load(converted):
    options = {"device": "cpu", "dtype": torch.float32, "dequantize": False}
    return lambda case="llama", **more: gpuload.from_pretrained(converted(case).q8, **options | more)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def with_lora(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj"]} | options))


def step(model):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()


def packed_count(model):
    return sum(isinstance(parameter, QuantTensor) for parameter in model.parameters())


def test_trainer_wants_an_adapter_or_an_unpacked_model(load, tmp_path, fresh_accelerate):
    args = transformers.TrainingArguments(tmp_path, max_steps=1, save_steps=1, report_to=[], use_cpu=True)
    data = [{"input_ids": IDS[0], "labels": IDS[0]}]
    model = load()
    with pytest.raises(ValueError, match="purely quantized"):
        transformers.Trainer(model, args, train_dataset=data)
    transformers.Trainer(model.dequantize(), args, train_dataset=data)
    assert all(parameter.requires_grad for parameter in model.parameters())

    model = with_lora(peft.prepare_model_for_kbit_training(load()))
    assert model.base_model.model.model.layers[0].gradient_checkpointing
    before = logits(model)
    transformers.Trainer(model, args, train_dataset=data).train()
    restored = peft.PeftModel.from_pretrained(load(), tmp_path / "checkpoint-1")
    assert_same(logits(restored), logits(model.eval()))
    assert not torch.equal(logits(restored), before)


def test_the_footprint_is_the_packed_one(load, converted):
    assert load().get_memory_footprint(return_buffers=False) == gpuload.open(converted("llama").q8).stats.nbytes


def test_a_copy_has_its_own_quantizer_and_is_freed_when_it_is_dropped(load):
    model = load()
    twin = copy.deepcopy(model)
    assert twin.get_memory_footprint() == model.get_memory_footprint()
    assert not hasattr(gpuload.unpack(model), "hf_quantizer") and twin.is_quantized
    assert twin.get_memory_footprint() < model.get_memory_footprint()
    reference = weakref.ref(twin)
    del twin
    assert reference() is None


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_run_is_saved_and_resumed_without_its_base(load, tmp_path, fresh_accelerate):
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(with_lora(load(), target_modules=["q_proj", "embed_tokens"]))
    step(model)
    saved = logits(model)
    accelerator.save_state(tmp_path / "state")
    model.save_pretrained(tmp_path / "adapter")
    step(model)
    assert not torch.equal(logits(model), saved)
    accelerator.load_state(tmp_path / "state")
    assert_same(logits(model), saved)
    assert_same(logits(peft.PeftModel.from_pretrained(load(), tmp_path / "adapter")), saved)


def test_a_head_that_is_to_be_trained_turns_dense(load):
    with pytest.warns(UserWarning, match="it is now dense"):
        model = with_lora(load(), modules_to_save=["lm_head"])
    twin = with_lora(load(dequantize=True), modules_to_save=["lm_head"])
    step(model)
    step(twin)
    assert packed_count(model) == packed_count(load())
    assert_same(logits(model), logits(twin))


def test_lora_on_fused_experts_trains_as_on_dense_ones(load):
    options = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model, twin = (with_lora(load("mixtral", dequantize=dense), **options) for dense in (False, True))
    before = logits(model)
    step(model)
    step(twin)
    assert packed_count(model) == packed_count(load("mixtral")) and not torch.equal(logits(model), before)
    torch.testing.assert_close(logits(model), logits(twin))
    torch.testing.assert_close(logits(gpuload.unpack(model).merge_and_unload()), logits(twin), atol=1e-4, rtol=1e-4)


def test_unpacking_one_module_keeps_its_tie_and_an_adapters_base_frozen(load):
    model = load("llama3")
    gpuload.unpack(model.lm_head)
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.requires_grad
    assert model.is_quantized
    model = gpuload.unpack(with_lora(model))
    assert all(("lora_" in name) == parameter.requires_grad for name, parameter in model.named_parameters())


def test_ddp_keeps_it_packed_and_fsdp_says_that_it_does_not(load, one_rank):
    model, twin = with_lora(load()), with_lora(load())
    step(nn.parallel.DistributedDataParallel(model))
    step(twin)
    assert packed_count(model) == packed_count(twin)
    assert_same(logits(model), logits(twin))
    with pytest.warns(UserWarning, match="FSDP decodes packed weights"):
        fully_shard(load(), mesh=dist.init_device_mesh("cpu", (1,)))


def test_accelerate_offloads_it(load):
    model = load()
    expected = logits(model)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert_same(model(torch.arange(3, 27)[None]).logits, expected)


def test_a_compiled_graph_keeps_no_decoded_weight():
    weight = nn.Parameter(gpuload.quantize(randn(64, 64), "Q8_0"), requires_grad=False)
    x = randn(2, 64).requires_grad_()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        result = torch.compile(lambda x: F.linear(x, weight).sum(), backend="aot_eager")(x)
    result.backward()
    assert [tensor.dtype for tensor in kept] == [torch.uint8]
    torch.testing.assert_close(x.grad[0], weight.dequantize().sum(0))


def test_a_refresh_keeps_the_parameter_and_spares_its_copies(tmp_path):
    stored = [Blocks.random("Q8_0", 4, 32, seed=seed) for seed in range(2)]
    paths = [write_gguf(tmp_path / f"{n}.gguf", {"weight": stored[n]}) for n in range(2)]
    module = nn.Linear(32, 4, bias=False)
    gpuload.load_into(module, paths[0], dequantize=False)
    held = module.weight
    snapshot = held.to(torch.float64, copy=True)
    gpuload.load_into(module, paths[1])
    assert module.weight is held
    assert_same({"new": held, "old": snapshot}, {"new": stored[1].values, "old": stored[0].values.double()})
    gpuload.load_into(module, paths[1], dequantize=True)
    assert type(module.weight) is nn.Parameter and module.weight.requires_grad


def test_rows_are_joined_packed():
    packed = gpuload.quantize(randn(6, 32), "Q4_0")
    joined = torch.cat([packed[4:], packed[:3]])
    assert joined.format == "Q4_0"
    assert_same(joined, packed.dequantize()[[4, 5, 0, 1, 2]])
    assert type(torch.cat([packed, gpuload.quantize(randn(1, 32), "Q8_0")])) is torch.Tensor


def test_another_librarys_quantized_parameter_is_refused():
    foreign = type("Params4bit", (nn.Parameter,), {"__module__": "bitsandbytes.nn.modules"})
    module = nn.Linear(2, 2, bias=False)
    module.weight = foreign(torch.zeros(2, 2), requires_grad=False)
    with pytest.raises(ValueError, match="weight is a Params4bit, which another library has quantized"):
        gpuload.load_into(module, {"weight": randn(2, 2)})
