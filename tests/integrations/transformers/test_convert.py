"""`gpuload convert` writes a folder that works, and not only its weights."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import vocabularies
from files import assert_same, randn, write_json, write_safetensors
from gpuload.cli.main import main
from llama_cpp import logits
from servers import serving
from tiny_models import saved_router

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def convert(tmp_path, capsys):
    """Converts into `tmp_path / "out"`, and returns the warnings."""

    def run(source, *flags):
        status = main(["convert", str(source), str(tmp_path / "out"), *map(str, flags)])
        warnings = capsys.readouterr().err
        assert status == 0, warnings
        return warnings

    return run


@pytest.fixture
def gguf(converted, tmp_path):
    model = converted("llama")
    return model.write(tmp_path / "in/m.gguf", model.tensors, **vocabularies.chat_metadata())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def vocabulary(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).get_vocab()


@pytest.mark.parametrize("case", ["llama3", "mixtral", "gemma3", "gpt2", "dbrx"])
def test_convert_writes_a_folder_that_transformers_loads(case, converted, tmp_path):
    model = converted(case)
    command = ["convert", str(model.f32), str(tmp_path), *(["--config", str(model.hf)] if case == "dbrx" else [])]
    assert main([*command, "--shard-gb", "0.0002"]) == 0
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    assert_same(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model.model))
    assert main(command) == 1
    assert main([*command, "--overwrite"]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert_same(load_file(tmp_path / "model.safetensors"), model.saved)


def test_convert_checks_the_configuration_before_it_writes(converted, tmp_path, capsys):
    assert (
        main(["convert", str(converted("mistral").f32), str(tmp_path / "out"), "--config", str(converted("qwen2").hf)])
        == 1
    )
    assert "missing: model.layers.0.self_attn.q_proj.bias" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_pipeline_answers_from_a_converted_gguf(gguf, converted, convert, tmp_path):
    assert "warning" not in convert(gguf)
    pipeline = transformers.pipeline("text-generation", str(tmp_path / "out"), device="cpu")
    (answer,) = pipeline(CHAT, max_new_tokens=8, do_sample=False, return_tensors=True)

    tokens = vocabularies.chat_metadata()["tokenizer.ggml.tokens"]
    prompt = ["<|turn|>", *"▁user:▁Hello", "</s>", "<|turn|>", "▁a", *"ssistant:"]
    ids = transformers.BatchEncoding({"input_ids": [[tokens.index(token) for token in prompt]]}, tensor_type="pt")
    expected = converted("llama").model.generate(**ids, max_new_tokens=8, do_sample=False)
    assert answer["generated_token_ids"] == expected[0].tolist()


def test_the_tokenizer_of_config_comes_first_and_whole(gguf, converted, convert, tmp_path):
    original = shutil.copytree(converted("llama").hf, tmp_path / "original")
    convert(gguf, "--config", original)
    assert "<|turn|>" in vocabulary(tmp_path / "out")

    tokenizer, _ = vocabularies.wordpiece()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(original)
    (gguf.parent / "tokenizer.model").write_text("beside")
    convert(gguf, "--config", original / "config.json", "--overwrite")
    assert vocabulary(tmp_path / "out") == tokenizer.get_vocab()
    assert contents(tmp_path / "out").keys() == contents(original).keys()


def test_the_tokenizer_beside_a_gguf_is_copied_unless_it_is_another_models(gguf, convert, tmp_path):
    (gguf.parent / "chat_template.jinja").write_text("mended")
    convert(gguf)
    own = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert own.chat_template == "mended"

    own.add_tokens(["<extra>"])
    own.save_pretrained(gguf.parent)
    assert "warning" not in convert(gguf, "--overwrite")
    assert "<extra>" in vocabulary(tmp_path / "out")

    for kind in "wordpiece", "unigram":
        vocabularies.KINDS[kind]()[0].save_pretrained(gguf.parent)
        assert "is another model's" in convert(gguf, "--overwrite")
        assert len(vocabulary(tmp_path / "out")) == 96


def test_a_folder_left_without_a_tokenizer_says_so(converted, convert, tmp_path):
    model = converted("llama")
    unknown = vocabularies.chat_metadata() | {"tokenizer.ggml.model": "rwkv"}
    assert "'rwkv'" in convert(model.write(tmp_path / "in/m.gguf", model.tensors, **unknown))
    for source in model.f32, model.hf:
        warning = convert(source, "--overwrite")
        assert "holds no tokenizer" in warning and "--config" in warning
        assert_same(load_file(tmp_path / "out/model.safetensors"), model.saved)


def test_what_belongs_with_a_model_is_copied_and_leaves_with_it(convert, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    config = {"model_type": "custom", "auto_map": {"AutoModel": "modeling.Model"}, "transformers_weights": "old"}
    write_safetensors(source / "model.safetensors", {"w": randn(2)}, config | {"vision_config": {"dtype": "float16"}})
    write_safetensors(source / "2_Dense/model.safetensors", {"linear.weight": randn(2, 2)}, {"out_features": 2})
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    write_json(source / "modules.json", [{"path": path, "type": f"st.{kind}"} for path, kind in modules.items()])
    for name in (
        *("1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
        *("sentencepiece.bpe.model", "additional_chat_templates/tools.jinja", "generation_config.json"),
        *("video_preprocessor_config.json", "modeling.py"),
    ):
        write_json(source / name, {"name": name})
    expected = contents(source)
    for name in "README.md", "onnx/config.json", "onnx/tokenizer.json", "pytorch_model.bin":
        write_json(source / name, {})

    assert convert(source) == ""
    written = contents(out)
    assert json.loads(written.pop("config.json")) == {
        "model_type": "custom",
        "auto_map": config["auto_map"],
        "vision_config": {"dtype": "float32"},
        "dtype": "float32",
    }
    del written["model.safetensors"], expected["model.safetensors"], expected["config.json"]
    assert written == expected

    for name in "hf_quant_config.json", "tokenizer_notes.md":
        write_json(out / name, {})
    other = write_safetensors(tmp_path / "other/model.safetensors", {"w": randn(2)}, {"model_type": "other"})
    write_json(other.with_name("train.py"), {})
    convert(other, "--overwrite")
    left = ["config.json", "model.safetensors", "modeling.py", "tokenizer_notes.md"]
    assert sorted(path.name for path in out.iterdir()) == left


def test_a_server_that_lists_nothing(convert, tmp_path):
    write_safetensors(tmp_path / "in/model.safetensors", {"w": randn(2)}, {"model_type": "any"})
    for name in "tokenizer.json", "modules.json", "1_Pooling/config.json":
        write_json(tmp_path / "in" / name, {})
    with serving(tmp_path / "in") as server:
        convert(f"{server.url}/model.safetensors")
    assert contents(tmp_path / "out").keys() == contents(tmp_path / "in").keys()


def test_a_scale_that_is_beside_no_quantized_weight_is_not_dropped_in_silence(convert, tmp_path):
    layer = {"weight": randn(4, 4).to(torch.float8_e4m3fn), "weight_scale_inv": randn(), "input_scale": randn()}
    stored = {f"attn.q_proj.{part}": tensor for part, tensor in layer.items()} | {"attn.q_scale": randn(4)}
    write_safetensors(tmp_path / "in/model.safetensors", stored, {"quantization_config": {"quant_method": "fp8"}})
    warnings = convert(tmp_path / "in")
    assert "attn.q_scale look like" in warnings and "input_scale" not in warnings
    assert load_file(tmp_path / "out/model.safetensors").keys() == {"attn.q_proj.weight"}


def test_parts_that_are_not_copied_are_named(convert, tmp_path):
    for folder in "in", "in/codec", "in/original":
        write_safetensors(tmp_path / folder / "model.safetensors", {"w": randn(2)}, {"model_type": "any"})
    write_json(tmp_path / "in/modules.json", [{"path": "head", "type": "custom.Head"}])
    assert "left out of the converted folder: codec, head;" in convert(tmp_path / "in")


def test_an_unfinished_download_of_the_tokenizer_is_an_error(tmp_path, capsys):
    write_safetensors(tmp_path / "in/model.safetensors", {"w": randn(2)}, {"model_type": "any"})
    (tmp_path / "in/tokenizer.json").symlink_to("../blobs/absent")
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out")]) == 1
    assert "tokenizer.json" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("pooling_type", "mode"), [(1, "mean_tokens"), (2, "cls_token"), (3, "lasttoken")])
def test_an_embedders_gguf_keeps_its_pooling(pooling_type, mode, converted, convert, tmp_path):
    model = converted("qwen3")
    convert(model.write(tmp_path / "in/m.gguf", model.tensors, **{"qwen3.pooling_type": pooling_type}))
    pooling = json.loads((tmp_path / "out/1_Pooling/config.json").read_text())
    assert {key: value for key, value in pooling.items() if value} == {
        "word_embedding_dimension": 64,
        f"pooling_mode_{mode}": True,
    }
    modules = json.loads((tmp_path / "out/modules.json").read_text())
    assert [module["path"] for module in modules] == ["", "1_Pooling", "2_Normalize"]


def test_a_tokenizer_that_transformers_would_override_is_refused(converted, tmp_path, capsys):
    model = converted("qwen2")
    file = model.write(tmp_path / "in/m.gguf", model.tensors, **vocabularies.chat_metadata())
    assert main(["convert", str(file), str(tmp_path / "out")]) == 1
    assert "as a Qwen2Tokenizer, which gives other ids; pass --config" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_embedder_that_would_lose_its_last_layers_is_refused(converted, tmp_path, capsys):
    model = converted("qwen3")
    tensors = model.tensors | {"dense_2.weight": randn(8, 64)}
    file = model.write(tmp_path / "in/m.gguf", tensors, **{"qwen3.pooling_type": 1})
    assert main(["convert", str(file), str(tmp_path / "out")]) == 1
    assert "pass through dense_2.weight, which the folder would lack; pass --config" in capsys.readouterr().err


def test_what_a_model_keeps_in_float32_is_not_rounded(convert, tmp_path):
    source = saved_router(tmp_path / "in")
    convert(source, "--dtype", "bfloat16")
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.bfloat16)
    assert_same(load(tmp_path / "out").state_dict(), load(source).state_dict())
    wide = [name for name, t in load_file(tmp_path / "out/model.safetensors").items() if t.dtype == torch.float32]
    assert set(wide) == {name for name, t in load(source).state_dict().items() if t.dtype == torch.float32}


def test_an_unknown_model_keeps_what_its_maker_stored_wider(convert, tmp_path):
    stored = {"w": randn(8, 8).half(), "bias": randn(8)} | {f"experts.{n}.fc.weight": randn(2).half() for n in range(2)}
    write_safetensors(tmp_path / "in/diffusion_pytorch_model.safetensors", stored, {"_class_name": "Novel"})
    convert(tmp_path / "in", "--dtype", "bfloat16")
    expected = {name: tensor if name == "bias" else tensor.bfloat16() for name, tensor in stored.items()}
    assert_same(load_file(tmp_path / "out/diffusion_pytorch_model.safetensors"), expected)
