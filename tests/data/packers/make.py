"""Have each format's own library quantize a tiny Llama, save it, and decode it. Rewrites the folders beside this file.

Each keeps a few layers as they were saved, and in `expected.json` a digest of what the library decodes them to. It
needs bitsandbytes, auto-round, nvidia-modelopt, compressed-tensors, torchao and amd-quark, and runs on a CPU.
"""

import hashlib
import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

HERE = Path(__file__).parent
DOWN, UP, K = (f"model.layers.0.{name}" for name in ("mlp.down_proj", "mlp.up_proj", "self_attn.k_proj"))
EXPERTS = [f"model.layers.0.feed_forward.experts.{name}" for name in ("gate_up_proj", "down_proj")]


def llama(hidden=128, intermediate=256):
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, **heads, architectures=["LlamaForCausalLM"])
    return transformers.LlamaForCausalLM(config).eval()


def llama4():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 48, "vocab_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    config = transformers.Llama4TextConfig(**sizes, **heads, num_local_experts=3, architectures=["Llama4ForCausalLM"])
    return transformers.Llama4ForCausalLM(config).eval()


def read(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file), json.loads((Path(folder) / "config.json").read_text())["quantization_config"]


def keep(case, library, stored, settings, weights):
    folder = HERE / case
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    kept = {name: tensor.contiguous() for name, tensor in stored.items() if name.startswith(tuple(weights))}
    save_file(kept, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}, indent=1) + "\n")
    expected = {}
    for layer, weight in weights.items():
        values = weight.detach().float().contiguous() + 0.0  # libraries differ on the sign of zero
        digest = hashlib.sha256(values.numpy().tobytes()).hexdigest()
        name = layer if layer in EXPERTS else f"{layer}.weight"
        expected[name] = {"dtype": str(weight.dtype).removeprefix("torch."), "sha256": digest}
    record = {"library": f"{library} {version(library)}", "weights": expected}
    (folder / "expected.json").write_text(json.dumps(record, indent=1) + "\n")


def by_bitsandbytes(case, scratch, sizes, **options):
    from bitsandbytes.functional import dequantize_4bit

    llama(*sizes).save_pretrained(scratch / "dense")
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    model = transformers.LlamaForCausalLM.from_pretrained(scratch / "dense", quantization_config=settings)
    model.save_pretrained(scratch / case)
    packed = {layer: model.get_submodule(layer).weight for layer in (DOWN, UP)}
    weights = {layer: dequantize_4bit(weight.data, weight.quant_state) for layer, weight in packed.items()}
    keep(case, "bitsandbytes", *read(scratch / case), weights)


def by_auto_round_in_blocks(case, scratch):
    """AutoRound leaves the reading of block FP8 to others, so this takes transformers' decoder."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    rounder = rounder_of(scheme="FP8_BLOCK")
    rounder.quantize()  # `quantize_and_save` cannot name a folder for this scheme
    rounder.save_quantized(str(scratch / case), format="auto_round")
    stored, settings = read(scratch / case)
    parts = (stored[f"{DOWN}.weight"], stored[f"{DOWN}.weight_scale_inv"].float())
    keep(case, "auto-round", stored, settings, {DOWN: Fp8Dequantize(None)._dequantize_one(*parts, torch.float32)})


def rounder_of(**options):
    from auto_round import AutoRound

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    return AutoRound(llama(), tokenizer, iters=0, disable_opt_rtn=True, **options)


def rounded_once(module, stored, layer):
    """AutoRound's readers of FP8 and NVFP4 round more than once, so they only confirm the exact values."""
    theirs = module.dequant_weight_online().float()
    scale = stored[f"{layer}.weight_scale"]
    if scale.dtype == torch.uint8:
        return theirs
    if scale.dtype == torch.float32:
        exact = stored[f"{layer}.weight"].float() * scale[:, None]
    else:
        scale = scale.float() / stored[f"{layer}.weight_global_scale"]
        exact = module.unpack_data(module.weight_packed).float() * scale.repeat_interleave(16, 1)
    torch.testing.assert_close(exact, theirs, rtol=2**-7, atol=0)
    return exact


def by_auto_round(case, scratch, format, layers=(DOWN,), **options):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    packed, folder = rounder_of(**options).quantize_and_save(str(scratch / case), format=format)
    stored, settings = read(folder)
    weights = {}
    for layer in layers:
        if "awq" in settings.get("packing_format", settings["quant_method"]):
            parts = [stored[f"{layer}.{last}"] for last in ("qweight", "qzeros", "scales")]
            weights[layer] = dequantize_gemm(*parts, settings["bits"], settings["group_size"]).T
        elif f"{layer}.qweight" in stored:
            written = packed.get_submodule(layer)
            sizes = (written.bits, written.group_size, written.infeatures, written.outfeatures)
            module = type(written)(*sizes, bias=False)
            module.load_state_dict({last: stored[f"{layer}.{last}"] for last in module.state_dict()})
            weights[layer] = module(torch.eye(module.infeatures, dtype=torch.float16)).T
        else:
            module = transformers.LlamaForCausalLM.from_pretrained(folder).get_submodule(layer)
            weights[layer] = rounded_once(module, stored, layer)
    keep(case, "auto-round", stored, settings, weights)


def modelopt_weight(kind, parts, dense):
    from modelopt.torch.quantization import ggml, qtensor

    if kind == "IQ2_XS":
        return ggml.dequantize_iq2_xs(parts["weight"], torch.tensor(dense.shape), dtype=torch.float32)
    codes, scale = parts["weight"], parts["weight_scale"]
    if kind == "INT4":  # ModelOpt has no reader for this, so these are the steps of its writer
        scale = scale.repeat_interleave(128, 1)
        return (dense / scale).round().clamp(-8, 7) * scale
    if kind == "ROWS":
        return codes.float() * scale.reshape(-1, 1)
    size = dense.shape[1] // scale.shape[-1] if scale.dim() == 2 else None
    tensor = getattr(qtensor, f"{kind}QTensor")(dense.shape, torch.float32, codes)
    if kind == "FP8":
        grid = scale.reshape(-(-len(dense) // 128), -1)
        return tensor.dequantize(torch.float32, scale=grid, block_sizes={-1: 128, -2: 128})
    extra = {"double_scale": parts["weight_scale_2"]} if kind == "NVFP4" else {}
    return tensor.dequantize(torch.float32, scale=scale, block_sizes={-1: size}, **extra)


def by_modelopt(case, scratch, recipe, kind, layers=(DOWN,)):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    model = llama()
    settings = getattr(quantization, f"{recipe}_CFG") if isinstance(recipe, str) else recipe
    quantization.quantize(model, settings, lambda model: model(torch.arange(24)[None]))
    dense = {layer: model.get_submodule(layer).weight.clone() for layer in layers}
    export_hf_checkpoint(model, export_dir=scratch / case)
    stored, settings = read(scratch / case)
    weights = {}
    for layer in layers:
        parts = {name.removeprefix(f"{layer}."): tensor for name, tensor in stored.items()}
        weights[layer] = modelopt_weight(kind, parts, dense[layer]) * parts.get("pre_quant_scale", 1)
    keep(case, "nvidia-modelopt", stored, settings, weights)


def by_modelopt_as_experts(case, scratch, recipe):
    """Llama 4's experts are [experts, in, out]. ModelOpt's decoders take one [out, in] at a time."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    model = llama4()
    quantization.quantize(model, getattr(quantization, f"{recipe}_CFG"), lambda model: model(torch.arange(24)[None]))
    dense = {name: model.get_parameter(name).clone() for name in EXPERTS}
    export_hf_checkpoint(model, export_dir=scratch / case)
    stored, settings = read(scratch / case)
    weights = {}
    for name in EXPERTS:
        matrices = []
        for codes, scale, original in zip(stored[name], stored[f"{name}_weight_scale"], dense[name], strict=True):
            parts = {"weight": codes.T.contiguous(), "weight_scale": scale.t().contiguous()}
            parts["weight_scale_2"] = stored.get(f"{name}_weight_scale_2")
            kind = "NVFP4" if codes.dtype == torch.uint8 else "ROWS"
            matrices.append(modelopt_weight(kind, parts, original.T).T)
        weights[name] = torch.stack(matrices)
        assert (weights[name] - dense[name]).norm() < 0.15 * dense[name].norm()
    keep(case, "nvidia-modelopt", stored, settings, weights)


def by_compressed_tensors(case, preset, format, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"]).model_copy(deep=True)
    scheme.weights = scheme.weights.model_copy(update=changes)
    weight = llama(64).get_submodule(DOWN).weight.bfloat16()
    groups = weight.unflatten(1, (-1, scheme.weights.group_size))
    state = {"weight": weight}
    if preset.startswith("NV"):
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    limits = (groups.amin(-1), groups.amax(-1))
    state["weight_scale"], zeros = calculate_qparams(*limits, scheme.weights, state.get("weight_global_scale"))
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = zeros
    compressor = BaseCompressor.get_value_from_registry(format)
    packed = compressor.compress(state, scheme)
    group = json.loads(scheme.model_dump_json())
    settings = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}
    stored = {f"{DOWN}.{last}": tensor for last, tensor in packed.items()}
    keep(case, "compressed-tensors", stored, settings, {DOWN: compressor.decompress(packed, scheme)["weight"]})


def by_torchao(case, scratch, settings):
    model = llama(32, 64).bfloat16()
    model.save_pretrained(scratch / "dense")
    quantization = transformers.TorchAoConfig(settings)
    model = transformers.LlamaForCausalLM.from_pretrained(scratch / "dense", quantization_config=quantization)
    model.save_pretrained(scratch / case)
    keep(case, "torchao", *read(scratch / case), {DOWN: model.get_submodule(DOWN).weight.dequantize()})


def by_quark(case, scratch, weight):
    """`weight` is its specification. The reference is Quark's own decoder, on the checkpoint that it reads back."""
    from quark.torch import ModelQuantizer, export_safetensors, import_model_from_safetensors
    from quark.torch.quantization.config.config import QConfig, QLayerConfig

    settings = QConfig(global_quant_config=QLayerConfig(weight=weight.to_quantization_spec()), exclude=["lm_head"])
    quantizer = ModelQuantizer(settings)
    model = quantizer.freeze(quantizer.quantize_model(llama(32, 64)))
    export_safetensors(
        model, scratch / case, custom_mode="quark", weight_format="real_quantized", pack_method="reorder"
    )
    layer = import_model_from_safetensors(llama(32, 64), str(scratch / case)).get_submodule(DOWN)
    keep(case, "amd-quark", *read(scratch / case), {DOWN: layer.weight_quantizer(layer.weight.data).float()})


def torchao_cases(scratch):
    from torchao import quantization as ao

    by_torchao("torchao_fp8_rows", scratch, ao.Float8WeightOnlyConfig())
    by_torchao("torchao_int8_rows", scratch, ao.Int8WeightOnlyConfig(version=2))
    asymmetric = {"granularity": ao.PerGroup(16), "mapping_type": ao.MappingType.ASYMMETRIC}
    by_torchao("torchao_int4_groups", scratch, ao.IntxWeightOnlyConfig(torch.int4, **asymmetric))


def quark_cases(scratch):
    from quark.torch.quantization.config import config as quark

    static = {"is_dynamic": False}
    by_quark("quark_fp8", scratch, quark.FP8E4M3PerTensorSpec(**static))
    by_quark("quark_fp8_rows", scratch, quark.FP8E4M3PerChannelSpec(ch_axis=0, **static))
    by_quark("quark_int8_rows", scratch, quark.Int8PerChannelSpec(ch_axis=0, symmetric=False, **static))
    by_quark("quark_int8_groups", scratch, quark.Int8PerGroupSpec(ch_axis=1, group_size=16, symmetric=False, **static))
    by_quark("quark_uint4", scratch, quark.Uint4PerGroupSpec(ch_axis=1, group_size=16, **static))
    by_quark("quark_mxfp4", scratch, quark.OCP_MXFP4Spec(ch_axis=-1, **static))


def narrow_integer_cases(scratch):
    by_compressed_tensors("ct_int2", "W4A16", "pack-quantized", num_bits=2)
    by_compressed_tensors("ct_int3_asymmetric", "W4A16_ASYM", "pack-quantized", num_bits=3)
    by_compressed_tensors("ct_int6_asymmetric", "W4A16_ASYM", "pack-quantized", num_bits=6)


def main(scratch):
    narrow_integer_cases(scratch)
    torchao_cases(scratch)
    quark_cases(scratch)
    by_compressed_tensors("ct_nvfp4", "NVFP4A16", "nvfp4-pack-quantized")
    by_compressed_tensors("ct_mxfp8", "MXFP8A16", "mxfp8-quantized")

    nested = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    by_bitsandbytes("bnb_nf4_nested", scratch, (128, 256), **nested)
    by_bitsandbytes("bnb_nf4_nested_ragged", scratch, (100, 214), **nested)
    by_bitsandbytes("bnb_fp4_in_bfloat16", scratch, (64, 128), bnb_4bit_quant_storage="bfloat16")

    mixed = {"k_proj": {"bits": 8}, UP: {"bits": 2, "group_size": 64}}
    by_auto_round("auto_round_mixed", scratch, "auto_round", (DOWN, UP, K), group_size=32, layer_config=mixed)
    by_auto_round("auto_round_asymmetric", scratch, "auto_round", scheme="W3A16", sym=False)
    by_auto_round("auto_round_awq", scratch, "auto_round", sym=False)
    by_auto_round("auto_round_mxfp4", scratch, "auto_round", scheme="MXFP4")
    by_auto_round("auto_round_mxfp8", scratch, "auto_round", [K], scheme="MXFP8")
    text = [torch.arange(32)[None]]
    calibration = {"dataset": text, "nsamples": 1, "seqlen": 32, "batch_size": 1}
    by_auto_round("auto_round_nvfp4", scratch, "auto_round", [K], scheme="NVFP4", **calibration)
    by_auto_round("auto_round_fp8", scratch, "auto_round", [K], scheme="FP8_STATIC", **calibration)
    by_auto_round_in_blocks("auto_round_fp8_blocks", scratch)
    by_auto_round("gptq_v1_asymmetric", scratch, "auto_gptq", sym=False, group_size=32)
    by_auto_round("awq_symmetric", scratch, "auto_awq")

    by_modelopt("modelopt_fp8_rows", scratch, "FP8_PER_CHANNEL_PER_TOKEN", "ROWS", [K])
    by_modelopt("modelopt_fp8_blocks", scratch, "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "FP8", [DOWN, K])
    by_modelopt("modelopt_int8_smoothed", scratch, "INT8_SMOOTHQUANT", "ROWS")
    by_modelopt("modelopt_w4a8_awq", scratch, "W4A8_AWQ_BETA", "INT4")
    by_modelopt("modelopt_w4a8_nvfp4", scratch, "W4A8_NVFP4_FP8", "NVFP4", [K])
    by_modelopt("modelopt_mxfp4", scratch, "MXFP4_DEFAULT", "MXFP4", [K])
    by_modelopt("modelopt_mxfp8", scratch, "MXFP8_DEFAULT", "MXFP8", [K])
    by_modelopt_as_experts("modelopt_experts_nvfp4", scratch, "NVFP4_DEFAULT")
    by_modelopt_as_experts("modelopt_experts_fp8", scratch, "FP8_PER_CHANNEL_PER_TOKEN")
    ggml = {"num_bits": "iq2_xs", "block_sizes": {-1: 256}, "backend": "ggml"}
    quantizers = [{"quantizer_name": "*", "enable": False}, {"quantizer_name": "*down_proj.weight*", "cfg": ggml}]
    by_modelopt("modelopt_iq2_xs", scratch, {"quant_cfg": quantizers, "algorithm": None}, "IQ2_XS")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        main(Path(scratch))
