"""Tiny tokenizers of each kind, made by transformers' own classes, and what llama.cpp's converter writes for them."""

import functools
import json
import string

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then it's gone.",
    "Hello there, world! In 2024 the other 12345 foxes weren't there.",
    "def main():\n    return the_thing  # here\n\n",
    "Café naïve мир 中文",
]
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
CHAT = [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": "the fox"}]
SPACE = "\u2581"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def _trained(pre_tokenizer, alphabet=()):
    """The tokens and merges of BPE on the corpus."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=list(alphabet), show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [tuple(merge) for merge in model["merges"]]


def _numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}


def _metadata(tokenizer, kind, **keys):
    """Adds a turn marker, a word and a chat template to the tokenizer, and describes the result."""
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.add_tokens([transformers.AddedToken("<think>", normalized=False)])
    tokenizer.chat_template = TEMPLATE
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    types = [BYTE if token in BYTES else NORMAL for token in tokens]
    for number, added in tokenizer.added_tokens_decoder.items():
        types[number] = CONTROL if added.special else USER_DEFINED
    names = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
    for role, name in names.items():
        if getattr(tokenizer, f"{role}_token") is not None:
            keys[f"{name}_token_id"] = getattr(tokenizer, f"{role}_token_id")
    keys = {"model": kind, "tokens": tokens, "token_type": types} | keys
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": TEMPLATE}


def byte_level():
    tokens, merges = _trained(pre_tokenizers.ByteLevel(False, use_regex=False), pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.GPT2Tokenizer(vocab=_numbered([*tokens, "<|endoftext|>"]), merges=merges)
    return tokenizer, _metadata(tokenizer, "gpt2", pre="gpt-2", merges=[" ".join(merge) for merge in merges])


def roberta():
    tokens, merges = _trained(pre_tokenizers.ByteLevel(False), pre_tokenizers.ByteLevel.alphabet())
    vocabulary = _numbered(["<s>", "<pad>", "</s>", "<unk>", *tokens, "<mask>"])
    mask = transformers.AddedToken("<mask>", lstrip=True, special=True)
    tokenizer = transformers.RobertaTokenizer(vocab=vocabulary, merges=merges, mask_token=mask)
    keys = {"merges": [" ".join(merge) for merge in merges], "add_bos_token": True, "add_eos_token": True}
    return tokenizer, _metadata(tokenizer, "gpt2", pre="roberta-bpe", **keys)


def sentencepiece():
    """The file has scores in place of merges, and here the ids are not in their order."""
    tokens, merges = _trained(pre_tokenizers.Metaspace())
    vocabulary = _numbered(["<unk>", "<s>", "</s>", *BYTES, *sorted(tokens)])
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    metadata = _metadata(tokenizer, "llama", **{"metaspace.prepend_scheme": "first"})
    scores = [-float(tokens.index(token)) if token in tokens else 0.0 for token in metadata["tokenizer.ggml.tokens"]]
    return tokenizer, metadata | {"tokenizer.ggml.scores": scores}


def gemma4():
    tokens, merges = _trained(pre_tokenizers.Metaspace(prepend_scheme="never", split=False))
    vocabulary = _numbered(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *BYTES, *tokens])
    tokenizer = transformers.GemmaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    return tokenizer, _metadata(tokenizer, "gemma4", merges=[" ".join(merge) for merge in merges], add_bos_token=False)


def wordpiece(lowercase=True):
    words = ["the", "quick", "fox", "##es", "hello", "cafe", "##ing", "中", *string.punctuation]
    words += [] if lowercase else ["The", "Hello", "Café"]
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    vocabulary = _numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *letters])
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, do_lower_case=lowercase)
    metadata = _metadata(tokenizer, "bert", bos_token_id=2, token_type_count=2)
    for number, token in enumerate(tokens := metadata["tokenizer.ggml.tokens"]):
        if metadata["tokenizer.ggml.token_type"][number] != CONTROL:
            tokens[number] = token[2:] if token.startswith("##") else SPACE + token
    return tokenizer, metadata


def unigram():
    tokens, _ = _trained(pre_tokenizers.Metaspace())
    scored = [(token, -1 - (number * 37 % 101) / 16) for number, token in enumerate(tokens) if "\n" not in token]
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *scored]
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    keys = {"add_space_prefix": True, "remove_extra_whitespaces": True, "precompiled_charsmap": NEWLINE_TO_SPACE}
    return tokenizer, _metadata(tokenizer, "t5", scores=[score for _, score in pieces] + [-1000.0] * 2, **keys)


def _one_replacement(old, new):
    """SentencePiece's compiled character map, a double-array trie, for one ASCII character."""
    units = [0] * 1024
    units[0] = 256 << 10  # the root's children are at 256 ^ byte
    place = 256 ^ ord(old)
    units[place] = ((place ^ 512) << 10) | (1 << 8) | ord(old)  # it has a leaf, at 512
    units[512] = 1 << 31  # whose text is at offset 0
    return b"".join(number.to_bytes(4, "little") for number in (4 * len(units), *units)) + new.encode() + b"\0"


NEWLINE_TO_SPACE = list(_one_replacement("\n", " "))

KINDS = {
    "byte-level": byte_level,
    "roberta": roberta,
    "sentencepiece": sentencepiece,
    "gemma4": gemma4,
    "wordpiece": wordpiece,
    "cased wordpiece": lambda: wordpiece(lowercase=False),
    "unigram": unigram,
}


@functools.cache
def made(kind):
    """A tokenizer of one of the `KINDS` and its metadata, built once. Do not change them."""
    return KINDS[kind]()


def chat_metadata():
    """A tokenizer of 96 tokens with a chat template, to suit the tiny models of `llama_cpp.CASES`."""
    characters = [SPACE, *string.ascii_letters, *string.digits, *string.punctuation]
    tokens = ["<unk>", "<s>", "</s>", "<|turn|>", f"{SPACE}a", *characters][:96]
    keys = {"model": "llama", "tokens": tokens, "token_type": [UNKNOWN, *[CONTROL] * 3, *[NORMAL] * 92]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": TEMPLATE}
