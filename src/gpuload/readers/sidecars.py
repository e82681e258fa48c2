"""The JSON files beside the weights."""

import json
import re
from collections.abc import Mapping
from typing import Any

from gpuload.errors import file_error
from gpuload.readers import magic
from gpuload.storage.store import Blob, Store

QUANTIZATION_SIDECARS = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
SIDECARS = ("config.json", "generation_config.json", "adapter_config.json", *QUANTIZATION_SIDECARS)

MAX_JSON_BYTES = 100_000_000
MAX_JSON_VALUES = 16_000_000
MAX_JSON_NESTING = 64

# transformers loops over these counts of a config.json before any weight is compared with them.
_COUNT_LIMITS = {
    re.compile(r"(^|_)(layers?|blocks|depth)$"): 10_000,
    re.compile(r"(^|_)(labels|experts)$"): 1 << 20,
}

_MEND = "mend it or download it again"
_OLD_SPELLINGS = {"torch_dtype": "dtype", "compression_config": "quantization_config"}
# These describe the files as a whole, and not the language model within them.
_OF_THE_WHOLE = ("dtype", "quantization_config", "model_type", "architectures")


def require_few_values(blob: Blob, text: bytes, what: str) -> None:
    """Refuse JSON with too many values, as parsing takes up to 30 times its size. `what` is a message's subject."""
    if len(text) <= MAX_JSON_VALUES:
        return
    most_values = text.count(b",") + text.count(b"[") + text.count(b"{")
    if most_values > MAX_JSON_VALUES:
        raise file_error(blob, f"{what} is over the limit of {MAX_JSON_VALUES} JSON values; {_MEND}")


def _is_too_deep(content: dict[str, Any]) -> bool:
    """Whether JSON is nested over the limit. `json` reads twice the depth that `copy.deepcopy` can follow."""
    containers: list[Any] = [content]  # those at one depth
    for _ in range(MAX_JSON_NESTING):
        deeper = []
        for container in containers:
            members = container.values() if type(container) is dict else container
            deeper += [member for member in members if type(member) in (dict, list)]
        containers = deeper
    return bool(containers)


def _require_sane_counts(blob: Blob, config: Mapping[str, Any]) -> None:
    """Refuse absurd counts of layers, labels or experts, in a configuration or in any that is nested in it."""
    for key, value in config.items():
        if isinstance(value, dict):
            _require_sane_counts(blob, value)
        elif type(value) is int:
            for pattern, limit in _COUNT_LIMITS.items():
                if value > limit and pattern.search(key):
                    raise file_error(blob, f"its {key} is {value}, over the limit of {limit}; {_MEND}")


def parse_json(blob: Blob, text: bytes, what: str = "this") -> dict[str, Any]:
    """Parse a JSON object that is within the limits. `what` is a message's subject."""
    require_few_values(blob, text, what)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise file_error(blob, f"{what} is not valid JSON ({error}); {_MEND}") from None
    if not isinstance(content, dict):
        raise file_error(blob, f"{what} is not a JSON object; {_MEND}")
    if _is_too_deep(content):
        raise file_error(blob, f"{what} is nested over the limit of {MAX_JSON_NESTING} deep; {_MEND}")
    return content


def read_json(blob: Blob) -> dict[str, Any]:
    """Read a file that holds one JSON object, in UTF-8, UTF-16 or UTF-32."""
    if not blob.size:
        raise file_error(blob, f"the file is empty; {_MEND}")
    if blob.size > MAX_JSON_BYTES:
        raise file_error(blob, f"its {blob.size} bytes are over the limit of {MAX_JSON_BYTES} for JSON; {_MEND}")
    text = blob.read(0, blob.size)
    if cause := magic.explain_impostor(text[: magic.HEAD_BYTES], "JSON"):
        raise file_error(blob, cause)
    return parse_json(blob, text)


class Sidecars:
    """A folder's JSON files. Each is read on first use, and only once, so all steps of a load see the same content."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._contents: dict[str, dict[str, Any] | None] = {}

    def get(self, name: str) -> Mapping[str, Any] | None:
        """A file's content, or None if there is no such file. A dangling link is an unfinished download, and raises."""
        if name not in self._contents:
            self._contents[name] = self._read(name)
        return self._contents[name]

    def _read(self, name: str) -> dict[str, Any] | None:
        if not self.store.lists(name):
            return None
        blob = self.store.blob(name)
        content = read_json(blob)
        if name == "config.json":
            _require_sane_counts(blob, content)
        return content

    def settings(self) -> dict[str, Any]:
        """config.json as one flat table, with a multimodal model's `text_config` merged in."""
        config = self.get("config.json") or {}
        outer = _normalize(config)
        text_config = config.get("text_config")
        if not isinstance(text_config, dict):
            return outer
        of_the_whole = {key: outer[key] for key in _OF_THE_WHOLE if key in outer}
        return outer | _normalize(text_config) | of_the_whole


def _normalize(config: Mapping[str, Any]) -> dict[str, Any]:
    """A configuration under today's names, and without the empty values that stand for an absent one."""
    given = {key: value for key, value in config.items() if value is not None and value != {}}
    renamed = {new: given[old] for old, new in _OLD_SPELLINGS.items() if old in given}
    return renamed | given
