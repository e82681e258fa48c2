"""What the library that defines a module says about loading it, in terms that need no such library."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from gpuload import lazy
from gpuload.lazy import Lazy


@dataclass
class Conversion:
    """A checkpoint's tensors under the names, and in the forms, that a module holds.

    If a module holds a stored "qkv" as three matrices, `tensors` has a slice of it for each of "q", "k" and "v", and
    `stored_names` maps all three to "qkv".
    """

    tensors: dict[str, Lazy] = field(default_factory=dict)
    stored_names: dict[str, str] = field(default_factory=dict)  # what the checkpoint calls each, for messages
    errors: dict[str, str] = field(default_factory=dict)  # why a tensor could not be given its form

    def add(self, name: str, tensor: Lazy, stored_name: str) -> None:
        """If two tensors come to have one name, the renamed one goes back to its stored name, and is unexpected."""
        if name in self.tensors:
            if name == stored_name:
                self._undo_renaming(name)
            else:
                name = stored_name
        if name in self.tensors:
            raise lazy.tensor_error(tensor, f"both it and '{self.stored_names[name]}' would fill '{name}'; select one")
        self.tensors[name] = tensor
        self.stored_names[name] = stored_name

    def _undo_renaming(self, name: str) -> None:
        stored_name = self.stored_names.pop(name)
        self.add(stored_name, self.tensors.pop(name), stored_name)


class Conventions(NamedTuple):
    """A library's rules for one module. For a plain module, every field is empty.

    A Llama with a tied head has `ties={"lm_head.weight": "model.embed_tokens.weight"}` and
    `unsplit_classes=["LlamaDecoderLayer"]`.
    """

    convert: Callable[[Mapping[str, Lazy], Collection[str]], Conversion] | None  # takes stored tensors, and the keys
    ties: Mapping[str, str]  # for each key that is declared to be a copy, the key of its original
    ignored_names: Collection[str]  # regular expressions for stored tensors that the module does without
    float32_paths: Callable[[torch.dtype], set[str]]  # the tensors that stay in float32 in a module of that dtype
    unsplit_classes: Collection[str]  # a submodule of one of these classes must be on one device
    tables: Collection[str]  # how the paths end of lookup tables that are no `nn.Embedding`
    has_adapter: bool  # then only the adapter is trained
