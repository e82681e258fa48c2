"""The JSON files beside the weights."""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any

from gpuload.errors import fault
from gpuload.readers import sniff
from gpuload.storage.store import Blob, Store

QUANTIZATION_SIDECARS = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
SIDECARS = ("config.json", "generation_config.json", "adapter_config.json", *QUANTIZATION_SIDECARS)

MAX_JSON_BYTES = 100_000_000
MAX_JSON_VALUES = 16_000_000
MAX_JSON_NESTING = 64

_MEND = "mend it or download it again"
_OLD_SPELLINGS = {"torch_dtype": "dtype", "compression_config": "quantization_config"}
# These describe the files as a whole, and not the language model within them.
_OF_THE_WHOLE = ("dtype", "quantization_config", "model_type", "architectures")


def require_modest(blob: Blob, text: bytes, what: str) -> None:
    """Python takes up to 30 times a JSON text's size for its values, so they are counted first, from above."""
    if len(text) <= MAX_JSON_VALUES:
        return
    if sum(map(text.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise fault(blob, f"{what} is over the limit of {MAX_JSON_VALUES} JSON values; {_MEND}")


def _is_too_deep(content: dict[str, Any]) -> bool:
    """`json` reads twice the depth that `copy.deepcopy` can follow."""
    level: list[Any] = [content]
    for _ in range(MAX_JSON_NESTING):
        members = chain.from_iterable(item.values() if type(item) is dict else item for item in level)
        level = [member for member in members if type(member) in (dict, list)]
    return bool(level)


def parse_json(blob: Blob, text: bytes, what: str = "this") -> dict[str, Any]:
    """An object, within the limits. `what` is the subject of a message."""
    require_modest(blob, text, what)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise fault(blob, f"{what} is not valid JSON ({error}); {_MEND}") from None
    if not isinstance(content, dict):
        raise fault(blob, f"{what} is not a JSON object; {_MEND}")
    if _is_too_deep(content):
        raise fault(blob, f"{what} is nested over the limit of {MAX_JSON_NESTING} deep; {_MEND}")
    return content


def read_json(blob: Blob) -> dict[str, Any]:
    if blob.size > MAX_JSON_BYTES:
        raise fault(blob, f"its {blob.size} bytes are over the limit of {MAX_JSON_BYTES} for JSON; {_MEND}")
    text = blob.read(0, blob.size)
    if cause := sniff.impostor(text[: sniff.HEAD_BYTES], "JSON"):
        raise fault(blob, cause)
    return parse_json(blob, text)


class Sidecars:
    """Each file is read on first use, and only once, so every step of a load sees the same content."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._contents: dict[str, dict[str, Any] | None] = {}

    def get(self, name: str) -> Mapping[str, Any] | None:
        """None if there is no such file. A dangling link is an unfinished download, and raises."""
        if name not in self._contents:
            self._contents[name] = read_json(self.store.blob(name)) if self.store.lists(name) else None
        return self._contents[name]

    def settings(self) -> dict[str, Any]:
        """config.json as one flat table, with a multimodal model's `text_config` merged in."""
        config = self.get("config.json") or {}
        top = _respelled(config)
        text = config.get("text_config")
        if not isinstance(text, dict):
            return top
        of_the_whole = {key: top[key] for key in _OF_THE_WHOLE if key in top}
        return top | _respelled(text) | of_the_whole


def _respelled(config: Mapping[str, Any]) -> dict[str, Any]:
    """Under today's names, and without the empty values that stand for an absent one."""
    given = {key: value for key, value in config.items() if value is not None and value != {}}
    renamed = {new: given[old] for old, new in _OLD_SPELLINGS.items() if old in given}
    return renamed | given
