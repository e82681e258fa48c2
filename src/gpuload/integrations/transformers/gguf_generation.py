"""What a GGUF says of generating: the tokens that end it, and those that are never chosen."""

from collections.abc import Mapping
from typing import Any

from gpuload.integrations.transformers.gguf_tokenizer.vocabulary import CONTROL
from gpuload.layout.llama_cpp.families import family_of
from gpuload.layout.llama_cpp.metadata import as_list

# Chat models end a turn with one of these, and a GGUF's eos_token_id names only a single token. They are the ones at
# which llama.cpp stops. Converters have given them every type of token.
_ENDS_OF_TURNS = {
    *("<|end_of_text|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
# In another model's vocabulary these are ordinary text, such as a tag of HTML.
_ENDS_IF_CONTROL = {"</s>", "<eos>", "<EOT>", "\u2581<EOT>", "[EOT]", "[EOS]", "[e~["}
# Other models go on after these.
_ENDS_BY_PRE_TOKENIZER = {"flint": {"<|user|>", "<|observation|>"}}
# A model that has both tokens of a pair closes each message within a turn by <|end|>.
_HARMONY_PAIRS = ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"})


def _ids(metadata: Mapping[str, Any], key: str) -> list[int]:
    """Return the token ids under a key, without the -1 or 2^32 - 1 that some converters write for none."""
    values = as_list(metadata.get(f"tokenizer.ggml.{key}"))
    return [value for value in values if type(value) is int and 0 <= value < 2**31]


def suppressed_tokens(metadata: Mapping[str, Any]) -> list[int]:
    return _ids(metadata, "suppress_tokens")


def stop_tokens(metadata: Mapping[str, Any]) -> list[int]:
    """Return the ids at which generation ends: first the ids that the GGUF names, then the tokens that end a turn."""
    named = [*_ids(metadata, "eos_token_id"), *_ids(metadata, "eot_token_id"), *_ids(metadata, "eom_token_id")]
    originals = _ids(metadata, "eos_token_ids")  # Ollama copies this list from generation_config.json
    if originals:
        return named + originals

    ends = {*_ENDS_OF_TURNS, *family_of(metadata).stop_tokens}
    ends |= _ENDS_BY_PRE_TOKENIZER.get(str(metadata.get("tokenizer.ggml.pre")), set())
    types = dict(enumerate(as_list(metadata.get("tokenizer.ggml.token_type"))))
    found = {}
    for token, text in enumerate(map(str, as_list(metadata.get("tokenizer.ggml.tokens")))):
        if text in ends or (text in _ENDS_IF_CONTROL and types.get(token) == CONTROL):
            found[text] = token

    stops = [*named, *found.values()]
    if any(pair <= found.keys() for pair in _HARMONY_PAIRS):
        return [token for token in stops if token != found.get("<|end|>")]
    return stops
