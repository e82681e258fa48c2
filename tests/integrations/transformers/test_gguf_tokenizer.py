"""A GGUF's tokenizer against transformers' own tokenizers, and against llama.cpp."""

import json
import os
from pathlib import Path

import pytest

import gpuload
import vocabularies
from files import write_gguf
from gpuload.integrations.transformers.gguf_tokenizer.build import build_tokenizer
from gpuload.integrations.transformers.gguf_tokenizer.pre_tokenizers import PRE_TOKENIZERS
from vocabularies import BYTE, BYTES, CHAT, CONTROL, CORPUS, KINDS, NORMAL, SPACE, UNKNOWN, UNUSED, made

TEXTS = [*CORPUS, "", "the  other   fox", "Hello 🦙 ÿ\nthere", "THE foxes' jumping", "<|turn|>the fox<|turn|> the dog"]
CUTS = json.loads(Path(__file__).with_name("llama_cpp_cuts.json").read_text(encoding="utf-8"))["cuts"]


@pytest.fixture
def from_metadata(tmp_path):
    """Keywords are keys below `tokenizer.ggml.`, and None removes one."""

    def load(metadata, architecture="any", **keys):
        metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        present = {key: value for key, value in metadata.items() if value is not None}
        return gpuload.load_tokenizer(
            write_gguf(tmp_path / "m.gguf", {}, architecture, {"context_length": 512}, present)
        )

    return load


def pieces(tokens, scores=None):
    """A SentencePiece vocabulary."""
    metadata = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", *BYTES, *tokens]}
    metadata["token_type"] = [UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256, *[NORMAL] * len(tokens)]
    metadata["scores"] = [0.0] * 259 + (scores or [0.0] * len(tokens))
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_the_tokenizer_that_it_was_converted_from(kind, from_metadata, tmp_path):
    original, metadata = made(kind)
    built = from_metadata(metadata)
    built.save_pretrained(tmp_path / "saved")
    for tokenizer in built, gpuload.load_tokenizer(tmp_path / "saved"):
        assert tokenizer.get_vocab() == original.get_vocab()
        assert tokenizer.special_tokens_map.items() <= original.special_tokens_map.items()
        assert set(tokenizer.all_special_ids) >= set(original.all_special_ids)
        assert tokenizer.model_max_length == 512
        for text in *TEXTS, f"the<think>fox {original.mask_token} dog":
            assert dict(tokenizer(text)) == dict(original(text)), text
            ids = original.encode(text)
            for skip in False, True:
                assert tokenizer.decode(ids, skip_special_tokens=skip) == original.decode(ids, skip_special_tokens=skip)
        assert dict(tokenizer("the fox", "the dog")) == dict(original("the fox", "the dog"))
        if original.eos_token:
            assert tokenizer.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)


def test_every_pre_tokenizer_cuts_where_llama_cpp_does(from_metadata):
    assert sorted(" ".join(CUTS).split()) == sorted(PRE_TOKENIZERS)
    for names, cut_texts in CUTS.items():
        for name in names.split():
            tokenizer = from_metadata({}, model="gpt2", pre=name, tokens=["a", "aa"], merges=["a a"], bos_token_id=0)
            for expected in filter(None, cut_texts):
                text = expected.replace("|", "")
                spans = [span for _, span in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)]
                assert "|".join(text[start:end] for start, end in spans) == expected, name


@pytest.mark.parametrize(("name", "expected"), [("llama-bpe", [0, 5]), ("glm4", [5]), ("qwen2", [4, 3])])
def test_whole_words_and_the_default_first_token(name, expected, from_metadata):
    keys = {"tokens": ["<s>", "a", "b", "c", "ab", "abc"], "merges": ["a b", "gone too"], "bos_token_id": 0}
    assert from_metadata({}, model="gpt2", pre=name, **keys).encode("abc") == expected
    assert from_metadata({}, model="gpt2", pre=name, add_bos_token=False, **keys).encode("abc")[0] != 0


def test_sentencepiece_adds_a_space_after_each_special_token(from_metadata):
    metadata = pieces([SPACE, "a", f"{SPACE}a"])
    assert from_metadata(metadata).tokenize(" a</s>aé") == [SPACE, f"{SPACE}a", "</s>", f"{SPACE}a", "<0xC3>", "<0xA9>"]
    assert from_metadata(metadata, add_space_prefix=False).tokenize("a</s>a") == ["a", "</s>", "a"]
    phi3 = from_metadata(metadata | {"general.name": "Phi-3-mini"}, add_eos_token=True)
    assert phi3.convert_ids_to_tokens(phi3.encode("</s>\n a")) == ["<s>", "</s>", f"{SPACE}a", "</s>"]


def test_sentencepiece_merges_by_score_or_else_by_id(from_metadata):
    tokens = ["a", "b", "c", "bc", "ab"]
    by_score = from_metadata(pieces(tokens, [0.0, 0.0, 0.0, -2.0, -1.0]), add_space_prefix=False)
    assert by_score.tokenize("abc") == ["ab", "c"]
    assert from_metadata(pieces(tokens), add_space_prefix=False).tokenize("abc") == ["a", "bc"]


def test_special_ids_that_are_not_what_they_say(from_metadata):
    original, metadata = made("byte-level")
    types = [NORMAL if kind == CONTROL else kind for kind in metadata["tokenizer.ggml.token_type"]]
    comma = original.convert_tokens_to_ids(",")
    tokenizer = from_metadata(metadata, token_type=types, bos_token_id=comma, padding_token_id=10**6)
    assert (tokenizer.bos_token, tokenizer.pad_token, tokenizer.eos_token) == (None, None, "<|endoftext|>")
    text = "well,,, <|turn|>then<|endoftext|>"
    assert tokenizer.encode(text) == original.encode(text)
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == "well,,, then"


def test_padding_rows_and_empty_tokens_keep_their_ids(from_metadata):
    keys = {"tokens": ["a", "", "[PAD2]", "aa"], "token_type": [NORMAL, NORMAL, UNUSED, NORMAL], "merges": ["a a"]}
    tokenizer = from_metadata({}, model="gpt2", pre="gpt-2", **keys)
    assert (len(tokenizer), tokenizer.encode("aaa")) == (4, [3, 0])


def test_normalizers_that_the_file_declares(from_metadata):
    original, metadata = made("byte-level")
    declared = from_metadata(metadata, **{"normalizer.nfc": True, "normalizer.lowercase": True})
    assert declared.encode("Cafe\u0301") == original.encode("café") != from_metadata(metadata).encode("Cafe\u0301")


def test_qwens_tokenizers_compose_characters_unless_the_file_says_not(from_metadata):
    _, metadata = made("byte-level")
    for declared, composes in (None, True), (False, False):
        tokenizer = from_metadata(metadata, "qwen3", pre="qwen2", **{"normalizer.nfc": declared})
        assert (tokenizer.encode("Cafe\u0301") == tokenizer.encode("Café")) is composes


def test_named_chat_templates(from_metadata, tmp_path):
    named = {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_template.../up": "a path"}
    from_metadata(made("byte-level")[1] | named).save_pretrained(tmp_path / "saved")
    templates = gpuload.load_tokenizer(tmp_path / "saved").chat_template
    assert templates == {"default": vocabularies.TEMPLATE, "tool_use": "tools"}


@pytest.mark.parametrize(
    ("kind", "keys", "cause"),
    [
        ("byte-level", {"pre": "next\x1b-year"}, r"pre-tokenizer, 'next\\x1b-year'"),
        ("byte-level", {"pre": None}, "names no pre-tokenizer"),
        ("byte-level", {"pre": "default"}, "names no pre-tokenizer"),
        ("byte-level", {"model": "rwkv"}, "kind of tokenizer, 'rwkv'"),
        ("byte-level", {"model": "no_vocab"}, "holds no tokenizer"),
        ("byte-level", {"tokens": None}, "holds no tokenizer"),
        ("byte-level", {"tokens": ["a", "a"]}, "'a' more than once"),
        ("byte-level", {"tokens": [1, 2]}, "not an array of str"),
        ("byte-level", {"merges": None}, "no merges"),
        ("byte-level", {"token_type": [1]}, "has 1 entries"),
        ("byte-level", {"add_bos_token": "yes"}, "not of type bool"),
        ("byte-level", {"add_bos_token": True, "bos_token_id": None}, "its bos token"),
        ("sentencepiece", {"tokens": ["a" * 513], "token_type": None}, "over the limit"),
        ("unigram", {"scores": None}, "lacks scores"),
        ("unigram", {"precompiled_charsmap": [9, 9, 9, 9, 9]}, "charsmap is damaged"),
    ],
)
def test_refusals(kind, keys, cause, from_metadata):
    with pytest.raises(gpuload.CheckpointError, match=rf"m\.gguf: .*{cause}.*original model"):
        from_metadata(made(kind)[1], **keys)


@pytest.mark.parametrize("pre", [None, "default"])
def test_an_architecture_may_settle_the_pre_tokenizer(pre, from_metadata):
    original, metadata = made("byte-level")
    assert from_metadata(metadata, "gpt2", pre=pre)(TEXTS).input_ids == original(TEXTS).input_ids
    as_gpt4o = from_metadata(metadata, pre="gpt-4o")(TEXTS).input_ids
    assert from_metadata(metadata, "gptoss", pre=pre)(TEXTS).input_ids == as_gpt4o != original(TEXTS).input_ids


def test_no_gemma_has_a_leading_space(from_metadata):
    metadata = pieces([SPACE, "a", f"{SPACE}a"])
    assert from_metadata(metadata, "gemma3").tokenize("a a") == ["a", f"{SPACE}a"]
    assert from_metadata(metadata, "llama").tokenize("a a") == [f"{SPACE}a", f"{SPACE}a"]


def test_ollamas_gemma4_is_cut_by_its_merges(from_metadata):
    metadata = pieces(["ab", "bc", "a", "b", "c"], scores=[1.0, 2.0, 3.0, 4.0, 5.0])
    assert from_metadata(metadata, "gemma4", pre="gemma4", merges=["a b", "b c"], bos_token_id=1).tokenize("abc") == [
        "ab",
        "c",
    ]


def test_without_scores_runs_of_spaces_are_merged_last(from_metadata):
    metadata = pieces([SPACE * 2, f"{SPACE}a", SPACE * 3, SPACE, "a"])
    assert from_metadata(metadata).tokenize("a    a") == [f"{SPACE}a", SPACE * 3, f"{SPACE}a"]


@pytest.mark.skipif(not os.environ.get("GPULOAD_LLAMA_CPP"), reason="GPULOAD_LLAMA_CPP is not set")
def test_llama_cpps_own_vocabularies():
    inputs = sorted(Path(os.environ["GPULOAD_LLAMA_CPP"], "models").glob("ggml-vocab-*.gguf.inp"))
    assert len(inputs) >= 15
    for path in inputs:
        tokenizer = gpuload.load_tokenizer(path.with_suffix(""))
        texts = path.read_bytes().decode().removesuffix("\n__ggml_vocab_test__\n").split("\n__ggml_vocab_test__\n")
        expected = [list(map(int, line.split())) for line in path.with_suffix(".out").read_text().splitlines()]
        assert tokenizer(texts, add_special_tokens=False).input_ids == expected, path.name


@pytest.mark.skipif(not os.environ.get("GPULOAD_LLAMA_CPP"), reason="GPULOAD_LLAMA_CPP is not set")
@pytest.mark.parametrize(("name", "lost"), [("llama-spm", "scores"), ("llama-bpe", "pre"), ("qwen2", "pre")])
def test_a_published_vocabulary_that_has_lost_a_key(name, lost):
    path = Path(os.environ["GPULOAD_LLAMA_CPP"], "models", f"ggml-vocab-{name}.gguf")
    metadata = dict(gpuload.open(path, names="stored").metadata)
    del metadata[f"tokenizer.ggml.{lost}"]
    texts = [*TEXTS, Path(__file__).read_text(encoding="utf-8")]
    assert build_tokenizer(metadata, name)(texts).input_ids == gpuload.load_tokenizer(path)(texts).input_ids
