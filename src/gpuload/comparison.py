"""Two checkpoints held against each other, tensor by tensor: the facts that `gpuload diff` prints."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from gpuload import display
from gpuload.lazy import Lazy, slabs
from gpuload.quant.decode import undecodable
from gpuload.transfer.call import Call
from gpuload.transfer.plan.targets import Target, make_target, result_dtype
from gpuload.weights import load_targets

_VALUES_AT_A_TIME = 1 << 23  # of each checkpoint


class Side(NamedTuple):
    """What one checkpoint has under a name."""

    format: str
    shape: tuple[int, ...]


class Difference(NamedTuple):
    """One tensor, or after `folded`, several alike."""

    name: str
    tensors: int
    a: Side | None
    b: Side | None
    obstacle: str = ""  # why the values were not compared
    squared_error: float = 0.0  # the sum over its values
    squared_norm: float = 0.0  # of A's
    worst: float = 0.0  # the largest relative error of one tensor

    @property
    def relative_error(self) -> float:
        return relative_error(self.squared_error, self.squared_norm)


def relative_error(squared_error: float, squared_norm: float) -> float:
    """|B - A| / |A|. It is infinite if A is all zero and B is not, or if they differ where either is not finite."""
    if not squared_error:
        return 0.0
    return math.sqrt(squared_error / squared_norm) if squared_norm and math.isfinite(squared_error) else math.inf


def compare(a: Mapping[str, Lazy], b: Mapping[str, Lazy], device: torch.device) -> list[Difference]:
    """One for each name that either has."""
    found = {}
    for name in (*a, *b):
        sides = [Side(each[name].format, each[name].shape) if name in each else None for each in (a, b)]
        found[name] = Difference(name, 1, sides[0], sides[1], _obstacle(a.get(name), b.get(name)))

    comparable = [name for name, difference in found.items() if not difference.obstacle]
    pairs = ((name, pair) for name in comparable for pair in slabs([a[name], b[name]], _VALUES_AT_A_TIME))
    for batch in _batches(pairs):
        targets = []
        for number, (_, (first, second)) in enumerate(batch):
            targets += [_exactly(f"a{number}", first, device), _exactly(f"b{number}", second, device)]
        loaded = load_targets(targets, Call())
        for number, (name, _) in enumerate(batch):
            error, norm = _squared_sums(loaded.pop(f"a{number}"), loaded.pop(f"b{number}"))
            so_far = found[name]
            found[name] = so_far._replace(
                squared_error=so_far.squared_error + error, squared_norm=so_far.squared_norm + norm
            )
    return [difference._replace(worst=difference.relative_error) for difference in found.values()]


def _obstacle(a: Lazy | None, b: Lazy | None) -> str:
    if a is None or b is None:
        return "only in B" if a is None else "only in A"
    if a.shape != b.shape:
        return "shapes differ"
    formats = a.stored_as.ingredients | b.stored_as.ingredients
    if any(undecodable(format) or format.name == "F4" for format in formats):
        return "cannot be decoded"
    return ""


def _batches(pairs: Iterable[tuple[str, Sequence[Lazy]]]) -> Iterator[list[tuple[str, Sequence[Lazy]]]]:
    """The two files may be in any order, so each load takes the same few slabs from both."""
    batch: list[tuple[str, Sequence[Lazy]]] = []
    values = 0
    for name, pair in pairs:
        size = math.prod(pair[0].shape)
        if batch and values + size > _VALUES_AT_A_TIME:
            yield batch
            batch = []
            values = 0
        batch.append((name, pair))
        values += size
    yield batch


def _exactly(name: str, tensor: Lazy, device: torch.device) -> Target:
    return make_target(name, tensor, device, result_dtype(tensor.stored_as, None, torch.float32))


def _squared_sums(a: torch.Tensor, b: torch.Tensor) -> tuple[float, float]:
    """Of B - A, and of A. An infinity or a NaN that both have is no error, and is left out of the norm."""
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    a = a.to(wide)
    b = b.to(wide)
    error = (b - a).norm().item()
    if not math.isfinite(error):
        is_alike = (a == b) | (a.isnan() & b.isnan())
        error = (b - a).masked_fill(is_alike, 0).norm().item()
        a = a.masked_fill(~a.isfinite(), 0)
    norm = a.norm().item()
    return math.inf if math.isnan(error) else error * error, norm * norm


def folded(differences: Iterable[Difference]) -> list[Difference]:
    """One for the tensors that `gpuload inspect` would fold in both checkpoints."""
    groups: dict[object, list[Difference]] = defaultdict(list)
    for each in differences:
        pattern = tuple("0" if segment.isascii() and segment.isdigit() else segment for segment in each.name.split("."))
        groups[pattern, each.a, each.b, each.obstacle].append(each)
    rows = []
    for members in groups.values():
        (row,) = display.fold_rows(display.Row(each.name, 1, "", (), 0) for each in members)
        rows.append(total(members)._replace(name=row.name))
    return sorted(rows, key=lambda row: row.name)


def total(members: Sequence[Difference]) -> Difference:
    """Their values as one, under the first's name."""
    return members[0]._replace(
        tensors=sum(each.tensors for each in members),
        squared_error=sum(each.squared_error for each in members),
        squared_norm=sum(each.squared_norm for each in members),
        worst=max(each.worst for each in members),
    )
