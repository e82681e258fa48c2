"""Two checkpoints held against each other, tensor by tensor: the facts that `gpuload diff` prints."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from gpuload import display
from gpuload.lazy import Lazy, slabs
from gpuload.quant.decode import why_undecodable
from gpuload.transfer.call import Call
from gpuload.transfer.plan.targets import Target, make_target, result_dtype
from gpuload.weights import load_targets

VALUES_AT_A_TIME = 1 << 23  # of each checkpoint


class Entry(NamedTuple):
    """What one checkpoint has under a name."""

    format: str
    shape: tuple[int, ...]


class Difference(NamedTuple):
    """How B differs from A in one tensor, or after `fold_differences`, in several alike.

    If A has [3, 4] and B has [3, 5], then `squared_error` is 1, `squared_norm` is 25, and `relative_error` is 0.2.
    """

    name: str
    tensors: int
    a: Entry | None
    b: Entry | None
    why_not_compared: str = ""  # such as "only in A"
    squared_error: float = 0.0  # the sum over its values
    squared_norm: float = 0.0  # of A's values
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
    """A difference for each name that either checkpoint has."""
    found = {}
    for name in (*a, *b):
        entries = [Entry(each[name].format, each[name].shape) if name in each else None for each in (a, b)]
        found[name] = Difference(name, 1, entries[0], entries[1], _why_not_comparable(a.get(name), b.get(name)))

    comparable = [name for name, difference in found.items() if not difference.why_not_compared]
    pairs = ((name, pair) for name in comparable for pair in slabs([a[name], b[name]], VALUES_AT_A_TIME))
    for batch in _batches(pairs):
        targets = []
        for number, (_, (first, second)) in enumerate(batch):
            targets += [_exact_target(f"a{number}", first, device), _exact_target(f"b{number}", second, device)]
        loaded = load_targets(targets, Call())
        for number, (name, _) in enumerate(batch):
            error, norm = _squared_sums(loaded.pop(f"a{number}"), loaded.pop(f"b{number}"))
            so_far = found[name]
            found[name] = so_far._replace(
                squared_error=so_far.squared_error + error, squared_norm=so_far.squared_norm + norm
            )
    return [difference._replace(worst=difference.relative_error) for difference in found.values()]


def _why_not_comparable(a: Lazy | None, b: Lazy | None) -> str:
    if a is None or b is None:
        return "only in B" if a is None else "only in A"
    if a.shape != b.shape:
        return "shapes differ"
    formats = a.stored_as.ingredients | b.stored_as.ingredients
    if any(why_undecodable(format) or format.name == "F4" for format in formats):
        return "cannot be decoded"
    return ""


def _batches(pairs: Iterable[tuple[str, Sequence[Lazy]]]) -> Iterator[list[tuple[str, Sequence[Lazy]]]]:
    """The two files may be in any order, so each load takes the same few slabs from both."""
    batch: list[tuple[str, Sequence[Lazy]]] = []
    values = 0
    for name, pair in pairs:
        size = math.prod(pair[0].shape)
        if batch and values + size > VALUES_AT_A_TIME:
            yield batch
            batch = []
            values = 0
        batch.append((name, pair))
        values += size
    yield batch


def _exact_target(name: str, tensor: Lazy, device: torch.device) -> Target:
    return make_target(name, tensor, device, result_dtype(tensor.stored_as, None, torch.float32))


def _squared_sums(a: torch.Tensor, b: torch.Tensor) -> tuple[float, float]:
    """The sums of squares of B - A and of A. An infinity or a NaN that both have counts in neither."""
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


def fold_differences(differences: Iterable[Difference]) -> list[Difference]:
    """Merge the differences of tensors that `gpuload inspect` would fold into one row in both checkpoints."""
    groups: dict[object, list[Difference]] = defaultdict(list)
    for each in differences:
        pattern = tuple("0" if segment.isascii() and segment.isdigit() else segment for segment in each.name.split("."))
        groups[pattern, each.a, each.b, each.why_not_compared].append(each)
    rows = []
    for members in groups.values():
        (row,) = display.fold_rows(display.Row(each.name, 1, "", (), 0) for each in members)
        rows.append(total(members)._replace(name=row.name))
    return sorted(rows, key=lambda row: row.name)


def total(members: Sequence[Difference]) -> Difference:
    """The difference of several tensors taken together, under the first one's name."""
    return members[0]._replace(
        tensors=sum(each.tensors for each in members),
        squared_error=sum(each.squared_error for each in members),
        squared_norm=sum(each.squared_norm for each in members),
        worst=max(each.worst for each in members),
    )
