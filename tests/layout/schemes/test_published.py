"""Forms whose packers do not run on a CPU, built here as their sources write them, and what may lie beside a weight."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import gpuload
from files import assert_same, randn, raw_gguf, write_json, write_safetensors
from gpuload.benchmarks.synthetic_blocks import random_blocks, reference_values
from gpuload.cli.main import main
from gpuload.formats import GGUF_TYPES

E4M3, E5M2, F32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float32
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}


def integers(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


def text(content):
    return torch.tensor(list(json.dumps(content).encode()), dtype=torch.uint8)


def fp4(rows, columns):
    codes = integers(16, rows, columns)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), E2M1[codes]


def powers(*shape):
    """E8M0 bytes, and their values."""
    exponents = integers(9, *shape) - 5
    return (exponents + 127).byte(), 2.0**exponents


def awq(layer, rows, columns):
    codes, scales = integers(16, columns, rows), randn(columns // 32, rows).half() / 64

    def packed(fields):
        return sum(fields[:, column::8] << 4 * i for i, column in enumerate((0, 2, 4, 6, 1, 3, 5, 7))).int()

    parts = {"qweight": packed(codes), "qzeros": packed(torch.full(scales.shape, 7)), "scales": scales}
    weight = ((codes - 7) * scales.float().repeat_interleave(32, 0)).T
    return {f"{layer}.{last}": part for last, part in parts.items()}, weight


# Each form gives its stored tensors, its quantization_config, and the weights that they mean.


def awq_with_a_scaled_activation():
    stored, weight = awq("mlp.dense_4h_to_h", 48, 64)
    before, unscaled = awq("mlp.dense_h_to_4h", 64, 64)
    divisor = randn(64).abs().half() + 0.5
    expected = {"mlp.dense_4h_to_h.weight": weight / divisor.float(), "mlp.dense_h_to_4h.weight": unscaled}
    return stored | before | {"mlp.act.scales": divisor}, AWQ, expected


def deepseek_v4():
    (codes, values), (stored_scales, scales) = fp4(16, 64), powers(16, 2)
    eight = randn(16, 64, dtype=E4M3)
    stored = {"w1.weight": codes.view(torch.int8), "w1.scale": stored_scales.view(torch.float8_e8m0fnu)}
    stored |= {"wq.weight": eight, "wq.scale": stored["w1.scale"][:1, :1].clone()}
    expected = {"w1.weight": values * scales.repeat_interleave(32, 1), "wq.weight": eight.float() * scales[0, 0]}
    return stored, {"quant_method": "fp8", "weight_block_size": [128, 128]}, expected


def mxfp8():
    codes, (stored_scales, scales) = randn(16, 64, dtype=E4M3), powers(16, 2)
    stored = {"l.weight": codes, "l.weight_scale_inv": stored_scales}
    return stored, {"quant_method": "mxfp8"}, {"l.weight": codes.float() * scales.repeat_interleave(32, 1)}


def fbgemm():
    codes, scales = randn(16, 16, dtype=E4M3), randn(16, 1)
    experts, by_output = randn(2, 16, 16, dtype=E4M3), randn(2, 1, 16)  # square, so only values tell the sides apart
    stored = {"l.weight": codes, "l.weight_scale": scales}
    stored |= {"experts.gate_up_proj": experts, "experts.gate_up_proj_scale": by_output}
    stored |= {"experts.down_proj": experts.clone(), "experts.down_proj_scale": by_output.mT.clone()}
    expected = dict.fromkeys(["experts.gate_up_proj", "experts.down_proj"], experts.float() * by_output)
    return stored, {"quant_method": "fbgemm_fp8"}, expected | {"l.weight": codes.float() * scales}


def modelopt_mixed_with_no_method():
    eight, (codes, values), blocks = randn(16, 64, dtype=E4M3), fp4(16, 64), randn(16, 4, dtype=E4M3)
    stored = {"q.weight": eight, "q.weight_scale": torch.tensor(0.3)}
    stored |= {"mlp.up.weight": codes, "mlp.up.weight_scale": blocks, "mlp.up.weight_scale_2": torch.tensor(0.7)}
    stored |= {"mlp.up.pre_quant_scale": randn(64)}
    layers = {"q": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "NVFP4_AWQ", "group_size": 16}}
    up = values * (blocks.float() * 0.7).repeat_interleave(16, 1) * randn(64)
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    return stored, settings, {"q.weight": eight.float() * 0.3, "mlp.up.weight": up}


def modelopt_llama_4():
    codes = randn(3, 16, 32, dtype=E4M3)
    stored = {"experts.down_proj": codes, "experts.down_proj_weight_scale": torch.tensor(0.3)}
    return stored, {"quant_method": "modelopt", "quant_algo": "FP8"}, {"experts.down_proj": codes.float() * 0.3}


def modelopt_experts_by_output_and_by_input():
    gate_up, down, scales = randn(3, 16, 32, dtype=E4M3), randn(3, 32, 16, dtype=E4M3), randn(3, 32)
    stored = {"experts.gate_up_proj": gate_up, "experts.gate_up_proj_weight_scale": scales}
    stored |= {"experts.down_proj": down, "experts.down_proj_weight_scale": scales.clone()}
    expected = {"experts.gate_up_proj": gate_up.float() * scales[:, None, :]}
    expected["experts.down_proj"] = down.float() * scales[:, :, None]
    return stored, {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, expected


def comfy_marked():
    codes = randn(16, 32, dtype=E5M2)
    stored = {"unet.scaled_fp8": torch.zeros(2).to(E5M2), "unet.a.weight": codes, "unet.a.scale_weight": randn(1)}
    stored |= {"unet.kept.weight": randn(4, 4), "unet.kept.scale_weight": torch.ones(1)}
    return stored, None, {"unet.a.weight": codes.float() * randn(1), "unet.kept.weight": randn(4, 4)}


def comfy_described():
    eight, whole = randn(16, 32, dtype=E4M3), (integers(256, 16, 32) - 128).char()
    stored = {"a.weight": eight, "a.weight_scale": randn(), "a.comfy_quant": text({"format": "float8_e4m3fn"})}
    stored |= {"b.weight": whole, "b.weight_scale": randn(16, 1), "b.comfy_quant": text({"format": "int8_tensorwise"})}
    return stored, None, {"a.weight": eight.float() * randn(), "b.weight": whole * randn(16, 1)}


FORMS = [
    *(awq_with_a_scaled_activation, deepseek_v4, mxfp8, fbgemm),
    *(modelopt_mixed_with_no_method, modelopt_llama_4, modelopt_experts_by_output_and_by_input),
    *(comfy_marked, comfy_described),
]


def written(folder, stored, settings):
    return write_safetensors(folder / "model.safetensors", stored, settings and {"quantization_config": settings})


@pytest.mark.parametrize("form", FORMS)
def test_decoded_at_load_or_later(form, tmp_path, device, backend):
    stored, settings, expected = form()
    file = written(tmp_path, stored, settings)
    assert_same(gpuload.load(file, device, F32, backend=backend), expected)
    packed = gpuload.load(file, device, F32, dequantize=False)
    later = {name: gpuload.dequantize(weight, backend=backend) for name, weight in packed.quantized().items()}
    assert later and packed.keys() - later.keys() <= {"unet.kept.weight"}
    assert_same(dict(packed) | later, expected)


def module_for(weights):
    """An empty parameter under each name."""
    root = torch.nn.Module()
    for name, weight in weights.items():
        *path, attribute = name.split(".")
        owner = root
        for child in path:
            if not hasattr(owner, child):
                owner.add_module(child, torch.nn.Module())
            owner = getattr(owner, child)
        owner.register_parameter(attribute, torch.nn.Parameter(torch.zeros_like(weight)))
    return root


@pytest.mark.parametrize("form", FORMS)
def test_a_module_takes_it_and_it_converts(form, tmp_path, device):
    stored, settings, expected = form()
    config = {"model_type": "unknown", "dtype": "float32", "quantization_config": settings}
    source = write_safetensors(tmp_path / "source/model.safetensors", stored, config).parent
    module = module_for(expected).to(device)
    gpuload.load_into(module, source)
    assert_same(module.state_dict(), expected)
    assert main(["convert", str(source), str(tmp_path / "out")]) == 0
    assert_same(load_file(tmp_path / "out/model.safetensors"), expected)


@pytest.mark.parametrize(("in_file", "in_module"), [("model.diffusion_model.", ""), ("", "model.diffusion_model.")])
def test_a_diffusion_model_gains_or_loses_its_prefix(in_file, in_module, tmp_path):
    stored, _, expected = comfy_described()
    file = written(tmp_path, {in_file + name: tensor for name, tensor in stored.items()}, None)
    expected = {in_module + name: weight for name, weight in expected.items()}
    module = module_for(expected)
    gpuload.load_into(module, file)
    assert_same(module.state_dict(), expected)


def test_a_module_whose_name_extends_a_quantized_one_is_not_beside_it(tmp_path):
    codes, norm = randn(4, 8, dtype=E4M3), {"q_proj_norm.weight": randn(4)}
    stored = {"q_proj.weight": codes, "q_proj.weight_scale": randn(), **norm}
    weights = gpuload.load(written(tmp_path, stored, {"quant_method": "fp8"}), "cpu", F32)
    assert_same(weights, {"q_proj.weight": codes.float() * randn(), **norm})


@pytest.mark.parametrize("form", FORMS)
def test_stored_names_cast_no_part(form, tmp_path):
    stored, settings, _ = form()
    raw = gpuload.load(written(tmp_path, stored, settings), "cpu", torch.float64, names="stored")
    assert_same(raw, {name: part.double() if ".kept." in name else part for name, part in stored.items()})


def test_an_activation_divisor_follows_the_columns(tmp_path, device, backend, monkeypatch):
    stored, settings, expected = awq_with_a_scaled_activation()
    name = "mlp.dense_4h_to_h.weight"
    checkpoint = gpuload.open(written(tmp_path, stored, settings)).select(name)
    half = gpuload.load(checkpoint.shard({name: 1}, rank=1, world_size=2), device, F32, backend=backend)
    assert_same(half[name], expected[name][:, 32:])
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", "512")
    assert_same(gpuload.load(checkpoint, device, F32, backend=backend)[name], expected[name])


def test_a_model_with_a_scaled_activation_runs_and_converts(tmp_path):
    config = transformers.FalconConfig(vocab_size=32, hidden_size=16, num_attention_heads=2, num_hidden_layers=1)
    dense = {name: tensor.detach() for name, tensor in transformers.FalconForCausalLM(config).named_parameters()}
    mlp = "transformer.h.0.mlp"
    parts, weight = awq(f"{mlp}.dense_4h_to_h", 16, 64)
    divisor = randn(64).abs() + 0.5
    stored = dense | parts | {f"{mlp}.act.scales": divisor}
    del stored[f"{mlp}.dense_4h_to_h.weight"]
    dense[f"{mlp}.dense_4h_to_h.weight"] = weight / divisor
    settings = config.to_dict() | {"dtype": "float32", "quantization_config": AWQ}
    source = write_safetensors(tmp_path / "awq/model.safetensors", stored, settings).parent
    for dequantize in True, False:
        model = gpuload.from_pretrained(source, device="cpu", dequantize=dequantize)
        assert_same(dict(model.named_parameters()), dense)
    assert main(["convert", str(source), str(tmp_path / "out")]) == 0
    assert_same(load_file(tmp_path / "out/model.safetensors"), dense)


@pytest.mark.parametrize("listed_as", ["model.diffusion_model.a", "a"])
def test_comfy_layers_in_the_metadata(listed_as, tmp_path):
    codes, layer = randn(4, 8, dtype=E4M3), "model.diffusion_model.a"
    metadata = {"_quantization_metadata": json.dumps({"layers": {listed_as: {"format": "float8_e4m3fn"}}})}
    save_file({f"{layer}.weight": codes, f"{layer}.weight_scale": randn()}, tmp_path / "m.safetensors", metadata)
    assert_same(gpuload.load(tmp_path, "cpu", F32), {f"{layer}.weight": codes.float() * randn()})


def test_nvfp4_that_may_be_swizzled_is_refused(tmp_path):
    stored, settings, _ = modelopt_mixed_with_no_method()
    write_json(tmp_path / "config.json", {"quantization_config": settings})
    save_file(stored, tmp_path / "m.safetensors", {"quantization_config": json.dumps(settings)})
    with pytest.raises(gpuload.CheckpointError, match=r"mlp\.up\.weight'.*swizzled"):
        gpuload.open(tmp_path)


HARMLESS = ["activation_scale", "input_scale", "input_scale_ub", "qscale_act", "output_scale", "k_scale", "k_bias"]


def test_a_module_passes_over_the_scales_of_activations_and_caches(tmp_path):
    codes = randn(4, 8, dtype=E4M3)
    stored = {"k_proj.weight": codes, "k_proj.weight_scale_inv": randn(), "kv_scale": randn()}
    stored |= {f"k_proj.{last}": randn() for last in HARMLESS}
    module = torch.nn.ModuleDict({"k_proj": torch.nn.Linear(8, 4, bias=False)})
    gpuload.load_into(module, written(tmp_path, stored, {"quant_method": "fp8"}))
    assert_same(module.state_dict(), {"k_proj.weight": codes.float() * randn()})


def bitsandbytes(**changes):
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [4, 32]} | changes
    parts = {"": integers(256, 64, 1).byte(), ".absmax": randn(2), ".quant_map": randn(16)}
    parts[".quant_state.bitsandbytes__nf4"] = text(state)
    return {f"l.weight{last}": part for last, part in parts.items()}, {"quant_method": "bitsandbytes"}


def changed(form, *removed, config=None, **added):
    stored, settings, *_ = form()
    kept = {name: tensor for name, tensor in stored.items() if name not in removed}
    return kept | added, settings and settings | (config or {})


MARLIN = {"l.B": integers(9, 4, 32).int(), "l.s": randn(1, 16).half()}
MLX = {"l.weight": integers(9, 4, 8).to(torch.uint32), "l.scales": randn(4, 1).half(), "l.biases": randn(4, 1).half()}
ROUNDED = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
ALL_NVFP4 = {"quant_algo": "NVFP4", "quantized_layers": {}}
SQUARE_EXPERTS = {"experts.down_proj": randn(3, 16, 16, dtype=E4M3), "experts.down_proj_weight_scale": randn(3, 16)}
BARE_WITH_A_STRANGER = {"w1": randn(2, 4, 32, dtype=E4M3), "w1_scale": randn(2, 4, 1), "w1_smooth": randn(2, 32)}
REFUSALS = {
    r"l\.B'.*Marlin": (MARLIN, None),
    r"l\.B': it is in Marlin": (MARLIN, {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}),
    r"l\.scales'.*MLX": (MLX, None),
    r"l\.SCB'.*8-bit": ({"l.weight": integers(9, 4, 4).char(), "l.SCB": randn(4)}, {"load_in_8bit": True}),
    r"l\.svdquant_lora_a'.*how it changes": changed(mxfp8, **{"l.svdquant_lora_a": randn(2, 64)}),
    r"l\.lora_A\.weight'.*how it changes": changed(mxfp8, **{"l.lora_A.weight": randn(2, 64)}),
    r"down_proj_smooth'.*how it changes": changed(fbgemm, **{"experts.down_proj_smooth": randn(2, 16)}),
    r"l\.pre_quant_scale'": changed(mxfp8, **{"l.pre_quant_scale": randn(64)}),
    r"other\.act\.scales'": changed(awq_with_a_scaled_activation, **{"other.act.scales": randn(64)}),
    r"act\.scales'.*should be \[64\]": changed(awq_with_a_scaled_activation, **{"mlp.act.scales": randn(16)}),
    "rotations": changed(awq_with_a_scaled_activation, config=ROUNDED | {"rotation_config": {"block_size": 32}}),
    "packing_format='mlx'": changed(awq_with_a_scaled_activation, config=ROUNDED | {"packing_format": "mlx"}),
    "are not quant_algo='nvfp4'": changed(modelopt_mixed_with_no_method, config=ALL_NVFP4),
    "nor plainly for one side": changed(modelopt_llama_4, **SQUARE_EXPERTS),
    r"w1_smooth'.*how it changes": changed(mxfp8, **BARE_WITH_A_STRANGER),
    "no quantization_config": changed(comfy_marked, "unet.scaled_fp8"),
    "scale_weight is not 1": changed(comfy_marked, **{"unet.kept.scale_weight": randn(1)}),
    "format='nvfp4'": changed(comfy_described, **{"a.comfy_quant": text({"format": "nvfp4"})}),
    "convrot": changed(comfy_described, **{"b.comfy_quant": text({"format": "int8_tensorwise", "convrot": True})}),
    "far too many": changed(comfy_described, **{"a.comfy_quant": text([0] * 30000)}),
    "malformed": changed(comfy_described, **{"a.comfy_quant": torch.ones(3).byte()}),
    "not the codes of 1099511627776 x 32": bitsandbytes(shape=[2**40, 32]),
    "end inside a byte": bitsandbytes(shape=[128, 1]),
    "blocksize=3": bitsandbytes(blocksize=3),
    r"absmax'.*should be \[4\]": bitsandbytes(blocksize=32),
    "nested_quant_map' is missing": bitsandbytes(nested_offset=0.5, nested_blocksize=256, nested_dtype="float32"),
    "not those of the method bitsandbytes": changed(bitsandbytes, "l.weight.quant_state.bitsandbytes__nf4"),
    "method bitnet": ({"l.weight": randn(4, 4)}, {"quant_method": "bitnet"}),  # it rounds dense weights as it runs
}


@pytest.mark.parametrize("message", REFUSALS, ids=range(len(REFUSALS)))
def test_refusals_offer_the_stored_tensors(message, tmp_path):
    stored, settings = REFUSALS[message]
    file = written(tmp_path, stored, settings)
    with pytest.raises(gpuload.CheckpointError, match=f"{message}.*names='stored'"):
        gpuload.open(file)
    assert_same(gpuload.load(file, "cpu", names="stored"), stored)


@pytest.mark.parametrize("stored", [MARLIN, MLX])
def test_the_parts_of_formats_that_are_refused_are_not_cast_either(stored, tmp_path):
    assert_same(gpuload.load(written(tmp_path, stored, None), "cpu", F32, names="stored"), stored)


def test_mlx_is_named_by_its_configuration_too(tmp_path):
    settings = {"group_size": 64, "bits": 4}
    write_safetensors(tmp_path / "m.safetensors", MLX, {"quantization": settings, "quantization_config": settings})
    with pytest.raises(gpuload.CheckpointError, match="MLX's quantized format"):
        gpuload.open(tmp_path)


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq", "auto-round", "modelopt", "fp8", "hqq"])
def test_a_stale_configuration_over_dense_weights(method, tmp_path):
    stored = {"l.weight": randn(4, 4).bfloat16(), "position_ids": torch.arange(4)[None]}
    assert_same(gpuload.load(written(tmp_path, stored, {"quant_method": method}), "cpu"), stored)


@pytest.mark.parametrize("kind", [41, 42])
def test_ggml_types_that_are_newer_than_the_gguf_package(kind, tmp_path, device, backend):
    format = GGUF_TYPES[kind]
    blocks = random_blocks(format.name, 6)
    (tmp_path / "m.gguf").write_bytes(raw_gguf([("w", [2 * format.block, 3], kind, 0)], data=blocks.tobytes()))
    expected = {"w": torch.from_numpy(reference_values(format.name, blocks)).view(3, -1).bfloat16()}
    for dequantize in True, False:
        assert_same(gpuload.load(tmp_path, device, dequantize=dequantize, backend=backend), expected)
