"""`quantize=`."""

import gguf
import pytest
import torch
from torch import nn

import gpuload
from files import Blocks, assert_same, randn, write_gguf, write_safetensors
from gpuload import QuantTensor
from gpuload.cli.main import main
from gpuload.runtime import limits
from gpuload.transfer import quantizing
from llama_cpp import logits

# Each tensor's shape, and its format with quantize="Q4_K".
TENSORS = {
    "model.embed_tokens.weight": ((4, 256), None),
    "lm_head.weight": ((4, 256), None),
    "score.weight": ((2, 256), None),
    "model.layers.0.input_layernorm.weight": ((256,), None),
    "model.layers.0.self_attn.q_proj.weight": ((9, 256), "Q4_K"),
    "model.layers.0.self_attn.k_proj.weight": ((4, 576), "Q8_0"),
    "model.layers.0.self_attn.v_proj.weight": ((4, 48), None),
    "model.layers.0.conv.weight": ((2, 2, 256), None),
    "model.layers.0.ple.ngram_embedding.weight": ((4, 256), None),
    "model.layers.0.mlp.gate.weight": ((4, 256), None),
    "model.layers.0.mlp.experts.down_proj.weight": ((3, 5, 256), "Q4_K"),
    "model.layers.0.mlp.experts.down_proj_bias": ((3, 256), None),
}


def formats(tensors):
    return {name: getattr(tensor, "format", None) for name, tensor in tensors.items()}


def by_gguf(values, format):
    return Blocks(format, gguf.quants.quantize(values.float().numpy(), gguf.GGMLQuantizationType[format]))


@pytest.fixture
def saved(tmp_path):
    tensors = {name: randn(*shape, dtype=torch.bfloat16, seed=len(name)) for name, (shape, _) in TENSORS.items()}
    return write_safetensors(tmp_path / "m.safetensors", tensors), tensors


def test_a_name_packs_the_matrices_of_layers(saved):
    path, tensors = saved
    weights = gpuload.load(path, "cpu", quantize="Q4_K")
    assert formats(weights) == {name: format for name, (_, format) in TENSORS.items()}
    assert_same(weights.dense(), {name: tensors[name] for name in weights.dense()})


@pytest.mark.parametrize("call", [gpuload.load, gpuload.stream])
def test_slabs_make_up_the_whole_from_the_stored_values(call, saved, device, monkeypatch):
    monkeypatch.setattr(quantizing, "SLAB_VALUES", 600)  # less than an expert
    path, tensors = saved
    weights = dict(call(path, device, torch.float16, quantize="Q4_0"))
    packed = {name: weight for name, weight in weights.items() if isinstance(weight, QuantTensor)}
    assert len(weights) == len(tensors) and len(packed) == 3
    for name, weight in packed.items():
        assert (weight.dtype, weight.device) == (torch.float16, device)
        assert_same(weight.parts["blocks"], torch.from_numpy(by_gguf(tensors[name], "Q4_0").data))


def test_a_function_chooses_and_stored_blocks_stay(tmp_path):
    stored = Blocks.random("Q5_0", 2, 32)
    path = write_gguf(tmp_path / "m.gguf", {"a": randn(2, 32), "b": randn(3, 32), "c": stored, "d": randn(32)})
    weights = gpuload.load(path, "cpu", quantize=lambda name, tensor: None if tensor.shape[0] == 3 else "Q4_0")
    assert formats(weights) == {"a": "Q4_0", "b": None, "c": "Q5_0", "d": None}
    assert weights.report.tensors == 4
    with pytest.raises(ValueError, match="not 'q4'"):
        gpuload.load(path, "cpu", quantize=lambda *_: "q4")
    with pytest.raises(ValueError, match="not True"):
        gpuload.load(path, "cpu", quantize=True)


def test_a_value_that_is_not_finite_names_its_tensor(tmp_path, device):
    values = randn(4, 32)
    values[3, 3] = float("nan")
    path = write_safetensors(tmp_path / "m.safetensors", {"layers.0.fc1.weight": values})
    with pytest.raises(gpuload.CheckpointError, match=r"m\.safetensors.*layers\.0\.fc1\.weight cannot be quantized"):
        gpuload.load(path, device, quantize="Q8_0")


def test_the_fit_check_counts_packed_sizes(tmp_path, monkeypatch):
    path = write_safetensors(tmp_path / "m.safetensors", {"0.weight": torch.zeros(8192, 1024)})
    monkeypatch.setattr(quantizing, "working_bytes", lambda _: 0)
    monkeypatch.setattr(limits, "host_free_bytes", lambda: 16 << 20)
    with pytest.raises(MemoryError):
        gpuload.load(path, "cpu")
    assert gpuload.load(path, "cpu", quantize="Q8_0").nbytes == 8192 * 32 * 34
    monkeypatch.setattr(limits, "host_free_bytes", lambda: 6 << 20)
    with pytest.raises(MemoryError, match=r"need 8\.91 MB"):
        gpuload.load(path, "cpu", quantize="Q8_0")


@pytest.mark.parametrize("in_memory", [False, True])
def test_load_into_packs_and_refreshes_in_place(in_memory, tmp_path, device):
    module = nn.Sequential(nn.Embedding(4, 32), nn.Linear(32, 4)).to(device)
    held = []
    for seed in range(2):
        tensors = {name: randn(*tensor.shape, seed=seed) for name, tensor in module.state_dict().items()}
        source = tensors if in_memory else write_safetensors(tmp_path / f"{seed}.safetensors", tensors)
        gpuload.load_into(module, source, quantize="Q8_0")
        assert_same(module.state_dict(), tensors | {"1.weight": by_gguf(tensors["1.weight"], "Q8_0").values})
        held.append(module[1].weight)
    assert held[0] is held[1]
    with pytest.warns(UserWarning, match=r"1\.weight.* were packed, but load dense"):
        gpuload.load_into(module, source)
    assert_same(module.state_dict(), tensors)


def test_a_mixture_is_packed_with_its_fused_experts(converted, device):
    case = converted("mixtral")
    model = gpuload.from_pretrained(case.hf, device=device, quantize="Q8_0")
    expected = gpuload.from_pretrained(case.hf, device="cpu")
    packed = [name for name, format in formats(model.state_dict()).items() if format]
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in packed} == {
        *("q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj")
    }
    for name in packed:
        weight = expected.get_parameter(name)
        weight.data = by_gguf(weight.data, "Q8_0").values
    assert_same(model.state_dict(), expected.state_dict())
    torch.testing.assert_close(logits(model), logits(expected), atol=1e-4, rtol=1e-4)


def test_the_command_takes_a_format(tmp_path, capsys):
    path = write_safetensors(tmp_path / "m.safetensors", {"0.weight": randn(4, 32)})
    assert main(["load", str(path), "--device", "cpu", "--quantize", "Q4_0"]) == 0
    assert "1 tensors, 512 B read, 72 B on cpu" in capsys.readouterr().out
