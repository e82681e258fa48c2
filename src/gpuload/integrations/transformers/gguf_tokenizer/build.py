"""A transformers tokenizer from a GGUF's metadata: its algorithm, with its special tokens and chat templates."""

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, processors
from transformers import PreTrainedTokenizerFast

from gpuload.integrations.transformers.gguf_tokenizer.algorithms import KINDS
from gpuload.integrations.transformers.gguf_tokenizer.pre_tokenizers import PRE_TOKENIZERS
from gpuload.integrations.transformers.gguf_tokenizer.vocabulary import CONTROL, UNKNOWN, USER_DEFINED, Vocabulary

_ADDED_TYPES = (UNKNOWN, CONTROL, USER_DEFINED)  # these are found in a text before it is cut into words
_PHI3_KEEPS_SPACES_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def build_tokenizer(metadata: Mapping[str, Any], file: object) -> Any:
    """Build the tokenizer that a GGUF's metadata describes. Errors name the GGUF as `file`."""
    vocabulary = Vocabulary(metadata, file)
    if vocabulary.kind not in KINDS:
        raise vocabulary.error(f"its kind of tokenizer, '{vocabulary.kind}', is not one that gpuload knows")
    backend = KINDS[vocabulary.kind](vocabulary)
    backend.add_tokens(_added_tokens(vocabulary))
    backend.post_processor = _post_processor(vocabulary)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **_settings(vocabulary))


def _added_tokens(vocabulary: Vocabulary) -> list[AddedToken]:
    # No key says which tokens swallow the spaces beside them. Phi-3's do, and llama.cpp too goes by its name.
    model_name = str(vocabulary.metadata.get("general.name"))
    is_phi3 = re.search("phi-?3", model_name, re.IGNORECASE) is not None
    roberta_mask = vocabulary.special_token("mask") if vocabulary.kind == "gpt2" else None
    added = []
    for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True):
        if token_type in _ADDED_TYPES:
            added_token = AddedToken(
                token,
                special=token_type != USER_DEFINED,
                normalized=False,
                lstrip=token == roberta_mask,
                rstrip=is_phi3 and token not in _PHI3_KEEPS_SPACES_AFTER,
            )
            added.append(added_token)
    return added


def _post_processor(vocabulary: Vocabulary) -> Any:
    """Make the post-processor, which puts special tokens around one text and around a pair."""
    first, second = _templates(vocabulary)
    roles = sorted({piece for piece in (*first, *second) if piece.isalpha()})
    special_tokens = []
    for role in roles:
        if role not in vocabulary.special_ids:
            raise vocabulary.error(f"every text is to get its {role} token, but it does not say which that is")
        token_id = vocabulary.special_ids[role]
        special_tokens.append({"id": role, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]})
    return processors.TemplateProcessing(single=first, pair=[*first, *second], special_tokens=special_tokens)


def _templates(vocabulary: Vocabulary) -> tuple[list[str], list[str]]:
    """Return the templates of a first text, "$A", and of a second, "$B". ":1" is a token type, and words are roles."""
    if vocabulary.kind == "bert":
        return ["cls", "$A", "sep"], ["$B:1", "sep:1"]
    adds_bos = _adds_bos(vocabulary)
    adds_eos = vocabulary.setting("add_eos_token", vocabulary.kind == "t5")
    adds_sep = vocabulary.setting("add_sep_token", adds_bos and adds_eos) and "sep" in vocabulary.special_ids
    start = ["bos"] if adds_bos else []
    end = ["eos"] if adds_eos else []
    second_start = ["sep"] if adds_sep else start  # as RoBERTa does
    return [*start, "$A", *end], [*second_start, "$B", *end]


def _adds_bos(vocabulary: Vocabulary) -> bool:
    if vocabulary.kind == "gemma4":  # it always needs one, and its first files said otherwise
        return True
    by_default = vocabulary.kind == "llama"
    if vocabulary.kind == "gpt2" and vocabulary.pre_tokenizer in PRE_TOKENIZERS:
        by_default = PRE_TOKENIZERS[vocabulary.pre_tokenizer].adds_bos
    return bool(vocabulary.setting("add_bos_token", by_default))


def _settings(vocabulary: Vocabulary) -> dict[str, Any]:
    """Return the settings that transformers keeps in tokenizer_config.json."""
    settings: dict[str, Any] = {"clean_up_tokenization_spaces": False}
    for role, token_id in vocabulary.special_ids.items():
        # Many files give a comma as the token that they never use. Naming it would cut it out of every text.
        if vocabulary.types[token_id] in _ADDED_TYPES:
            settings[f"{role}_token"] = vocabulary.tokens[token_id]

    if vocabulary.kind == "bert" and vocabulary.setting("token_type_count", 2) > 1:
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    else:
        settings["model_input_names"] = ["input_ids", "attention_mask"]

    context_length = vocabulary.metadata.get(f"{vocabulary.architecture}.context_length")
    if type(context_length) is int and context_length > 0:
        settings["model_max_length"] = context_length

    templates = vocabulary.chat_templates()
    if list(templates) == ["default"]:
        settings["chat_template"] = templates["default"]
    elif templates:
        settings["chat_template"] = templates
    return settings
