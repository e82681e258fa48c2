"""Whatever is asked of a QuantTensor, it answers as its dense twin does, or raises."""

import copy
import operator
import os
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils import dlpack
from torch.utils._pytree import tree_leaves, tree_map_only

from files import Blocks, assert_same, randn
from gpuload import QuantTensor
from gpuload.formats import BLOCKS
from gpuload.quant.tensor import wrap

STORED = Blocks.random("Q8_0", 3, 32, 32)
VALUES = STORED.values

VIEWS = {
    "whole": lambda w: w,
    "expert": lambda w: w[1],
    "transposed expert": lambda w: w[2].T,
    "rows": lambda w: w[1, 4:9],
    "row": lambda w: w[2, 3],
    "one value": lambda w: w[2, 3, 4],
    "with gaps": lambda w: w[1:, ::8, 3:20:5],
    "expanded": lambda w: w[1, 2:3, 5:9].expand(4, 4),
    "empty": lambda w: w[1, 2:2],
    "copy": lambda w: w[1, 4:9].clone(),
    "copy of part of a row": lambda w: w[1, 4, 5:9].clone(),
    "cast": lambda w: w[2].double(),
}


def twins(view, device="cpu", transposed=False):
    """A packed view and its dense twin, each on memory of its own."""
    blocks = torch.tensor(STORED.data, device=device).view(3, 32, 34)
    packed = wrap(BLOCKS["Q8_0"], {"blocks": blocks}, (3, 32, 32), (3, 32, 32), torch.float32, transposed)
    dense = (VALUES.mT if transposed else VALUES).clone(memory_format=torch.contiguous_format)
    return VIEWS[view](packed), VIEWS[view](dense.to(device))


def like(w):
    return randn(*w.shape, dtype=w.dtype, seed=1).to(w.device)


def indices(w):
    return torch.tensor([1, 0], device=w.device)


ARGUMENTS = [
    lambda w: (),
    lambda w: (0,),
    lambda w: (1,),
    lambda w: (-1,),
    lambda w: (0.5,),
    lambda w: (0, 1),
    lambda w: (-1, 1, 2),
    lambda w: ([-1],),
    lambda w: ((2, 2), (3, 1)),
    lambda w: ((2, 2), (3, 1), 5),
    lambda w: ((2,), (1,), 1024 + 130),
    lambda w: (torch.float64,),
    lambda w: (torch.int32,),
    lambda w: ("cpu",),
    lambda w: (abs,),
    lambda w: (w,),
    lambda w: (like(w),),
    lambda w: (like(w), like(w)),
    lambda w: (like(w), max),
    lambda w: (like(w) > 0,),
    lambda w: (like(w) > 0, 2.0),
    lambda w: (indices(w),),
    lambda w: (0, indices(w)),
    lambda w: (0, indices(w), 2.0),
]

# They describe the packed tensor itself, or give an address, which no two tensors share.
ABOUT_ITSELF = {"nbytes", "dequantize", "data_ptr", "const_data_ptr", "__repr__", "__str__", "__format__", "__hash__"}
ABOUT_ITSELF |= {"__reduce_ex__", "__sizeof__", "__dir__", "__dict__", "__doc__", "__module__", "__annotations__"}
# Python's own machinery, and torch's for subclasses. PROTOCOLS reaches what users do.
MACHINERY = {"__class__", "__init__", "__new__", "__getstate__", "__setstate__", "__reduce__", "__torch_function__"}
MACHINERY |= {"__torch_dispatch__", "__subclasshook__", "__getattribute__", "__deepcopy__", "__init_subclass__"}
ENDLESS = {"index"}  # torch never returns from it for a tensor of no dimensions, packed or not
UNINITIALISED = {"new", "new_empty", "new_empty_strided", "__array_wrap__"}

PUBLIC = [name for name in dir(torch.Tensor) if name.startswith("__") or not name.startswith("_")]
SWEPT = [name for name in PUBLIC if name not in ABOUT_ITSELF | MACHINERY | ENDLESS]


class Raised:
    def __init__(self, error):
        self.error = error


def outcome(call, tensor):
    """What a call gives, as plain leaves."""
    torch.default_generator.manual_seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = call(tensor)
            if hasattr(result, "__next__"):
                result = list(result)
            return [plain(leaf) for leaf in tree_leaves(result)]
    except Exception as error:
        return Raised(error)


def plain(value):
    if isinstance(value, QuantTensor):
        return value.dequantize()
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        return value[0]
    if isinstance(value, torch.Tensor):
        return value.to_dense() if value.layout != torch.strided else value.detach().clone()
    return value


def differs(got, expected):
    """How a packed outcome departs from the dense one, if it does."""
    if isinstance(got, Raised):
        return None
    if isinstance(expected, Raised):
        # A copy of part of a row keeps the whole row, so as_strided may still find values where the twin has none.
        return None if "out of bounds for storage" in str(expected.error) else f"the twin raises {expected.error!r}"
    if len(got) != len(expected):
        return "another number of results"
    for a, b in zip(got, expected, strict=True):
        if isinstance(b, torch.Tensor | float):
            try:
                torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
            except (AssertionError, TypeError) as error:
                return str(error)
        elif a != b and type(b).__eq__ is not object.__eq__:
            return f"{a!r}, not {b!r}"
    return None


def method(name, arguments):
    def call(tensor):
        found = getattr(tensor, name)
        result = found(*arguments(tensor)) if callable(found) else found
        if name in UNINITIALISED:
            result = tree_map_only(torch.Tensor, lambda t: (tuple(t.shape), t.dtype), result)
        return result, tensor  # the tensor too, so that a write that went nowhere shows

    return call


def test_every_public_method():
    chance = random.Random(int(os.environ.get("GPULOAD_SWEEP_SEED", 0)))
    faults = []
    answered = set()
    for name in SWEPT:
        for number, arguments in enumerate(ARGUMENTS):
            view = chance.choice(list(VIEWS))
            transposed = chance.random() < 0.2
            with torch.inference_mode(chance.random() < 0.5):
                packed, dense = twins(view, transposed=transposed)
                got = outcome(method(name, arguments), packed)
                if isinstance(got, Raised):
                    continue
                answered.add(name)
                if fault := differs(got, outcome(method(name, arguments), dense)):
                    faults.append(f"{name}, arguments {number}, on {view}: {fault}")
    assert not faults, "\n".join(faults)
    assert len(answered) > 350  # raising is allowed, but is no way to pass


def as_data(w):
    holder = torch.zeros(1, dtype=w.dtype, device=w.device)
    holder.data = w
    return holder + 0


def shared_module(w):
    holder = torch.nn.Module()
    holder.weight = torch.nn.Parameter(w, requires_grad=False)
    return holder.share_memory().weight, holder.weight.is_shared()


# Each with whether it must answer for a whole float32 weight on the CPU.
PROTOCOLS = {
    "np.asarray": (np.asarray, True),
    "np.array": (lambda w: np.array(w, np.float64), True),
    "numpy": (lambda w: w.numpy(force=True), True),
    "np.from_dlpack": (np.from_dlpack, False),
    "torch.from_dlpack": (torch.from_dlpack, False),
    "to_dlpack": (lambda w: torch.from_dlpack(dlpack.to_dlpack(w)), False),
    "cuda array interface": (lambda w: w.__cuda_array_interface__["data"], False),
    "memoryview": (lambda w: bytes(memoryview(w)), False),
    "torch.tensor": (torch.tensor, True),
    "torch.asarray": (lambda w: torch.asarray(w, copy=True), True),
    "torch.Tensor": (torch.Tensor, False),
    "as .data": (as_data, False),
    "as a source of set_": (lambda w: like(w).set_(w), True),
    "its storage in set_": (lambda w: like(w).set_(w.untyped_storage(), 0, (4,)) + 0, False),
    "a copy of its storage": (lambda w: w.untyped_storage().clone(), False),
    "sharing its storage": (lambda w: w.untyped_storage().share_memory_(), False),
    "as a source of map_": (lambda w: like(w).map_(w, operator.add), False),
    "as a source of copy_": (lambda w: like(w).copy_(w), True),
    "as a source of setitem": (lambda w: (d := like(w), d.__setitem__(..., w)), True),
    "as_subclass": (lambda w: w.as_subclass(torch.Tensor) + 0, False),
    "unbound apply_": (lambda w: torch.Tensor.apply_(w, abs), False),
    "negated view": (torch._neg_view, False),
    "share_memory": (shared_module, True),
    "pickle": (lambda w: pickle.loads(pickle.dumps(w)), True),
    "copy": (copy.copy, True),
    "deepcopy": (lambda w: (c := copy.deepcopy(w), c.storage_offset(), c.stride()), True),
    "iteration": (iter, True),
    "geometry": (lambda w: (w.storage_offset(), w.stride(), w.is_contiguous()), True),
    "restriding as it is": (lambda w: w.as_strided(w.shape, w.stride(), w.storage_offset()), True),
    "restriding from the start": (lambda w: w.as_strided((3,), (1,), 0), True),
    "restriding a cast of gaps": (lambda w: w[..., ::2].half().as_strided((3,), (1,)), False),
}


@pytest.mark.parametrize("name", PROTOCOLS)
def test_protocols(name, device):
    call, must_answer = PROTOCOLS[name]
    for view in VIEWS:
        packed, dense = twins(view, device)
        got = outcome(call, packed)
        assert differs(got, outcome(call, dense)) is None, view
        if must_answer and view == "whole" and device.type == "cpu":
            assert not isinstance(got, Raised), got.error


def test_chains_of_views_keep_the_twins_geometry():
    steps = [
        lambda w, r: w.select(r.randrange(w.dim()), -1),
        lambda w, r: w.narrow(r.randrange(w.dim()), 1, 2),
        lambda w, r: w[1:],
        lambda w, r: w[..., :: r.randint(1, 3)],
        lambda w, r: w.transpose(r.randrange(w.dim()), -1),
        lambda w, r: w.unsqueeze(0).expand(2, *w.shape),
        lambda w, r: w.view(-1, 4),
        lambda w, r: w.unfold(-1, 3, 2),
        lambda w, r: w.diagonal(1),
        lambda w, r: w.split(2)[-1],
    ]
    for seed in range(300):
        chance = random.Random(seed)
        packed, dense = twins("whole", transposed=seed % 4 == 0)
        for step in chance.choices(steps, k=4):
            draw = chance.random()
            try:
                dense = step(dense, random.Random(draw))
            except (RuntimeError, IndexError, ValueError):
                continue
            packed = step(packed, random.Random(draw))
            assert (packed.stride(), packed.storage_offset()) == (dense.stride(), dense.storage_offset()), seed
            assert torch.equal(packed.dequantize(), dense), seed


def test_a_numpy_array_is_read_only_too():
    with pytest.raises(ValueError, match="read-only"):
        twins("expert")[0].numpy()[0] = 1


@pytest.mark.parametrize("call", [as_data, torch.from_dlpack, lambda w: w.add_(1), lambda w: w.apply_(abs)])
def test_a_refusal_names_unpack(call):
    with pytest.raises((RuntimeError, BufferError), match=r"gpuload\.unpack"):
        call(twins("whole")[0])


def test_packed_data_may_replace_packed_data(device):
    weight = torch.nn.Parameter(twins("whole", device)[0], requires_grad=False)
    other = Blocks.random("Q4_0", 2, 64)
    weight.data = QuantTensor.from_blocks(torch.from_numpy(other.data).to(device), "Q4_0", (2, 64))[1].half()
    assert (weight.format, weight.dtype, weight.shape) == ("Q4_0", torch.float16, (64,))
    assert isinstance(weight, torch.nn.Parameter)
    assert_same(weight + 0, other.values[1].half() + 0)
