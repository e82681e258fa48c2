"""Where `load_tokenizer` finds a tokenizer."""

import huggingface_hub
import pytest
import transformers

import gpuload
from files import randn, write_gguf, write_json, write_safetensors
from servers import BUCKET, serving
from vocabularies import CHAT, made


def test_sources(tmp_path):
    original, metadata = made("gemma4")
    other = made("wordpiece")[0]
    file = write_gguf(tmp_path / "gguf/m-Q8_0.gguf", {"w": randn(2)}, metadata=metadata)
    write_gguf(tmp_path / "gguf/m-Q4_0.gguf", {"w": randn(2)})
    weights = write_safetensors(tmp_path / "hf/model.safetensors", {"w": randn(2)})
    other.save_pretrained(weights.parent)
    write_json(file.parent / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    for source in file, str(file), [file], gpuload.open(file), file.parent:
        options = {"variant": "Q8_0"} if source == file.parent else {}
        assert gpuload.load_tokenizer(source, **options).get_vocab() == original.get_vocab()
    other.save_pretrained(file.parent)
    assert gpuload.load_tokenizer(file).get_vocab() == original.get_vocab()
    for source in weights, weights.parent, gpuload.open(weights), file.parent:
        assert type(gpuload.load_tokenizer(source)) is transformers.BertTokenizer
    assert type(gpuload.load_tokenizer(tmp_path, subfolder="hf")) is transformers.BertTokenizer
    with pytest.raises(TypeError, match="use_fast"):
        gpuload.load_tokenizer(weights.parent, use_fast=False)
    with pytest.raises(FileNotFoundError):
        gpuload.load_tokenizer(tmp_path / "absent")


def test_urls(tmp_path):
    original, metadata = made("gemma4")
    write_gguf(tmp_path / "m.gguf", {"w": randn(2)}, metadata=metadata)
    original.save_pretrained(tmp_path / "hf")
    with serving(tmp_path) as server:
        for name in "m.gguf", "hf/":  # over HTTP, only the slash tells a folder
            by_http = gpuload.load_tokenizer(f"{server.url}/{name}")
            by_s3 = gpuload.load_tokenizer(f"s3://{BUCKET}/{name}", storage_options=server.s3_options)
            for tokenizer in by_http, by_s3:
                assert tokenizer.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)


def test_a_folder_with_no_vocabulary_is_refused_and_not_given_an_empty_one(tmp_path):
    write_safetensors(tmp_path / "model.safetensors", {"w": randn(2)}, {"model_type": "gpt2"})
    for _ in range(2):
        with pytest.raises(gpuload.CheckpointError, match="holds no tokenizer"):
            gpuload.load_tokenizer(tmp_path)
        write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    write_json(tmp_path / "tokenizer.json", {})
    with pytest.raises(gpuload.CheckpointError, match="cannot load its tokenizer"):
        gpuload.load_tokenizer(tmp_path)


def test_a_claim_of_endless_layers_is_refused(tmp_path):
    write_json(tmp_path / "tokenizer.json", {})
    write_json(tmp_path / "config.json", {"model_type": "qwen3", "num_hidden_layers": 2**40})
    with pytest.raises(gpuload.CheckpointError, match="over the limit"):
        gpuload.load_tokenizer(tmp_path)


def test_a_tokenizer_that_needs_no_vocabulary(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    assert gpuload.load_tokenizer(tmp_path).encode("a") == [ord("a") + 3, 1]


@pytest.mark.hub
def test_a_hub_id_downloads_no_weights(tmp_path):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = gpuload.load_tokenizer(repo, cache_dir=tmp_path)
    original = transformers.AutoTokenizer.from_pretrained(repo, cache_dir=tmp_path)
    assert tokenizer.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)
    assert huggingface_hub.scan_cache_dir(tmp_path).size_on_disk < 10**7
