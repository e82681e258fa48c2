"""A giant MoE is nearly all experts, and a layer's experts are alike. So only the first is checked and laid out."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuload import lazy
from gpuload.layout.experts import NUMBERED, collected
from gpuload.layout.schemes import bitsandbytes, comfy
from gpuload.lazy import LazyTensor, Stored

# These hold JSON, so experts that have them may differ in ways that no header shows.
_DESCRIPTIONS = (comfy.DESCRIPTION, *bitsandbytes.STATES.values())


class Folded(NamedTuple):
    """A checkpoint's stored tensors, less the experts for which the first stands in."""

    tensors: dict[str, Stored]
    alike: dict[str, tuple[Stored, ...]]  # for each tensor of such a first expert: that of every expert, by number


def folded(tensors: dict[str, Stored], configured: int, variation: Callable[[Stored], object] | None) -> Folded:
    """Experts that differ, or of which some are missing, stay as they are: stacking them one by one says why."""
    # By what precedes "experts.", then by what follows the number, then by the number as it is written.
    layers: dict[str, dict[str, dict[str, Stored]]] = defaultdict(lambda: defaultdict(dict))
    for name, stored in tensors.items():
        before, found, after = name.rpartition("experts.")
        if found:
            number, _, rest = after.partition(".")
            layers[before][rest][number] = stored

    kept = dict(tensors)
    alike = {}
    for projections in layers.values():
        for experts in _if_alike(list(projections.values()), configured, variation):
            alike[experts[0].name] = experts
            for stored in experts[1:]:
                del kept[stored.name]
    return Folded(kept, alike)


def _if_alike(
    projections: list[dict[str, Stored]], configured: int, variation: Callable[[Stored], object] | None
) -> list[tuple[Stored, ...]]:
    """Each of a layer's projections in the order of its experts, or nothing unless all are complete and alike."""
    count = len(projections[0])
    if count < configured:
        return []
    numbers = [str(number) for number in range(count)]
    ordered = []
    for by_number in projections:
        if by_number.keys() != set(numbers):
            return []
        experts = tuple([by_number[number] for number in numbers])
        first = experts[0]
        if not NUMBERED.fullmatch(first.name) or first.name.endswith(_DESCRIPTIONS):
            return []
        if any(stored.shape != first.shape or stored.format is not first.format for stored in experts):
            return []
        if variation:
            usual = variation(first)
            if any(variation(stored) != usual for stored in experts[1:]):
                return []
        ordered.append(experts)
    return ordered


def unfolded(tensors: dict[str, LazyTensor], alike: dict[str, tuple[Stored, ...]]) -> dict[str, LazyTensor]:
    """Each first expert's tensor becomes the stack of all the experts', under the stacked name."""

    def entries() -> Iterator[tuple[str, LazyTensor]]:
        stacks = []
        for name, tensor in tensors.items():
            match = tensor.pieces[0].name in alike and NUMBERED.fullmatch(name)
            if match:
                stacks.append((f"{match['experts']}.{match['rest']}", lazy.stack_alike(tensor, alike)))
            else:
                yield name, tensor
        yield from stacks

    return collected(entries()) if alike else tensors
