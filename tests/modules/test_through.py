"""`load_through` against the same loaders on real tensors."""

import copy
import ctypes
import gc
import io
import os
import queue
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.dlpack import to_dlpack
from tqdm import tqdm

import gpuload
import llama_cpp
from files import Blocks, assert_same, randn, write_gguf, write_safetensors
from gpuload.checkpoint import tensors_of
from gpuload.modules.through import copies, read_ahead
from servers import serving


def module(device="cpu", **shapes):
    model = nn.Module()
    for name, shape in (shapes or {"p": (8, 8), "q": (8, 8)}).items():
        tensor = shape if isinstance(shape, torch.Tensor) else torch.ones(shape)
        model.register_parameter(name, nn.Parameter(tensor.to(device), requires_grad=False))
    return model


def traits(tensor):
    return type(tensor), tensor.requires_grad, tensor.stride(), tensor.device


def check(loader, source, values, make=module, device="cpu", **options):
    """The loader leaves the same model, and returns the same, as it does with real tensors."""
    expected, model = make(device), make(device)
    with torch.no_grad():
        returned = loader(expected, {name: tensor.to(device, copy=True) for name, tensor in values.items()})
    got = gpuload.load_through(model, source, lambda weights: loader(model, dict(weights)), **options)
    ours, theirs = model.state_dict(keep_vars=True), expected.state_dict(keep_vars=True)
    assert_same(ours, theirs)
    assert list(map(traits, ours.values())) == list(map(traits, theirs.values()))
    return got, returned


@pytest.fixture
def bytes_read(monkeypatch):
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append((got := preadv(*args)) * (got > 1)) or got)
    return counts  # less the single bytes that test the page cache


# Loaders that a trace could get wrong

LOADERS = []
POOL = ThreadPoolExecutor(1)


def loader(function):
    LOADERS.append(function)
    return function


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *args).result()


with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
    SCRIPT = torch.jit.CompilationUnit("def add_twice(a, b):\n    return a.add_(b * 2)\n")


def in_an_extension(function, *args):
    """As C++ calls an operator: no torch function mode sees it."""
    with torch._C.DisableTorchFunction():
        return function(*args)


def by_a_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock.release, lock.acquire


def by_a_simple_queue():
    signals = queue.SimpleQueue()
    return lambda: signals.put(None), signals.get


def by_a_flag():
    flag = []

    def poll():
        while not flag:
            time.sleep(0.001)

    return lambda: flag.append(True), poll


SIGNALS = [by_a_lock, by_a_simple_queue, by_a_flag]


@contextmanager
def waiting_thread(signal, daemon=False):
    """Gives a function that has the thread make one call, and raises what that does."""
    wake, wait = signal()
    job, errors = [], []

    def work():
        wait()
        try:
            job and job[0](*job[1:])
        except RuntimeError as error:
            errors.append(error)

    def call(*function_and_args):
        job.extend(function_and_args)
        wake()
        thread.join()
        if errors:
            raise errors[0]

    thread = threading.Thread(target=work, daemon=daemon)
    thread.start()
    try:
        yield call
    finally:
        if not job:
            call()


@loader
def reads_back(m, w):
    m.p.copy_(w["a"])
    m.p.copy_(m.p * 3)
    m.q.copy_(w["b"])
    m.q[0].fill_(m.q.tolist()[1][2])


@loader
def writes_twice(m, w):
    m.p.copy_(w["b"])
    m.p[2:6, 1:3].copy_(w["a"][:4, :2])
    m.p[3] = w["a"][0]
    m.p[:, 2:4].zero_()
    for row in range(8):
        m.q[0] = w["a"][row]


@loader
def changes_a_tensor_in_place(m, w):
    view, clone = w["a"][:4], w["a"].clone()
    m.q[:4].copy_(view)
    w["a"].mul_(2)
    m.p[:4].copy_(view)
    m.p[4:].copy_(clone[4:])
    w["b"].t_()
    m.q[4:].copy_(w["b"][4:])


@loader
def copies_one_tensor_into_another(m, w):
    w["a"][:4].copy_(w["b"][4:])
    w["a"][4] = w["b"][0]
    m.p.copy_(w["a"])


@loader
def computes(m, w):
    m.p.copy_(torch.cat([w["a"][:4], w["b"][[7, 1, 2, 3]]]))
    m.q.add_(torch.empty_like(w["a"]).copy_(w["a"]), alpha=w["b"][0, 0].item())


@loader
def reinterprets_and_casts(m, w):
    m.p.view(torch.uint8)[:, :16].copy_(w["a"].view(torch.uint8)[:, 16:])
    m.q.copy_(w["b"].half().T.contiguous())


@loader
def overflows(m, w):
    m.p.data = m.p.half()
    m.p.copy_(w["huge"])


@loader
def replaces_data(m, w):
    m.p.copy_(w["b"])
    m.p.data = w["a"].T
    m.q.set_(w["b"])


@loader
def exchanges_data(m, w):
    m.p.copy_(w["a"])
    m.p.data, m.q.data = m.q.data, m.p.data
    m.q[0].neg_()


@loader
def sets_a_parameter_to_another(m, w):
    m.p.copy_(w["a"])
    m.q.set_(m.p)
    m.q[0].neg_()


class Tagged(nn.Parameter):
    pass


@loader
def keeps_tensors(m, w):
    m.p = nn.Parameter(w["a"])
    m.q = Tagged(w["b"][:4], requires_grad=False)
    m.r = nn.Parameter(w["a"][1], requires_grad=False)
    m.register_buffer("kept", w["huge"].T[2:])
    m.register_buffer("copied", copy.deepcopy(w["b"]))


@loader
def assigns_a_state_dict(m, w):
    m.load_state_dict({"p": w["a"], "q": w["b"]}, assign=True)


@loader
def loads_a_state_dict(m, w):
    m.load_state_dict({"p": w["a"], "q": w["b"]})


@loader
def copies_a_parameter(m, w):
    staging = torch.zeros_like(m.p)
    staging[2:].copy_(w["a"][:6])
    m.p.copy_(w["b"])
    m.p.copy_(staging)
    staging[3] = w["b"][0]
    m.q.copy_(staging)


@loader
def indexes_by_a_parameter(m, w):
    m.register_buffer("start", torch.zeros(1, dtype=torch.int64, device=m.p.device))
    m.start.copy_(w["three"])
    m.p[m.start[0] :].zero_()
    m.q.copy_(w["a"].narrow(0, w["three"][0], 1))


@loader
def uses_numpy(m, w):
    if m.p.is_cpu:
        array = m.p.numpy()
        m.p.copy_(w["a"])
        array *= np.asarray(w["b"])


@loader
def uses_the_storage(m, w):
    storage = m.p[0].untyped_storage()
    m.p.copy_(w["a"])
    m.q.untyped_storage().copy_(storage)


@loader
def counts_copies(m, w):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts.extend([args[0].numel()] * (func is torch.ops.aten.copy_.default))
            return func(*args, **(kwargs or {}))

    counts = []
    with Counting():
        m.p[:3].copy_(w["a"][:3])
        m.q.to("meta").copy_(w["b"])
    m.q.fill_(sum(counts))


@loader
def copies_in_a_thread(m, w):
    m.p.copy_(w["b"])
    in_a_thread(lambda: m.p[:4].copy_(w["a"][4:]))
    in_a_thread(lambda: setattr(m, "q", nn.Parameter(w["b"])))


@loader
def replaces_data_in_a_thread(m, w):
    in_a_thread(setattr, m.p, "data", w["a"])


@loader
def reads_back_in_a_new_thread(m, w):
    thread = threading.Thread(target=m.p.data[2:].mul_, args=[2])
    m.p.copy_(w["a"])
    thread.start()
    thread.join()


@loader
def reads_back_in_an_old_thread(m, w):
    POOL.submit(int).result()
    m.p.copy_(w["a"])
    POOL.submit(m.q.copy_, m.p).result()


@loader
def hands_over_by_a_queue(m, w):
    tasks = queue.Queue()
    thread = threading.Thread(target=lambda: tasks.get().neg_())
    thread.start()
    m.p.copy_(w["a"])
    tasks.put(m.p)
    thread.join()


@loader
def wakes_its_own_threads(m, w):
    for row, signal in enumerate(SIGNALS * 2):
        with waiting_thread(signal, daemon=row < len(SIGNALS)) as call:
            m.p[row] = w["a"][row]
            call(m.p.mul_, 2)


@loader
def calls_torchscript(m, w):
    m.p.copy_(w["a"])
    SCRIPT.add_twice(m.q, m.p.data)
    m.p.copy_(w["b"])
    SCRIPT.add_twice(m.p[2:], w["a"][:6])


@loader
def calls_a_script_module(m, w):
    layer = nn.Linear(8, 8, bias=False, device=m.p.device)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit._script.script(layer)  # torch 2.16 has no public name for it
    layer.weight.copy_(w["a"])
    m.p.copy_(scripted(torch.eye(8, device=m.p.device)))


@loader
def writes_beside_a_copy(m, w):
    m.p[:2].copy_(w["a"][:2])
    m.p[2].zero_().add_(3)
    m.q[:, :2] = w["b"][:, :2]
    m.q[:, 2].fill_(w["a"][0, 0])
    m.q[:, 3] = 5
    m.q[0, 4:6] = w["a"][:1, :2] * 2
    m.q[:, 6:].copy_(m.q[:, :2])


@loader
def follows_the_remedies(m, w):
    m.p.data_ptr()
    m.p.copy_(w["a"])
    in_an_extension(m.q.copy_, m.p)
    m.p.copy_(torch.from_dlpack(to_dlpack(torch.asarray(w["b"], copy=True))))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    values = {"a": randn(8, 8), "b": randn(8, 8, seed=1), "huge": randn(8, 8) * 1e5, "three": torch.tensor([3])}
    return write_safetensors(tmp_path_factory.mktemp("small") / "m.safetensors", values), values


@pytest.mark.parametrize("loader", LOADERS, ids=lambda loader: loader.__name__)
def test_a_loader_ends_as_with_real_tensors(loader, small, device):
    patched = [threading.Thread, threading.Condition, nn.Parameter, torch.Tensor, threading, torch.ScriptFunction]
    before = [dict(vars(kind)) for kind in patched]
    check(loader, *small, device=device)
    assert [dict(vars(kind)) for kind in patched] == before


def test_returned_tensors_are_real_and_still_alias(small):
    got, expected = check(lambda m, w: [w["a"], w["a"][2:].T], *small)
    got[0].zero_()
    assert [type(tensor) for tensor in got] == [torch.Tensor] * 2
    assert got[1].shape == expected[1].shape and not got[1].any()


@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.from_dlpack])
@pytest.mark.parametrize("part", [lambda p: p, lambda p: p.data, lambda p: p[2:], lambda p: p.detach()[2:]])
def test_an_array_from_before_the_call_sees_each_copy(export, part, small):
    path, values = small
    model = module()
    array = export(part(model.p))
    seen = gpuload.load_through(model, path, lambda weights: (model.p.copy_(dict(weights)["a"]), array.copy())[1])
    assert_same(torch.from_numpy(seen), part(values["a"]))


def test_aliases_in_python_and_a_progress_bar_leave_the_copies_as_one_load(small, monkeypatch):
    monkeypatch.setattr(tqdm, "monitor", None)  # so that the bar starts its thread
    path, values = small
    model = module()
    state, rows = model.state_dict(), model.q[2:]

    def load_weights(weights):
        w = dict(tqdm(weights, file=io.StringIO()))
        state["p"].copy_(w["a"])
        rows.copy_(w["b"][2:])

    totals = []
    gpuload.load_through(model, path, load_weights, progress=lambda done, total: totals.append(total))
    assert totals[-1] == values["a"].nbytes + values["b"][2:].nbytes


def test_a_graph_is_replayed_after_the_copies_before_it(small, monkeypatch):
    """The graph is an imitation. Like a real one, it has only an address."""
    path, values = small
    model = module()
    address = model.p.data_ptr()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: ctypes.string_at(address, 8 * 8 * 4))

    def load_weights(weights):
        model.p.copy_(dict(weights)["a"])
        return torch.cuda.CUDAGraph.replay(None)

    assert gpuload.load_through(model, path, load_weights) == values["a"].numpy().tobytes()


@pytest.mark.parametrize("use", [lambda alias, w: alias.mul_(2), lambda alias, w: alias.copy_(w["b"][2:])])
def test_another_storage_on_the_same_memory_is_kept_in_order(use, small):
    def make(device):
        model = module(device)
        model.register_buffer("alias", torch.from_dlpack(model.p.data[2:]))
        return model

    check(lambda m, w: (m.p.copy_(w["a"]), use(m.alias, w)), *small, make)


def test_shared_memory_gets_each_copy_at_once(small):
    check(lambda m, w: in_an_extension(m.q.copy_, m.p.copy_(w["a"])), *small, lambda device: module().share_memory())


# What the guard cannot see


@pytest.mark.parametrize("use", [to_dlpack, torch.sum, torch.Tensor.zero_, torch.Tensor.tolist, torch.Tensor.data_ptr])
def test_an_extension_is_refused_old_values(use, small, device):
    model = module(device)
    alias = model.p.data[2:]

    def load_weights(weights):
        model.p[:4].copy_(dict(weights)["a"][:4])
        model.p[4:].zero_()
        in_an_extension(use, alias)

    with pytest.raises(RuntimeError, match=r"C\+\+ extension.*'a'.*Call tensor.data_ptr\(\)"):
        gpuload.load_through(model, small[0], load_weights)
    assert model.p.sum(1).tolist() == [8] * 4 + [0] * 4  # the failure has left it open


def test_an_extension_is_refused_a_stand_ins_null_address(small):
    with pytest.raises(RuntimeError, match=r"'a'.*torch\.asarray"):
        gpuload.load_through(module(), small[0], lambda weights: to_dlpack(dict(weights)["a"][1:]))


@pytest.mark.parametrize("signal", SIGNALS)
def test_a_thread_from_before_the_call_is_refused_old_values(signal, small, device):
    model = module(device)
    with waiting_thread(signal) as call, pytest.raises(RuntimeError, match="another thread"):
        gpuload.load_through(model, small[0], lambda w: call(model.q.copy_, model.p.copy_(dict(w)["a"])))


@pytest.mark.parametrize("signal", SIGNALS)
def test_a_thread_from_before_the_call_may_use_stand_ins(signal, small):
    path, values = small
    model = module()

    def load_weights(weights):
        w = dict(weights)
        model.p.copy_(w["a"])
        call(model.p.add_, w["b"])

    with waiting_thread(signal) as call:
        gpuload.load_through(model, path, load_weights)
    assert_same(model.p.data, values["a"] + values["b"])


def test_a_refusal_that_ends_a_thread_fails_the_load(small, monkeypatch):
    printed = []
    monkeypatch.setattr(threading, "excepthook", printed.append)
    model = module()
    wake, wait = by_a_lock()
    thread = threading.Thread(target=lambda: (wait(), model.p.neg_()))
    thread.start()
    with pytest.raises(RuntimeError, match="another thread"):
        gpuload.load_through(model, small[0], lambda w: (model.p.copy_(dict(w)["a"]), wake(), thread.join()))
    assert len(printed) == 1


def test_the_seal_holds_until_the_bytes_have_landed(small):
    model = module()
    refusals = []

    def progress(done, total):
        with pytest.raises(RuntimeError, match="has not read") as refusal:
            model.p.sum()
        refusals.append(refusal)

    gpuload.load_through(model, small[0], lambda w: model.p.copy_(dict(w)["a"]), progress=progress)
    assert refusals
    assert_same(model.p.data, small[1]["a"])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda m, w: m.p.copy_(w["a"][:3]),
        lambda m, w: m.p[0].expand(8, 8).copy_(w["a"]),
        lambda m, w: w["a"].narrow(0, 7, 2),
        lambda m, w: w["a"].T.view(-1),
        lambda m, w: torch.enable_grad()(nn.Parameter(m.p).copy_)(w["a"]),
    ],
)
def test_mistakes_raise_what_torch_does(mistake, small):
    path, values = small
    with pytest.raises(RuntimeError) as expected:
        mistake(module(), values)
    model = module()
    with pytest.raises(RuntimeError) as raised:
        gpuload.load_through(model, path, lambda weights: mistake(model, dict(weights)))
    assert str(raised.value) == str(expected.value)


def test_the_default_loader_is_the_models_own(small):
    path, _ = small
    model = module()
    with pytest.raises(TypeError, match="no load_weights"):
        gpuload.load_through(model, path)
    model.load_weights = lambda weights: [name for name, _ in weights]
    assert gpuload.load_through(model, path) == [name for name, _ in gpuload.stream(path, "cpu")]


def test_a_graph_with_the_old_values_is_refused(small):
    layer = nn.Linear(8, 8)
    loss = layer(randn(8).requires_grad_()).sum()
    gpuload.load_through(layer, small[0], lambda weights: layer.weight.copy_(dict(weights)["a"]))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


# Random loaders


def random_view(rng, tensor):
    for _ in range(rng.randrange(4)):
        tensor = random_step(rng, tensor) if tensor.ndim else tensor
    return tensor


def random_step(rng, tensor):
    dim = rng.randrange(tensor.ndim)
    size = tensor.shape[dim]
    start = rng.randrange(size)
    before = (slice(None),) * dim
    return rng.choice(
        [
            lambda t: t.narrow(dim, start, rng.randint(1, size - start)),
            lambda t: rng.choice(t.chunk(rng.choice([2, 4]), dim)),
            lambda t: rng.choice(t.chunk(2, dim)),
            lambda t: t[(*before, slice(start, None, rng.randint(1, 3)))],
            lambda t: t.select(dim, start),
            lambda t: t.transpose(0, dim),
            lambda t: t.unsqueeze(dim),
            lambda t: t.unflatten(dim, (2 - size % 2, -1)),
            lambda t: t.reshape(-1, t.shape[-1]),
            lambda t: t.flatten(),
            lambda t: t.contiguous(),
            lambda t: t.clone(),
            lambda t: t.to(rng.choice([torch.float32, torch.bfloat16, torch.float16])),
            lambda t: t.data,
        ]
    )(tensor)


def random_place(rng, parameter, shape):
    """A view of that shape, with its dimensions in any order and with gaps."""
    strides, span = [0] * len(shape), rng.choice([1, 1, 1, 2])
    for dim in rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else reversed(range(len(shape))):
        strides[dim] = span
        span = span * shape[dim] + rng.choice([0, 0, 3])
    rows = parameter.data[rng.randrange(2000) :][:span]
    return torch.empty(0, dtype=rows.dtype, device=rows.device).set_(rows).as_strided(shape, strides)


def random_loader(seed):
    def load(model, weights):
        rng = random.Random(seed)
        held = [weights[name] for name in sorted(weights)]
        seen = []
        for step in range(rng.randint(1, 25)):
            source = random_view(rng, rng.choice(held))
            parameter = rng.choice([model.p, model.p, model.q, model.r])
            shape = (2,) * (rng.random() < 0.1) + source.shape
            # Made through a twin, since `as_strided` on the parameter itself would complete its copies.
            layout = random_place(rng, torch.empty_like(parameter, device="meta"), shape)
            place = strided(parameter, layout)
            [action] = rng.choices(range(13), [12, 4, 3] + [seed % 2] * 10)
            if action == 0:
                place.copy_(source)
            elif action == 1:
                place[...] = source
            elif action == 2:
                held.append(source)
            elif action == 3:
                place.copy_(source * 0.5)
            elif action == 4:
                source.neg_()
            elif action == 5:
                place.mul_(2)
            elif action == 6:
                seen.append(repr(place.flatten()[-1].item()))
            elif action == 7:
                model.register_buffer(f"kept{step}", source)
            elif action == 8:
                in_a_thread(place.copy_, source)
            elif action == 9:
                place.fill_(step)
            elif action == 10:
                SCRIPT.add_twice(place, source)
            elif action == 11:
                with waiting_thread(rng.choice(SIGNALS)) as call:
                    place.copy_(source)
                    call(place.neg_)
            else:
                try:
                    behind_the_guard(step, place.neg_)
                except RuntimeError as error:  # a refusal has changed nothing, and its remedy works
                    assert "Call tensor.data_ptr()" in str(error)
                    place.data_ptr()
                    in_an_extension(place.neg_)
        return seen

    return load


def behind_the_guard(step, function):
    """In an extension, or on a thread that the guard did not see begin, and does not see wake."""
    if step % 2:
        return in_an_extension(function)
    with ExitStack() as stack:
        call = in_an_extension(stack.enter_context, waiting_thread(SIGNALS[step % 3]))
        return call(function)


def strided(parameter, layout):
    with torch._C.DisableTorchFunction():
        return parameter.data.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def flat_module(device):
    dtypes = {"p": torch.float32, "q": torch.bfloat16, "r": torch.float16}
    return module(device, **{name: torch.ones(40_000 + (name == "p"), dtype=dtype) for name, dtype in dtypes.items()})


@pytest.fixture(scope="module", params=["safetensors", "gguf", "stacked"])
def mixed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    if request.param == "gguf":
        blocks = {
            "a": Blocks.random("Q8_0", 8, 128),
            "b": Blocks.random("Q4_K", 2, 2, 512),
            "c": Blocks.random("Q4_0", 64),
        }
        path = write_gguf(folder / "m.gguf", blocks | {"d": randn(6, 10)})
        return path, {name: each.values for name, each in blocks.items()} | {"d": randn(6, 10)}
    if request.param == "stacked":
        experts = {f"model.layers.0.mlp.experts.{n}.up_proj.weight": randn(6, 8, seed=n) for n in range(4)}
        checkpoint = gpuload.open(write_safetensors(folder / "m.safetensors", experts))
        [name] = checkpoint
        return checkpoint, {name: torch.stack(list(experts.values()))}
    values = {"a": randn(8, 12), "b": randn(4, 6, 8, dtype=torch.bfloat16), "c": randn(16, dtype=torch.float16)}
    values |= {"d": randn(8, 12, seed=1), "e": randn(1)[0], "f": randn(5, 3, dtype=torch.float64)}
    return write_safetensors(folder / "m.safetensors", values), values


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 300), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_loaders(mixed, seeds, device, monkeypatch):
    for seed in seeds if device.type == "cpu" else seeds[: len(seeds) // 10]:
        monkeypatch.setattr(copies, "SLAB_BYTES", 200 if seed % 3 else 1 << 20)
        monkeypatch.setattr(copies, "READ_AHEAD", 0 if seed % 5 == 0 else 1 << 20)
        monkeypatch.setattr(read_ahead, "READ_AHEAD", 500 if seed % 7 < 3 else 1 << 20)
        try:
            got, expected = check(random_loader(seed), *mixed, make=flat_module, device=device)
            assert got == expected
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


# What is read


@pytest.mark.parametrize(
    "take",
    [
        lambda w: w.chunk(4)[1],
        lambda w: w.to(torch.bfloat16)[128:256],
        lambda w: w.T.contiguous()[:, :128].T,
        lambda w: w.view(4, 128, 256)[2].clone(),
    ],
)
@pytest.mark.parametrize("format", ["F32", "Q8_0"])
def test_only_the_slice_is_read(take, format, tmp_path, bytes_read, device, request):
    blocks = Blocks.random("Q8_0", 512, 256)
    stored = blocks if format == "Q8_0" else blocks.values
    path = write_gguf(tmp_path / "m.gguf", {"w": stored, "unused": stored})
    checkpoint = gpuload.open(path)
    model = module(device, p=(130, 256))

    def load_weights(weights):
        tensor = dict(weights)["w"]
        model.p[:128].copy_(take(tensor))
        model.p[128:] = torch.zeros_like(tensor[0])

    bytes_read.clear()
    gpuload.load_through(model, checkpoint, load_weights)
    assert_same(model.p.data, torch.cat([take(blocks.values).float(), torch.zeros(2, 256)]))
    assert sum(bytes_read) == checkpoint["w"].nbytes // 4


def test_a_layers_experts_are_one_target(tmp_path, caplog):
    values = {f"experts.{n}": randn(8, 8, seed=n) for n in range(40)}
    model = module(p=(40, 4, 8))

    def load_weights(weights):
        for name, tensor in weights:
            model.p[int(name[8:])] = tensor[4:]

    shown = []
    with caplog.at_level("INFO", "gpuload"):
        path = write_safetensors(tmp_path / "m.safetensors", values)
        gpuload.load_through(model, path, load_weights, progress=lambda *figures: shown.append(figures))
    assert_same(model.p.data, torch.stack(list(values.values()))[:, 4:])
    assert [record.report.tensors for record in caplog.records] == [1]
    assert shown[-1] == (model.p.nbytes, model.p.nbytes)


def test_a_gguf_comes_under_hugging_face_names_with_separate_experts(converted):
    model = converted("mixtral")
    path = model.write(model.hf.parent / "through.gguf", llama_cpp.quantized(model.tensors))
    values = dict(gpuload.load(path, "cpu", torch.float32, experts="separate"))
    assert any(".experts.1." in name for name in values)

    def make(device):
        return module(**{str(n): values[name].chunk(2, -1)[1].shape for n, name in enumerate(sorted(values))})

    def load_weights(m, w):
        for parameter, name in zip(m.parameters(), sorted(w), strict=True):
            parameter.copy_(w[name].chunk(2, -1)[1])

    check(load_weights, path, values, make)


@pytest.mark.parametrize("case", ["awq_g128", "nvfp4_modelopt", "mxfp4_gptoss"])
def test_quantized_safetensors_are_as_stored_unless_names_are_asked_for(case):
    folder = os.path.join(os.path.dirname(__file__), "..", "data", case, "checkpoint")
    assert_same(gpuload.load_through(module(), folder, dict), dict(gpuload.load(folder, "cpu", names="stored")))
    values = dict(gpuload.load(folder, "cpu", torch.float32, names="hf"))
    weights = [name for name, tensor in tensors_of(gpuload.open(folder)).items() if tensor.stored_as.kind == "scaled"]
    for seed in range(0, 20, 2):

        def load_weights(m, w, seed=seed):
            rng = random.Random(seed)
            for name in weights:
                source = random_view(rng, w[name])
                m.register_buffer(str(len(m._buffers)), torch.empty(source.shape).copy_(source))

        check(load_weights, folder, values, names="hf")


@pytest.mark.parametrize("reads_back", [False, True])
def test_small_tensors_do_not_cost_a_request_each(tmp_path, reads_back):
    values = {f"{n}.scale": randn(1, seed=n) for n in range(200)}
    values |= {f"{n}.weight": randn(256, 256, seed=n, dtype=torch.bfloat16) for n in range(20)}
    path = write_safetensors(tmp_path / "m.safetensors", values)
    model = module(scales=(200,))

    def load_weights(weights):
        for name, tensor in weights:
            place = model.scales[int(name.split(".")[0])]
            if "scale" in name:
                place.copy_(tensor[0]).mul_(2) if reads_back else place.fill_(2 * tensor.item())

    with serving(tmp_path) as server:
        checkpoint = gpuload.open(f"{server.url}/m.safetensors")
        server.reset()
        gpuload.load_through(model, checkpoint, load_weights)
    assert_same(model.scales.data, 2 * torch.cat([values[f"{n}.scale"] for n in range(200)]))
    assert len(server.requests) <= 3 and server.bytes_served < path.stat().st_size / 20


def test_a_loader_that_needs_every_value_reads_each_once_in_bounded_memory(tmp_path, bytes_read, monkeypatch):
    values = {f"{n}.{kind}": randn(256, 256, seed=n) for n in range(30) for kind in "abc"}
    checkpoint = gpuload.open(write_safetensors(tmp_path / "m.safetensors", values))
    streams, load = [], read_ahead.Load
    monkeypatch.setattr(read_ahead, "Load", lambda *args, **kw: streams.append(args[0]) or load(*args, **kw))
    storages = []

    def load_weights(weights):
        sums = {}
        for name, tensor in weights:
            sums[name] = tensor.double().sum()
            storages.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
            assert sum(not storage.expired() for storage in storages) == 1
        return sums

    bytes_read.clear()
    gc.disable()
    try:
        sums = gpuload.load_through(module(), checkpoint, load_weights)
    finally:
        gc.enable()
    assert_same(sums, {name: tensor.double().sum() for name, tensor in values.items()})
    assert sum(bytes_read) == checkpoint.stats.nbytes and len(streams) <= 3


@pytest.mark.parametrize("seed", range(6))
def test_a_loader_that_needs_values_now_and_then_gets_each_tensor_as_its_own(seed, tmp_path, device):
    values = {f"{n:02}.{kind}": randn(rows, 64, seed=n) for n in range(20) for kind, rows in [("a", 80), ("b", 2)]}
    path = write_safetensors(tmp_path / "m.safetensors", values)

    def load_weights(model, weights):
        rng = random.Random(seed)
        kept = {}
        weights = iter(weights)
        for place in model.p:
            with torch.inference_mode(rng.random() < 0.3), torch.no_grad():
                name, tensor = next(weights)
                steps = [tensor.neg_, tensor.sum, place.neg_, tensor.size]
                rng.choice(steps)()
                place.copy_(tensor[:2])
                rng.choice(steps)()
            if rng.random() < 0.2:
                kept[name] = tensor
        return kept

    expected, model = module(device, p=(40, 2, 64)), module(device, p=(40, 2, 64))
    kept = load_weights(expected, [(name, tensor.to(device, copy=True)) for name, tensor in values.items()])
    assert_same(gpuload.load_through(model, path, lambda weights: load_weights(model, weights)), kept)
    assert_same(model.p.data, expected.p.data)


def test_reading_ahead_ends_soon_after_the_loaders_need(tmp_path, bytes_read):
    values = {f"{n:03}.w": randn(128, 128, seed=n) for n in range(200)}
    checkpoint = gpuload.open(write_safetensors(tmp_path / "m.safetensors", values))
    kinds = []

    def load_weights(weights):
        for name, tensor in weights:
            kinds.append(type(tensor))
            if name == "000.w":
                tensor.sum()

    bytes_read.clear()
    gpuload.load_through(module(), checkpoint, load_weights)
    assert kinds[1] is torch.Tensor and torch.Tensor not in kinds[16:]
    assert sum(bytes_read) < checkpoint.stats.nbytes / 3
