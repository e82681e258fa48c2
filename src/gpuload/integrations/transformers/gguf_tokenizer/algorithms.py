"""The algorithm of a GGUF's tokenizer: one builder for each value of `tokenizer.ggml.model`.

Each builder gives a `tokenizers.Tokenizer` that can normalize, cut, encode and decode, but has no special tokens yet.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from gpuload.integrations.transformers.gguf_tokenizer.pre_tokenizers import OF_CHARACTERS, PRE_TOKENIZERS, PreTokenizer
from gpuload.integrations.transformers.gguf_tokenizer.vocabulary import BYTE, NORMAL, Vocabulary

Merges = list[tuple[str, str]]  # the pairs of tokens that BPE joins, with the first to be joined first

_SPACE = "\u2581"  # how SentencePiece writes a space
_LONGEST_PIECE = 512  # SentencePiece's own limit, in characters
_EXTRA_SPACES = r"\A +| +\z| +(?= )"  # at the start, at the end, and all but the last of a run
_TRIE_HEADER_BYTES = 4


def _byte_level_bpe(vocabulary: Vocabulary) -> Tokenizer:
    """Build GPT-2's algorithm, which cuts the text into words and merges each word's bytes."""
    if vocabulary.pre_tokenizer in OF_CHARACTERS:
        return _gemma4(vocabulary)
    rule = _pre_tokenizer(vocabulary)
    ids = vocabulary.ids_by_token()
    backend = Tokenizer(models.BPE(ids, _listed_merges(vocabulary, ids), ignore_merges=rule.whole_words))
    backend.normalizer = normalizers.Sequence(_declared_normalizers(vocabulary))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _pre_tokenizer(vocabulary: Vocabulary) -> PreTokenizer:
    name = vocabulary.pre_tokenizer
    if not name:
        raise vocabulary.error("it names no pre-tokenizer, so the way in which its model cuts words is not known")
    if name not in PRE_TOKENIZERS:
        raise vocabulary.error(f"its pre-tokenizer, '{name}', is not one that gpuload knows")
    return PRE_TOKENIZERS[name]


def _gemma4(vocabulary: Vocabulary) -> Tokenizer:
    ids = vocabulary.ids_by_token()
    return _character_bpe(vocabulary, ids, _listed_merges(vocabulary, ids), leading_space=False)


def _sentencepiece_bpe(vocabulary: Vocabulary) -> Tokenizer:
    ids = vocabulary.ids_by_token()
    is_gemma = vocabulary.architecture.startswith("gemma")  # none has a leading space, and Ollama does not say so
    leading_space = vocabulary.setting("add_space_prefix", not is_gemma)
    return _character_bpe(vocabulary, ids, _merges_from_scores(vocabulary, ids), leading_space)


def _character_bpe(vocabulary: Vocabulary, ids: dict[str, int], merges: Merges, leading_space: bool) -> Tokenizer:
    """Build BPE over the characters of the whole text. A character that is not in the vocabulary becomes its bytes."""
    unknown = vocabulary.special_token("unk")
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps = _declared_normalizers(vocabulary)
    if vocabulary.setting("metaspace.prepend_scheme", "") == "first":  # and not again after each special token
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        leading_space = True
    elif leading_space:
        steps.append(normalizers.Prepend(_SPACE))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    backend.decoder = _sentencepiece_decoder(leading_space)
    return backend


def _unigram(vocabulary: Vocabulary) -> Tokenizer:
    """Build T5's algorithm, which picks the tokens whose scores have the highest sum."""
    scores = vocabulary.by_token("scores", float, int)
    if not scores or "unk" not in vocabulary.special_ids:
        raise vocabulary.error("its Unigram vocabulary lacks scores, or an unknown token")
    pieces = list(zip(vocabulary.tokens, map(float, scores), strict=True))
    has_bytes = BYTE in vocabulary.types
    backend = Tokenizer(models.Unigram(pieces, vocabulary.special_ids["unk"], byte_fallback=has_bytes))

    steps = [*_declared_normalizers(vocabulary), *_character_map(vocabulary)]
    leading_space = vocabulary.setting("add_space_prefix", False)
    prepend_scheme = "never"
    if vocabulary.setting("remove_extra_whitespaces", False):
        steps.append(normalizers.Replace(Regex(_EXTRA_SPACES), ""))
        if leading_space:
            prepend_scheme = "always"
    elif leading_space:  # Metaspace would add none to a text that starts with a space
        steps.append(normalizers.Prepend(_SPACE))
    backend.normalizer = normalizers.Sequence(steps)

    tokens_span_words = any(_SPACE in token[1:] for token in vocabulary.tokens)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=prepend_scheme, split=not tokens_span_words)
    backend.decoder = _sentencepiece_decoder(leading_space)
    return backend


def _wordpiece(vocabulary: Vocabulary) -> Tokenizer:
    """Build BERT's algorithm. This also respells `vocabulary.tokens` as BERT spells them."""
    if "unk" not in vocabulary.special_ids:
        raise vocabulary.error("its WordPiece vocabulary lacks an unknown token")
    # Older files do not say, and llama.cpp lowers them all.
    lowercase = vocabulary.setting("normalizer.lowercase", not _is_cased(vocabulary))
    strip_accents = vocabulary.setting("normalizer.strip_accents", lowercase)

    vocabulary.tokens = list(map(_as_wordpiece, vocabulary.tokens, vocabulary.types))
    vocabulary.require_distinct()
    backend = Tokenizer(models.WordPiece(vocabulary.ids_by_token(), unk_token=vocabulary.special_token("unk")))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _is_cased(vocabulary: Vocabulary) -> bool:
    """Only a cased model has a word such as "The"."""
    capitalised = re.compile(f"{_SPACE}[A-Z][a-z]+")
    typed_tokens = zip(vocabulary.tokens, vocabulary.types, strict=True)
    return any(token_type == NORMAL and capitalised.fullmatch(token) for token, token_type in typed_tokens)


def _as_wordpiece(token: str, token_type: int) -> str:
    """llama.cpp marks the pieces that start a word, and BERT those that do not."""
    if token.startswith(_SPACE) and token != _SPACE:
        return token.removeprefix(_SPACE)
    if token_type != NORMAL or re.fullmatch(r"\[.+\]", token):
        return token
    return f"##{token}"


KINDS: dict[str, Callable[[Vocabulary], Tokenizer]] = {
    "gpt2": _byte_level_bpe,
    "llama": _sentencepiece_bpe,
    "gemma4": _gemma4,
    "bert": _wordpiece,
    "t5": _unigram,
}


def _listed_merges(vocabulary: Vocabulary, ids: Mapping[str, int]) -> Merges:
    """The file lists each merge as two tokens with a space between them."""
    listed = vocabulary.array("merges", str)
    if not listed:
        raise vocabulary.error("its BPE vocabulary has no merges")
    merges = []
    for merge in listed:
        gap = merge.find(" ", 1)  # the left token may itself be a space
        left = merge[:gap]
        right = merge[gap + 1 :]
        # A merge can outlive its tokens, where a model's vocabulary was cut down.
        if gap > 0 and left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _merges_from_scores(vocabulary: Vocabulary, ids: Mapping[str, int]) -> Merges:
    """SentencePiece joins whichever two neighbours make the token with the best score, however they divide it."""
    scores = vocabulary.by_token("scores", float, int)
    normal_ids = [token_id for token_id, token_type in enumerate(vocabulary.types) if token_type == NORMAL]
    if not scores or len({scores[token_id] for token_id in normal_ids}) == 1:
        # The converter had no scores. Tokens are in the order in which they are merged, but runs of spaces come last.
        scores = [-token_id if token.strip(_SPACE) else -math.inf for token_id, token in enumerate(vocabulary.tokens)]

    ranked = []
    for token_id in normal_ids:
        token = vocabulary.tokens[token_id]
        if len(token) > _LONGEST_PIECE:
            raise vocabulary.error(f"token {token_id} is over the limit of {_LONGEST_PIECE} characters")
        for cut in range(1, len(token)):
            left = token[:cut]
            if left in ids and token[cut:] in ids:
                # Among equal scores it takes the leftmost pair, so a run of spaces grows from its left end. Putting
                # the longest left token first does the same.
                rank = -scores[token_id], -len(left)
                ranked.append((rank, (left, token[cut:])))
    return [merge for _rank, merge in sorted(ranked)]


def _declared_normalizers(vocabulary: Vocabulary) -> list[Any]:
    """Return the normalizers that the file's `tokenizer.ggml.normalizer.*` keys turn on."""
    steps = {"nfc": normalizers.NFC, "strip_accents": normalizers.StripAccents, "lowercase": normalizers.Lowercase}
    is_qwens = vocabulary.architecture.startswith("qwen") and vocabulary.pre_tokenizer in ("qwen2", "deepseek-r1-qwen")
    defaults = {"nfc": is_qwens}  # that tokenizer composes characters, and older files do not say so
    return [step() for key, step in steps.items() if vocabulary.setting(f"normalizer.{key}", defaults.get(key, False))]


def _character_map(vocabulary: Vocabulary) -> list[Any]:
    """Return the normalizer for SentencePiece's compiled table, if any. It is a trie's length, the trie, and texts."""
    table = bytes(byte & 0xFF for byte in vocabulary.array("precompiled_charsmap", int))  # they may be signed
    if not table:
        return []
    trie_bytes = int.from_bytes(table[:_TRIE_HEADER_BYTES], "little")
    damaged = "tokenizer.ggml.precompiled_charsmap is damaged"
    if not 0 < trie_bytes < len(table) - _TRIE_HEADER_BYTES:
        raise vocabulary.error(f"{damaged} (its length is wrong)")
    try:
        return [normalizers.Precompiled(table)]
    except Exception as error:  # tokenizers raises nothing more specific
        raise vocabulary.error(f"{damaged} ({error})") from None


def _sentencepiece_decoder(leading_space: bool) -> Any:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if leading_space:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)
