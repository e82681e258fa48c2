"""The `tokenizer.*` keys of a GGUF, checked once."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from gpuload.errors import CheckpointError, file_error
from gpuload.layout.llama_cpp.families import family_of

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # `tokenizer.ggml.token_type`

# For each of transformers' special tokens, the keys `tokenizer.ggml.KEY_token_id` that may hold its id.
_ID_KEYS = {
    "bos": ("bos",),
    "eos": ("eos",),
    "unk": ("unknown",),
    "sep": ("seperator", "separator"),  # the misspelling is llama.cpp's
    "pad": ("padding",),
    "cls": ("cls",),
    "mask": ("mask",),
}
# The converter writes [CLS] and [SEP] as the beginning and the end of the sequence.
_BERT_ID_KEYS = _ID_KEYS | {"bos": (), "eos": (), "cls": ("cls", "bos"), "sep": (*_ID_KEYS["sep"], "eos")}
# llama.cpp's, for each kind of tokenizer.
_DEFAULT_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "cls": 101, "sep": 102, "mask": 103},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
}
# Where neither the file nor its family names the pre-tokenizer, the id of one token may show it.
_PRE_TOKENIZERS_BY_TOKEN = {("<|begin_of_text|>", 128000): "llama-bpe", ("<|im_start|>", 151644): "qwen2"}
_NO_ID = -1
_MOST_SHOWN = 80  # characters of a token, in a message
_MARKUP = re.compile(r"<.+>|\[.+\]")
_TURN_MARKER = re.compile(r"<\|\w+\|>|<(start|end)_of_turn>")
_NAMED_TEMPLATE = re.compile(r"tokenizer\.chat_template\.(?P<name>\w+)", re.ASCII)  # the name becomes a file's


class Vocabulary:
    """A GGUF's tokens and its settings for them.

    Attributes:
        kind: `tokenizer.ggml.model`, such as "gpt2".
        pre_tokenizer: `tokenizer.ggml.pre`, which names the rule that cuts text into words. Empty if it is unknown.
        tokens: The text of each token, by id.
        types: The type of each token, such as NORMAL, by id.
        special_ids: The ids of the special tokens, by role, such as "eos".
        file: How errors name the GGUF.
    """

    def __init__(self, metadata: Mapping[str, Any], file: object) -> None:
        self.metadata = metadata
        self.file = file
        self.architecture = str(metadata.get("general.architecture"))
        self.kind: str = self.setting("model", "none")
        listed = self.array("tokens", str)
        if self.kind in ("none", "no_vocab") or not listed:
            raise self.error("it holds no tokenizer")
        # An empty token needs some text, or the ids after it could not be kept.
        self.tokens: list[str] = [token or f"[EMPTY_{token_id}]" for token_id, token in enumerate(listed)]
        self.require_distinct()
        self.pre_tokenizer = self._find_pre_tokenizer()
        if self.kind == "llama" and self.pre_tokenizer == "gemma4" and self.array("merges", str):
            self.kind = "gemma4"  # Ollama's, whose scores are only the ids
        self.types: list[int] = self.by_token("token_type", int) or [NORMAL] * len(self.tokens)
        self.special_ids = self._find_special_ids()
        self._repair_types()

    def error(self, cause: str) -> CheckpointError:
        return file_error(self.file, f"{cause}; take the tokenizer from the original model's folder or Hub id")

    def setting(self, key: str, default: Any) -> Any:
        """The value of `tokenizer.ggml.KEY`, which must be of the default's type."""
        value = self.metadata.get(f"tokenizer.ggml.{key}", default)
        if type(value) is not type(default):
            raise self.error(f"tokenizer.ggml.{key} is not of type {type(default).__name__}")
        return value

    def array(self, key: str, *item_types: type) -> list[Any]:
        """Return a list whose items must be of one of these types. It is empty if the key is absent."""
        values: list[Any] = self.setting(key, [])
        if values and type(values[0]) not in item_types:  # a GGUF's array has one type
            raise self.error(f"tokenizer.ggml.{key} is not an array of {item_types[0].__name__}")
        return values

    def by_token(self, key: str, *item_types: type) -> list[Any]:
        """Return a list with an entry for each token. It is empty if the key is absent."""
        values = self.array(key, *item_types)
        if 0 < len(values) < len(self.tokens):
            raise self.error(f"tokenizer.ggml.{key} has {len(values)} entries for {len(self.tokens)} tokens")
        return values[: len(self.tokens)]

    def require_distinct(self) -> None:
        if len(set(self.tokens)) < len(self.tokens):
            [(repeated, _count)] = Counter(self.tokens).most_common(1)
            raise self.error(f"its vocabulary has the token '{repeated[:_MOST_SHOWN]}' more than once")

    def ids_by_token(self) -> dict[str, int]:
        return {token: token_id for token_id, token in enumerate(self.tokens)}

    def special_token(self, role: str) -> str | None:
        return self.tokens[self.special_ids[role]] if role in self.special_ids else None

    def chat_templates(self) -> dict[str, str]:
        """Return the chat templates by name. Most files have only "default"."""
        templates = {}
        for key in self.metadata:
            named = _NAMED_TEMPLATE.fullmatch(key)
            if named:
                templates[named["name"]] = self.metadata[key]
        if "tokenizer.chat_template" in self.metadata:
            templates["default"] = self.metadata["tokenizer.chat_template"]
        if not all(isinstance(template, str) for template in templates.values()):
            raise self.error("its chat template is not text")
        return templates

    def _find_pre_tokenizer(self) -> str:
        named: str = self.setting("pre", "")
        if named in ("", "default"):  # old files name none, and Ollama writes "default" for one that it does not know
            named = family_of(self.metadata).pre_tokenizer
        if named:
            return named
        for (token, token_id), rule in _PRE_TOKENIZERS_BY_TOKEN.items():
            if self.tokens[token_id : token_id + 1] == [token]:
                return rule
        return ""

    def _find_special_ids(self) -> dict[str, int]:
        defaults = _DEFAULT_IDS.get(self.kind, {})
        id_keys = _BERT_ID_KEYS if self.kind == "bert" else _ID_KEYS
        special_ids = {}
        for role, keys in id_keys.items():
            candidates = [self.setting(f"{key}_token_id", _NO_ID) for key in keys]
            candidates.append(defaults.get(role, _NO_ID))
            # Like llama.cpp, pass over an id that is out of range: some converters write -1 or 2^32 - 1 for none.
            valid = [token_id for token_id in candidates if 0 <= token_id < len(self.tokens)]
            if valid:
                special_ids[role] = valid[0]
        return special_ids

    def _repair_types(self) -> None:
        """Older converters left some markers as ordinary tokens, which no text would ever be encoded to."""
        has_role = set(self.special_ids.values())
        for token_id, token in enumerate(self.tokens):
            if self.types[token_id] != NORMAL or not token.startswith(("<", "[")):
                continue
            if _TURN_MARKER.fullmatch(token) or (token_id in has_role and _MARKUP.fullmatch(token)):
                self.types[token_id] = CONTROL
