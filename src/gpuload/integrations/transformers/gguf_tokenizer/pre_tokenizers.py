"""How byte-level BPE cuts a text into words before it merges, by the name in `tokenizer.ggml.pre`.

A GGUF records only that name. The patterns are those of the models' own tokenizers, in Oniguruma's syntax.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """A rule for cutting text into words. Each pattern in turn cuts every piece so far, at both ends of each match."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is taken as it is, without merging
    adds_bos: bool = False  # where the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or sign that a word takes along
_WORD = _LEAD + r"\p{L}+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_NUMBER = r"\p{N}+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # threes, counted from the right
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_NEWLINES = r"\s*[\r\n]+"
_SPACES = r"\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


def _camel_words(ending: str = "", upper: str = _UPPER, lower: str = _LOWER) -> str:
    """A capital after a small letter starts a new word."""
    return _either(f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}")


def _like_gpt4(digits: str, word: str = _WORD, signs: str = _SIGNS, newlines: str = _NEWLINES) -> str:
    """GPT-4's pattern, with the alternatives that its descendants change."""
    return _either(_CONTRACTION, word, digits, signs, newlines, _SPACES)


def _like_gpt4o(digits: str, ending: str = f"{_CONTRACTION}?") -> str:
    """GPT-4o's pattern, in which a word may end with a contraction."""
    return _either(_camel_words(ending), digits, _SIGNS_AND_SLASHES, _NEWLINES, _SPACES)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _SPACES
_GPT4 = _like_gpt4(_THREE_DIGITS)
_GPT4O = _like_gpt4o(_THREE_DIGITS)
_QWEN2 = _like_gpt4(_DIGIT)
_QWEN35 = _like_gpt4(_DIGIT, word=_LEAD + r"[\p{L}\p{M}]+", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
# The letters that had a case in the Unicode of its day.
_DEEPSEEK_LETTERS = (
    "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943]+"
)
_DEEPSEEK3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK3 = _either(_DEEPSEEK3_WORDS, r" ?[\p{P}\p{S}]+[\r\n]*", _NEWLINES, _SPACES)

_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    "\ufe30-\ufe4f]+|[\u3105-\u312f]+|[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
)
_CHAMELEON = ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2)
_EXAONE_MOE = _like_gpt4(
    _DIGIT,
    word=_LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
    signs=r" ?[^\s\p{L}\p{N}]+[\r\n/]?",
    newlines=r"\s*[\r\n]",
)
_FLINT = _either(_camel_words(f"{_CONTRACTION}?"), r" ?[\p{P}\p{S}]+[\r\n]*", _NEWLINES, _SPACES)
_JAIS2_SPACES = [rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")]
_JAIS2 = _either(_CONTRACTION, _WORD, _THREE_DIGITS, _SIGNS, _NEWLINES, *_JAIS2_SPACES, r"\s")
_KIMI_WORDS = _camel_words(f"{_CONTRACTION}?", rf"[{_UPPER}&&[^\p{{Han}}]]", rf"[{_LOWER}&&[^\p{{Han}}]]")
_KIMI = _either(r"\p{Han}+", _KIMI_WORDS, _THREE_DIGITS, _SIGNS, _NEWLINES, _SPACES)
_SPARK = _either(_DEEPSEEK3_WORDS, r" ?[\p{P}\p{S}]+", r"[\r\n]", _SPACES)

# Each key lists, with spaces between them, the names that share a rule.
_BY_NAMES = {
    # After GPT-2
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling": PreTokenizer((_GPT2,)),
    "gigachat a.x-4.0 mellum modern-bert exaone4": PreTokenizer((_GPT2,)),
    "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((_GPT2,)),
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "chameleon": PreTokenizer(_CHAMELEON, adds_bos=True),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    # After GPT-4
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": PreTokenizer(
        (_GPT4,), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_GPT4,)),
    "glm4 glm5": PreTokenizer((_GPT4,), whole_words=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge": PreTokenizer((_QWEN2,)),
    "megrez stablelm2 hunyuan solar-open grok-2": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "laguna": PreTokenizer((r"\n+", _QWEN2)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_like_gpt4(_DIGIT, newlines=r"\s*[\r\n]"),)),
    "seed-coder": PreTokenizer((_like_gpt4(_DIGIT, signs=r" ?[^\s\p{L}\p{N}]+"),)),
    "ufakzeka": PreTokenizer((_either(_WORD, _DIGIT, _SIGNS, _NEWLINES, _SPACES),)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _like_gpt4(_NUMBER)), whole_words=True),
    "k2-horizon": PreTokenizer((_like_gpt4(_THREE_DIGITS, word=_LEAD + "[\\p{L}\\p{M}\u200c\u200d]+"),)),
    "exaone-moe": PreTokenizer((_EXAONE_MOE,)),
    "jais-2": PreTokenizer((_JAIS2,)),
    # After GPT-4o
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": PreTokenizer((_GPT4O,), whole_words=True),
    "tekken pixtral": PreTokenizer((_like_gpt4o(_DIGIT, ending=""),), whole_words=True, adds_bos=True),
    "tekken-num3": PreTokenizer((_like_gpt4o(_THOUSANDS, ending=""),), whole_words=True, adds_bos=True),
    "tiny_aya cohere2moe": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _like_gpt4o(_DIGIT)), whole_words=True),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "flint": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _FLINT)),
    # After DeepSeek
    "deepseek-llm": PreTokenizer((r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_SIGNS, r"\s+$", _DEEPSEEK_CJK, _NUMBER)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
    "spark2_5": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _SPARK, _DIGIT)),
    "afmoe": PreTokenizer((_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3)),
    # Tokens that span several words
    "superbpe": PreTokenizer((_THOUSANDS,)),
    "zonos3": PreTokenizer((_either(_THREE_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)"),)),
}

PRE_TOKENIZERS = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}

# These merge characters as Gemma 4 does, rather than bytes, and cut nothing.
OF_CHARACTERS = ("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small")
