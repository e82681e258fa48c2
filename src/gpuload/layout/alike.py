"""The fast way to lay out a giant mixture of experts.

Such a checkpoint is nearly all experts, and the experts of a layer are alike. So `folded` drops all but the first, the
other steps of layout work on that one, and `unfolded` turns the result into the stack of them all. The loops here run
for each stored tensor, so keep them lean.
"""

from collections import defaultdict
from typing import NamedTuple

from gpuload import lazy
from gpuload.layout import Tensors
from gpuload.layout.experts import NUMBERED, collected
from gpuload.layout.schemes import DESCRIPTIONS
from gpuload.layout.schemes.layer import Variation
from gpuload.lazy import Stored

# One tensor of each of a layer's experts, such as `up_proj.weight`, by the expert's number as it is written.
_ByNumber = dict[str, Stored]


class Folded(NamedTuple):
    """A checkpoint's stored tensors, less the experts for which the first stands in."""

    tensors: dict[str, Stored]
    alike: dict[str, tuple[Stored, ...]]  # for each tensor of such a first expert: that of every expert, in order


def folded(tensors: dict[str, Stored], configured: int, variation: Variation | None) -> Folded:
    """Keep only the first expert of each layer whose experts are alike. `configured` is how many it should have.

    Experts that differ, or of which some are missing, stay as they are. Stacking them one by one then says why.
    """
    # By what precedes "experts.", and then by what follows the number.
    layers: dict[str, dict[str, _ByNumber]] = defaultdict(lambda: defaultdict(dict))
    for name, stored in tensors.items():
        layer, is_expert, after = name.rpartition("experts.")
        if is_expert:
            number, _, rest = after.partition(".")
            layers[layer][rest][number] = stored

    kept = dict(tensors)
    alike = {}
    for layer_tensors in layers.values():
        for experts in _in_order_if_alike(list(layer_tensors.values()), configured, variation):
            alike[experts[0].name] = experts
            for stored in experts[1:]:
                del kept[stored.name]
    return Folded(kept, alike)


def _in_order_if_alike(
    layer_tensors: list[_ByNumber], configured: int, variation: Variation | None
) -> list[tuple[Stored, ...]]:
    """Each of a layer's tensors in the order of its experts, or nothing unless all are complete and alike."""
    count = len(layer_tensors[0])
    if count < configured:
        return []
    numbers = [str(number) for number in range(count)]
    ordered = []
    for by_number in layer_tensors:
        if by_number.keys() != set(numbers):
            return []
        experts = tuple([by_number[number] for number in numbers])
        if not _are_alike(experts, variation):
            return []
        ordered.append(experts)
    return ordered


def _are_alike(experts: tuple[Stored, ...], variation: Variation | None) -> bool:
    first = experts[0]
    if not NUMBERED.fullmatch(first.name):  # such as `shared_experts.0`
        return False
    if first.name.endswith(DESCRIPTIONS):  # their JSON may differ in ways that no header shows
        return False
    if any(stored.shape != first.shape or stored.format is not first.format for stored in experts):
        return False
    if variation is None:
        return True
    usual = variation(first)
    return all(variation(stored) == usual for stored in experts[1:])


def unfolded(tensors: Tensors, alike: dict[str, tuple[Stored, ...]]) -> Tensors:
    """Each first expert's tensor becomes the stack of all the experts', under the stacked name."""
    if not alike:
        return tensors
    others = []
    stacks = []
    for name, tensor in tensors.items():
        stands_in = tensor.pieces[0].name in alike
        match = NUMBERED.fullmatch(name) if stands_in else None
        if match:
            stacks.append((f"{match['experts']}.{match['rest']}", lazy.stack_alike(tensor, alike)))
        else:
            others.append((name, tensor))
    return collected(others + stacks)
