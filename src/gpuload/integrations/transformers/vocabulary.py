"""The `tokenizer.*` keys of a GGUF, checked once."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from gpuload.errors import CheckpointError, fault

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # `tokenizer.ggml.token_type`

# The keys that may hold the id of each of transformers' special tokens. The misspelling is llama.cpp's.
_ID_KEYS = {
    "bos": ("bos",),
    "eos": ("eos",),
    "unk": ("unknown",),
    "sep": ("seperator", "separator"),
    "pad": ("padding",),
    "cls": ("cls",),
    "mask": ("mask",),
}
# The converter writes [CLS] and [SEP] as the beginning and the end of the sequence.
_BERT_ID_KEYS = _ID_KEYS | {"bos": (), "eos": (), "cls": ("cls", "bos"), "sep": (*_ID_KEYS["sep"], "eos")}
_DEFAULT_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "cls": 101, "sep": 102, "mask": 103},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
}
_MARKUP = re.compile(r"<.+>|\[.+\]")
_TURN_MARKER = re.compile(r"<\|\w+\|>|<(start|end)_of_turn>")
_NAMED_TEMPLATE = re.compile(r"tokenizer\.chat_template\.(\w+)", re.ASCII)


class Vocabulary:
    """`kind` is `tokenizer.ggml.model`. `tokens` and `types` go by id, and `ids` by role, such as "eos"."""

    def __init__(self, metadata: Mapping[str, Any], file: object) -> None:
        self.metadata = metadata
        self.file = file
        self.kind: str = self.setting("model", "none")
        listed = self.array("tokens", str)
        if self.kind in ("none", "no_vocab") or not listed:
            raise self.refusal("it holds no tokenizer")
        self.tokens: list[str] = [token or f"[EMPTY_{number}]" for number, token in enumerate(listed)]
        self.require_distinct(self.tokens)
        self.types: list[int] = self.by_token("token_type", int) or [NORMAL] * len(self.tokens)
        self.ids = self._special_ids()
        self._mend_types()

    def refusal(self, cause: str) -> CheckpointError:
        return fault(self.file, f"{cause}; take the tokenizer from the original model's folder or Hub id")

    def setting(self, key: str, default: Any) -> Any:
        """The value of `tokenizer.ggml.KEY`, which must be of the default's type."""
        value = self.metadata.get(f"tokenizer.ggml.{key}", default)
        if type(value) is not type(default):
            raise self.refusal(f"tokenizer.ggml.{key} is not of type {type(default).__name__}")
        return value

    def array(self, key: str, *item_types: type) -> list[Any]:
        """It is empty if the key is absent."""
        values: list[Any] = self.setting(key, [])
        if values and type(values[0]) not in item_types:  # a GGUF's array has one type
            raise self.refusal(f"tokenizer.ggml.{key} is not an array of {item_types[0].__name__}")
        return values

    def by_token(self, key: str, *item_types: type) -> list[Any]:
        """An array with an entry for each token, or an empty one."""
        values = self.array(key, *item_types)
        if 0 < len(values) < len(self.tokens):
            raise self.refusal(f"tokenizer.ggml.{key} has {len(values)} entries for {len(self.tokens)} tokens")
        return values[: len(self.tokens)]

    def require_distinct(self, tokens: list[str]) -> None:
        if len(set(tokens)) < len(tokens):
            repeated, _ = Counter(tokens).most_common(1)[0]
            raise self.refusal(f"its vocabulary has the token '{repeated[:80]}' more than once")

    def token(self, role: str) -> str | None:
        return self.tokens[self.ids[role]] if role in self.ids else None

    def chat_templates(self) -> dict[str, str]:
        """By name. Most files have only "default"."""
        keys = {match[1]: match[0] for match in map(_NAMED_TEMPLATE.fullmatch, self.metadata) if match}
        keys["default"] = "tokenizer.chat_template"
        templates = {name: self.metadata[key] for name, key in keys.items() if key in self.metadata}
        if not all(isinstance(template, str) for template in templates.values()):
            raise self.refusal("its chat template is not text")
        return templates

    def _special_ids(self) -> dict[str, int]:
        defaults = _DEFAULT_IDS.get(self.kind, {})
        id_keys = _BERT_ID_KEYS if self.kind == "bert" else _ID_KEYS
        ids = {}
        for role, keys in id_keys.items():
            choices = [self.setting(f"{key}_token_id", -1) for key in keys]
            # Like llama.cpp, pass over an id that is out of range: some converters write -1 or 2^32 - 1 for none.
            valid = [number for number in (*choices, defaults.get(role, -1)) if 0 <= number < len(self.tokens)]
            if valid:
                ids[role] = valid[0]
        return ids

    def _mend_types(self) -> None:
        """Older converters left some markers as ordinary tokens, which no text would ever be encoded to."""
        named = set(self.ids.values())
        for number, token in enumerate(self.tokens):
            if self.types[number] != NORMAL or token[0] not in "<[":
                continue
            if _TURN_MARKER.fullmatch(token) or (number in named and _MARKUP.fullmatch(token)):
                self.types[number] = CONTROL
