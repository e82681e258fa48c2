"""Where a lone GGUF stops, against the `eos_token_id` of each original's generation_config.json."""

import pytest

import gpuload
from gpuload.integrations.transformers.gguf_generation import stop_tokens
from llama_cpp import rewritten
from vocabularies import CONTROL, NORMAL, USER_DEFINED


def controls(*texts):
    return dict.fromkeys(texts, CONTROL)


# The first token is the file's eos_token_id.
@pytest.mark.parametrize(
    ("architecture", "stops", "others"),
    [
        ("phi3", controls("<|endoftext|>", "<|end|>"), controls("<|user|>")),
        ("gpt-oss", controls("<|return|>", "<|endoftext|>", "<|call|>"), controls("<|end|>", "<|start|>")),
        ("glm4moe", controls("<|endoftext|>", "<|calls|>", "<|flush|>"), controls("<|end|>")),
        ("gemma4", controls("<eos>", "<turn|>") | {"<|tool_response>": USER_DEFINED}, {"</s>": USER_DEFINED}),
        ("gemma2", controls("<eos>") | {"<end_of_turn>": NORMAL}, controls("<start_of_turn>")),
        ("qwen2", controls("<|im_end|>", "<|endoftext|>"), {"</s>": NORMAL, "<|fim_pad|>": CONTROL}),
        ("llama4", controls("<|end_of_text|>", "<|eom|>", "<|eot|>"), controls("<|header_end|>")),
        ("muse-glimmer", controls("<|end_of_text|>", "<|eot|>"), controls("<|eom|>")),
        ("minimax-m2", controls("<|x|>", "[e~["), {}),
    ],
)
def test_the_tokens_that_end_a_turn(architecture, stops, others):
    types = stops | others
    metadata = {"tokens": list(types), "token_type": list(types.values()), "eos_token_id": 0, "eot_token_id": 2**32 - 1}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    assert set(stop_tokens(metadata | {"general.architecture": architecture})) == set(range(len(stops)))


def test_the_lists_that_a_file_copied_from_the_original(converted, tmp_path):
    lists = {"tokenizer.ggml.eos_token_ids": [2, 7, 9], "tokenizer.ggml.suppress_tokens": [5, 4]}
    path = rewritten(converted("qwen3").f32, tmp_path / "m.gguf", metadata=lists)
    generation = gpuload.from_pretrained(path).generation_config
    assert (generation.eos_token_id, generation.suppress_tokens) == ([2, 7, 9], [5, 4])


def test_llama4s_pre_tokenizer_does_not_make_another_model_stop_at_eom():
    metadata = {"general.architecture": "muse-glimmer", "tokenizer.ggml.pre": "llama4"}
    assert stop_tokens(metadata | {"tokenizer.ggml.tokens": ["<|eot|>", "<|eom|>"]}) == [0]
