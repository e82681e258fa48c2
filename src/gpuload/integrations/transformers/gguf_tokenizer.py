"""A transformers tokenizer from a GGUF's metadata: one builder for each value of `tokenizer.ggml.model`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from gpuload.errors import warn
from gpuload.integrations.transformers.pre_tokenizers import OF_CHARACTERS, PRE_TOKENIZERS
from gpuload.integrations.transformers.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED, Vocabulary

_SPACE = "\u2581"  # how SentencePiece writes a space
_LONGEST_PIECE = 512  # SentencePiece's own limit
_ADDED_TYPES = (UNKNOWN, CONTROL, USER_DEFINED)  # these are found in a text before it is cut into words


def build(metadata: Mapping[str, Any], file: object) -> Any:
    """`file` is how errors name the GGUF."""
    vocabulary = Vocabulary(metadata, file)
    if vocabulary.kind not in KINDS:
        raise vocabulary.refusal(f"its kind of tokenizer, '{vocabulary.kind}', is not one that gpuload knows")
    backend = KINDS[vocabulary.kind](vocabulary)
    backend.add_tokens(_added_tokens(vocabulary))
    backend.post_processor = _framing(vocabulary)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **_settings(vocabulary))


def _listed_merges(vocabulary: Vocabulary) -> Tokenizer:
    """BPE whose merges are in the file."""
    name = vocabulary.setting("pre", "")
    if name in OF_CHARACTERS:
        return _gemma4(vocabulary)
    if not name:
        cause = "it names no pre-tokenizer, so text is cut by llama.cpp's default, which may not be the model's way"
        warn(f"{vocabulary.file}: {cause}; the original model's tokenizer is safer")
        name = "default"
    if name not in PRE_TOKENIZERS:
        raise vocabulary.refusal(f"its pre-tokenizer, '{name}', is not one that gpuload knows")
    rule = PRE_TOKENIZERS[name]

    ids = _numbered(vocabulary.tokens)
    backend = Tokenizer(models.BPE(ids, _merges(vocabulary, ids), ignore_merges=rule.whole_words))
    backend.normalizer = normalizers.Sequence(_declared_normalizers(vocabulary))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _gemma4(vocabulary: Vocabulary) -> Tokenizer:
    ids = _numbered(vocabulary.tokens)
    return _of_characters(vocabulary, ids, _merges(vocabulary, ids), leading_space=False)


def _sentencepiece(vocabulary: Vocabulary) -> Tokenizer:
    ids = _numbered(vocabulary.tokens)
    leading_space = vocabulary.setting("add_space_prefix", True)
    return _of_characters(vocabulary, ids, _implied_merges(vocabulary, ids), leading_space)


def _of_characters(
    vocabulary: Vocabulary, ids: dict[str, int], merges: list[tuple[str, str]], leading_space: bool
) -> Tokenizer:
    """BPE over the characters of the whole text. One that is not in the vocabulary becomes its bytes."""
    backend = Tokenizer(models.BPE(ids, merges, unk_token=vocabulary.token("unk"), fuse_unk=True, byte_fallback=True))
    steps = _declared_normalizers(vocabulary)
    if vocabulary.setting("metaspace.prepend_scheme", "") == "first":  # and not again after each special token
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        leading_space = True
    elif leading_space:
        steps.append(normalizers.Prepend(_SPACE))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    backend.decoder = _piece_decoder(leading_space)
    return backend


def _unigram(vocabulary: Vocabulary) -> Tokenizer:
    scores = vocabulary.by_token("scores", float, int)
    if not scores or "unk" not in vocabulary.ids:
        raise vocabulary.refusal("its Unigram vocabulary lacks scores, or an unknown token")
    pieces = list(zip(vocabulary.tokens, map(float, scores), strict=True))
    backend = Tokenizer(models.Unigram(pieces, vocabulary.ids["unk"], byte_fallback=BYTE in vocabulary.types))

    steps = [*_declared_normalizers(vocabulary), *_character_map(vocabulary)]
    leading_space = vocabulary.setting("add_space_prefix", False)
    prepend_scheme = "never"
    if vocabulary.setting("remove_extra_whitespaces", False):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
        prepend_scheme = "always" if leading_space else "never"
    elif leading_space:  # Metaspace would add none to a text that starts with a space
        steps.append(normalizers.Prepend(_SPACE))
    backend.normalizer = normalizers.Sequence(steps)
    spans_words = any(_SPACE in token[1:] for token in vocabulary.tokens)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=prepend_scheme, split=not spans_words)
    backend.decoder = _piece_decoder(leading_space)
    return backend


def _wordpiece(vocabulary: Vocabulary) -> Tokenizer:
    if "unk" not in vocabulary.ids:
        raise vocabulary.refusal("its WordPiece vocabulary lacks an unknown token")
    typed = list(zip(vocabulary.tokens, vocabulary.types, strict=True))
    vocabulary.tokens = [_as_wordpiece(token, token_type) for token, token_type in typed]
    vocabulary.require_distinct(vocabulary.tokens)
    backend = Tokenizer(models.WordPiece(_numbered(vocabulary.tokens), unk_token=vocabulary.token("unk")))

    # Older files do not say, and llama.cpp lowers them all. Only a cased model has a word such as "The".
    is_cased = any(token_type == NORMAL and re.fullmatch(f"{_SPACE}[A-Z][a-z]+", token) for token, token_type in typed)
    lowercase = vocabulary.setting("normalizer.lowercase", not is_cased)
    strip_accents = vocabulary.setting("normalizer.strip_accents", lowercase)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


KINDS: dict[str, Callable[[Vocabulary], Tokenizer]] = {
    "gpt2": _listed_merges,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": _wordpiece,
    "t5": _unigram,
}


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _merges(vocabulary: Vocabulary, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    listed = vocabulary.array("merges", str)
    if not listed:
        raise vocabulary.refusal("its BPE vocabulary has no merges")
    merges = []
    for merge in listed:
        gap = merge.find(" ", 1)
        left, right = merge[:gap], merge[gap + 1 :]
        # A merge can outlive its tokens, where a model's vocabulary was cut down.
        if gap > 0 and left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _implied_merges(vocabulary: Vocabulary, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the token with the best score, however they divide it."""
    scores = vocabulary.by_token("scores", float, int)
    normal = [number for number, token_type in enumerate(vocabulary.types) if token_type == NORMAL]
    if not scores or len({scores[number] for number in normal}) == 1:
        scores = [-number for number in range(len(ids))]  # the converter had none, and tokens are in order of merging
    ranked = []
    for number in normal:
        token = vocabulary.tokens[number]
        if len(token) > _LONGEST_PIECE:
            raise vocabulary.refusal(f"token {number} is over the limit of {_LONGEST_PIECE} characters")
        for cut in range(1, len(token)):
            if token[:cut] in ids and token[cut:] in ids:
                # Among equals it takes the leftmost pair, so a run of spaces grows from its left end.
                ranked.append((-scores[number], -cut, token[:cut], token[cut:]))
    return [(left, right) for _, _, left, right in sorted(ranked)]


def _declared_normalizers(vocabulary: Vocabulary) -> list[Any]:
    steps = {"nfc": normalizers.NFC, "strip_accents": normalizers.StripAccents, "lowercase": normalizers.Lowercase}
    return [step() for key, step in steps.items() if vocabulary.setting(f"normalizer.{key}", False)]


def _character_map(vocabulary: Vocabulary) -> list[Any]:
    """SentencePiece's compiled table of replacements, if there is one: a trie's length, the trie, and its texts."""
    table = bytes(byte & 0xFF for byte in vocabulary.array("precompiled_charsmap", int))  # they may be signed
    if not table:
        return []
    trie_bytes = int.from_bytes(table[:4], "little")
    try:
        if not 0 < trie_bytes < len(table) - 4:
            raise ValueError("its length is wrong")
        return [normalizers.Precompiled(table)]
    except Exception as error:  # tokenizers raises nothing more specific
        raise vocabulary.refusal(f"tokenizer.ggml.precompiled_charsmap is damaged ({error})") from None


def _piece_decoder(leading_space: bool) -> Any:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if leading_space:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)


def _as_wordpiece(token: str, token_type: int) -> str:
    """llama.cpp marks the pieces that start a word, and BERT those that do not."""
    if token.startswith(_SPACE) and token != _SPACE:
        return token[1:]
    if token_type != NORMAL or re.fullmatch(r"\[.+\]", token):
        return token
    return f"##{token}"


def _added_tokens(vocabulary: Vocabulary) -> list[AddedToken]:
    # No key says which tokens swallow the spaces beside them. Phi-3's do, and llama.cpp too goes by its name.
    is_phi3 = re.search("phi-?3", str(vocabulary.metadata.get("general.name")), re.IGNORECASE) is not None
    added = []
    for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True):
        if token_type not in _ADDED_TYPES:
            continue
        strips_after = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        strips_before = token == vocabulary.token("mask") and vocabulary.kind == "gpt2"
        special = token_type != USER_DEFINED
        added.append(AddedToken(token, special=special, normalized=False, lstrip=strips_before, rstrip=strips_after))
    return added


def _framing(vocabulary: Vocabulary) -> Any:
    """The tokens that go around one text, and around a pair."""
    if vocabulary.kind == "bert":
        single = ["cls", "$A", "sep"]
        second = ["$B:1", "sep:1"]
    else:
        start = ["bos"] if _adds_bos(vocabulary) else []
        end = ["eos"] if vocabulary.setting("add_eos_token", vocabulary.kind == "t5") else []
        single = [*start, "$A", *end]
        if vocabulary.setting("add_sep_token", bool(start and end)) and "sep" in vocabulary.ids:  # as RoBERTa does
            second = ["sep", "$B", *end]
        else:
            second = [*start, "$B", *end]

    roles = sorted({piece for piece in (*single, *second) if piece.isalpha()})
    for role in roles:
        if role not in vocabulary.ids:
            raise vocabulary.refusal(f"every text is to get its {role} token, but it does not say which that is")
    known = [{"id": role, "ids": [vocabulary.ids[role]], "tokens": [vocabulary.token(role)]} for role in roles]
    return processors.TemplateProcessing(single=single, pair=[*single, *second], special_tokens=known)


def _adds_bos(vocabulary: Vocabulary) -> bool:
    if vocabulary.kind == "gemma4":  # it always needs one, and its first files said otherwise
        return True
    by_default = vocabulary.kind == "llama"
    name = vocabulary.setting("pre", "")
    if vocabulary.kind == "gpt2" and name in PRE_TOKENIZERS:
        by_default = PRE_TOKENIZERS[name].adds_bos
    return bool(vocabulary.setting("add_bos_token", by_default))


def _settings(vocabulary: Vocabulary) -> dict[str, Any]:
    """What transformers keeps in tokenizer_config.json."""
    settings: dict[str, Any] = {"clean_up_tokenization_spaces": False}
    for role, number in vocabulary.ids.items():
        # Many files give a comma as the token that they never use. Naming it would cut it out of every text.
        if vocabulary.types[number] in _ADDED_TYPES:
            settings[f"{role}_token"] = vocabulary.tokens[number]

    settings["model_input_names"] = ["input_ids", "attention_mask"]
    if vocabulary.kind == "bert" and vocabulary.setting("token_type_count", 2) > 1:
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]

    architecture = vocabulary.metadata.get("general.architecture")
    context_length = vocabulary.metadata.get(f"{architecture}.context_length")
    if type(context_length) is int and context_length > 0:
        settings["model_max_length"] = context_length

    templates = vocabulary.chat_templates()
    if list(templates) == ["default"]:
        settings["chat_template"] = templates["default"]
    elif templates:
        settings["chat_template"] = templates
    return settings
