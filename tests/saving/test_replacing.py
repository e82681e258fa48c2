"""A save that is stopped, fails or meets another one leaves one whole checkpoint."""

import errno
import fcntl
import itertools
import json
import os
import resource
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gpuload
from files import assert_same
from gpuload.cli.main import main
from gpuload.saving import writing

STEPS = ("mkdir", "link", "symlink", "rename", "replace", "unlink", "rmdir")  # all that changes a name in a folder
COMPANIONS = ("generation_config.json", "*_Pooling/*")


class Version:
    """A checkpoint whose every file says which version it is of."""

    def __init__(self, number, shards, *files):
        self.tensors = {f"w{n}": torch.full((4,), float(number)) for n in range(3)}
        self.shard_bytes = 48 // shards if shards != 2 else 32
        self.files = {name: json.dumps({"version": number}).encode() for name in ("config.json", *files)}

    def save(self, folder, overwrite=True, before_shard=lambda: None):
        def fetch(names):
            before_shard()
            return {name: self.tensors[name] for name in names}

        shards = writing.plan_shards(folder, "model", dict.fromkeys(self.tensors, 16), self.shard_bytes)
        writing.write_weights(folder, shards, fetch, overwrite, extras=self.files, companions=COMPANIONS)

    def is_in(self, folder):
        """By gpuload's reading, and by one that follows transformers' rules with the standard library alone."""
        checkpoint = gpuload.open(folder)
        shards = ["model.safetensors"]
        if not (folder / shards[0]).is_file():
            shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
        plain = {name: tensor for shard in shards for name, tensor in load_file(folder / shard).items()}
        assert_same(gpuload.load(checkpoint, "cpu"), plain)
        others = ("config.json", "generation_config.json", "1_Pooling/config.json")
        files = {name: (folder / name).read_bytes() for name in others if (folder / name).is_file()}
        assert checkpoint.config == json.loads(files["config.json"])
        return files == self.files and all(torch.equal(plain[name], tensor) for name, tensor in self.tensors.items())


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def watch_steps(patch, before, after=lambda: None):
    def watched(name, real):
        def step(*args, **options):
            before(name, *args)
            result = real(*args, **options)
            after()
            return result

        return step

    for name in STEPS:
        patch.setattr(os, name, watched(name, getattr(os, name)))


def as_if_killed(folder, save, copies):
    """A copy of the folder as it was before each step of a save: just what `kill -9` would have left."""
    states = []
    copying = False

    def copy(*_):
        nonlocal copying
        if not copying and folder.exists():
            copying = True
            states.append(Path(shutil.copytree(folder, copies / str(len(states)), symlinks=True)))
            copying = False

    with pytest.MonkeyPatch.context() as patch:
        watch_steps(patch, copy)
        save()
    return [*states, folder]


def without_links(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "as on exFAT")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "symlink", refuse)


def assert_plain(folder):
    assert [path for path in folder.rglob("*") if path.is_symlink() or path.name.startswith(".")] == []


@pytest.mark.parametrize(
    ("old_shards", "new_shards"),
    [(1, 2), (2, 2), *(pytest.param(*shards, marks=pytest.mark.slow) for shards in [(1, 1), (2, 1), (3, 2)])],
)
def test_killed_at_every_step(old_shards, new_shards, tmp_path):
    old = Version(1, old_shards, "generation_config.json")
    new = Version(2, new_shards, "1_Pooling/config.json")
    folder = tmp_path / "out"
    old.save(folder)
    (folder / "notes.txt").write_text("mine")
    states = as_if_killed(folder, lambda: new.save(folder), tmp_path)

    is_new = [new.is_in(state) for state in states]
    assert is_new == sorted(is_new) and not is_new[0] and is_new[-1]
    assert all(old.is_in(state) for state in states[: is_new.index(True)])
    for state, was_new in zip(states, is_new, strict=True):
        with pytest.raises(FileExistsError):  # even a save that is refused tidies up
            Version(3, 1).save(state, overwrite=False)
        assert (new if was_new else old).is_in(state)
        assert_plain(state)
        assert (state / "notes.txt").read_text() == "mine"


def test_a_first_save_that_is_killed_leaves_all_or_nothing(tmp_path):
    new = Version(2, 3, "1_Pooling/config.json")
    outcomes = set()
    for state in as_if_killed(tmp_path / "out", lambda: new.save(tmp_path / "out"), tmp_path):
        outcomes.add(is_there := (state / "config.json").exists())
        if not is_there:
            with pytest.raises(gpuload.CheckpointError, match="no safetensors"):
                gpuload.open(state)
            new.save(state, overwrite=False)
        assert new.is_in(state)
    assert outcomes == {False, True}


@pytest.mark.parametrize(("error", "links"), [(KeyboardInterrupt(), True), (OSError(errno.EIO, "bad disk"), False)])
def test_an_error_at_every_step(error, links, tmp_path, monkeypatch):
    old, new = Version(1, 1, "1_Pooling/config.json"), Version(2, 2, "generation_config.json")
    if not links:
        without_links(monkeypatch)
    outcomes = set()
    for stop in itertools.count():
        folder = tmp_path / str(stop)
        old.save(folder)
        steps = itertools.count()

        def fail(*_, stop=stop, steps=steps):
            if next(steps) == stop:
                raise error

        with monkeypatch.context() as patch:
            watch_steps(patch, fail, after=fail)
            try:
                new.save(folder)
            except type(error):
                pass
            else:
                assert new.is_in(folder)
        outcomes.add(is_new := new.is_in(folder))
        assert is_new or old.is_in(folder)
        assert not any(path.is_symlink() for path in folder.iterdir())
        if next(steps) <= stop:
            break
    assert outcomes == {False, True}


def test_without_links_a_kill_never_leaves_a_mixture_and_loses_nothing(tmp_path, monkeypatch):
    without_links(monkeypatch)
    old, new = Version(1, 1, "generation_config.json"), Version(2, 3, "1_Pooling/config.json")
    old.save(tmp_path / "out")
    closed = 0
    for state in as_if_killed(tmp_path / "out", lambda: new.save(tmp_path / "out"), tmp_path):
        try:
            assert old.is_in(state) or new.is_in(state)
        except (gpuload.CheckpointError, FileNotFoundError):
            closed += 1
        with pytest.raises(FileExistsError):
            old.save(state, overwrite=False)
        assert old.is_in(state) or new.is_in(state)
        assert_plain(state)
    assert closed


def test_transformers_finds_a_whole_model_wherever_convert_is_killed(converted, tmp_path):
    old, new, out = converted("gpt2"), converted("qwen3"), tmp_path / "out"
    assert main(["convert", str(old.hf), str(out)]) == 0
    command = ["convert", str(new.hf), str(out), "--overwrite", "--shard-gb", "0.0002"]
    seen = {}
    for state in as_if_killed(out, lambda: main(command), tmp_path):
        visible = tuple((path.name, path.is_symlink(), path.exists()) for path in sorted(state.glob("[!.]*")))
        seen.setdefault(visible, state)
    kinds = set()
    for state in seen.values():
        model = transformers.AutoModelForCausalLM.from_pretrained(state)
        kinds.add(type(model))
        assert_same(model.state_dict(), (new if type(model) is type(new.model) else old).model.state_dict())
    assert kinds == {type(old.model), type(new.model)}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_real_kill_frees_the_locks(tmp_path, monkeypatch):
    old, new = Version(1, 3), Version(2, 1)
    old.save(tmp_path)
    if not (child := os.fork()):
        try:
            has_switched = (tmp_path / "model.safetensors").exists
            watch_steps(monkeypatch, lambda *_: has_switched() and signal.raise_signal(signal.SIGKILL))
            new.save(tmp_path)
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert new.is_in(tmp_path) and (tmp_path / "config.json").is_symlink()
    old.save(tmp_path)
    assert old.is_in(tmp_path)
    assert_plain(tmp_path)


def test_links_into_a_cache_are_replaced_and_not_written_through(tmp_path):
    old, new, folder = Version(1, 3), Version(2, 3), tmp_path / "snapshot"
    old.save(tmp_path / "blobs")
    folder.mkdir()
    for blob in (tmp_path / "blobs").iterdir():
        (folder / blob.name).symlink_to(f"../blobs/{blob.name}")
    assert all(
        old.is_in(state) or new.is_in(state) for state in as_if_killed(folder, lambda: new.save(folder), tmp_path)
    )
    assert new.is_in(folder) and old.is_in(tmp_path / "blobs")


@pytest.mark.parametrize("overwrite", [False, True])
def test_saves_at_once(overwrite, tmp_path):
    versions = [Version(number, 1 + number % 3) for number in range(6)]
    all_writing = threading.Barrier(len(versions))

    def save(version):
        waits = iter([all_writing.wait])
        version.save(tmp_path, overwrite, before_shard=lambda: next(waits, int)())

    with ThreadPoolExecutor(len(versions)) as pool:
        errors = [future.exception() for future in [pool.submit(save, version) for version in versions]]
    (winner,) = (number for number, version in enumerate(versions) if version.is_in(tmp_path))
    assert errors.pop(winner) is None
    assert {type(error) for error in errors} == {type(None) if overwrite else FileExistsError}
    assert_plain(tmp_path)


def test_another_machines_save_is_left_alone_for_a_day(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "elsewhere")
        states = as_if_killed(tmp_path / "out", lambda: Version(1, 3).save(tmp_path / "out"), tmp_path)
    folder = next(state for state in states if any(state.glob(".*/new/*")))
    (scratch,) = folder.glob(".gpuload-save-*")
    Version(2, 1).save(folder)
    assert scratch.exists()
    os.utime(scratch, (0, 0))
    Version(2, 1).save(folder)
    assert_plain(folder)


def test_a_save_whose_first_shards_were_deleted_replaces_nothing(tmp_path):
    def clear_away():
        (scratch,) = tmp_path.glob(".gpuload-save-*")
        shutil.rmtree(scratch)
        (scratch / "new").mkdir(parents=True)

    Version(1, 3).save(tmp_path)
    with pytest.raises(FileNotFoundError):
        Version(2, 3).save(tmp_path, before_shard=clear_away)
    assert Version(1, 3).is_in(tmp_path)


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "as on Lustre")

    monkeypatch.setattr(fcntl, "flock", refuse)
    Version(1, 3).save(tmp_path)
    Version(2, 2).save(tmp_path)
    assert Version(2, 2).is_in(tmp_path)
    assert_plain(tmp_path)


@pytest.mark.parametrize("name", ["folder", "one.safetensors"])
def test_data_is_synced_before_it_is_renamed_and_names_after(name, tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    watch_steps(monkeypatch, lambda step, *_: step == "replace" and events.append("rename"))
    version = Version(1, 3)
    version.files = version.files if name == "folder" else {}
    version.save(tmp_path / name)
    folder = tmp_path / name if name == "folder" else tmp_path
    assert {file.stat().st_ino for file in folder.iterdir()} <= set(events[: events.index("rename")])
    assert folder.stat().st_ino in events[len(events) - events[::-1].index("rename") :]


def test_a_failed_write_is_an_os_error(tmp_path):
    Version(1, 3).save(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as raised:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            gpuload.WeightMap({"large": torch.zeros(100_000)}).save(tmp_path, overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(tmp_path / "model.safetensors"))
    assert Version(1, 3).is_in(tmp_path)
    assert_plain(tmp_path)


def test_save_keeps_the_folders_other_files_and_the_umask(tmp_path):
    Version(1, 3, "generation_config.json").save(tmp_path)
    gpuload.WeightMap().save(tmp_path, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "generation_config.json", "model.safetensors"]
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_a_pipe_in_the_place_of_the_lock_does_not_block(tmp_path):
    os.mkfifo(tmp_path / ".gpuload-lock")
    with pytest.raises(OSError, match="gpuload-lock"):
        Version(1, 1).save(tmp_path)
