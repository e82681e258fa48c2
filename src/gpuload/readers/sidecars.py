"""The JSON files beside the weights."""

import json
from collections.abc import Mapping
from typing import Any

from gpuload.errors import fault
from gpuload.storage.store import Blob, Store

QUANTIZATION_SIDECARS = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
SIDECARS = ("config.json", "generation_config.json", *QUANTIZATION_SIDECARS)

_OLD_SPELLINGS = {"torch_dtype": "dtype", "compression_config": "quantization_config"}
# These describe the files as a whole, and not the language model within them.
_OF_THE_WHOLE = ("dtype", "quantization_config", "model_type", "architectures")


def read_json(blob: Blob) -> dict[str, Any]:
    text = blob.read(0, blob.size)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise fault(blob, f"this is not valid JSON ({error}); mend it or download it again") from None
    if not isinstance(content, dict):
        raise fault(blob, "this is not a JSON object; mend it or download it again")
    return content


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
