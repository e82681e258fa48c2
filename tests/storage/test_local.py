"""Local files that change, or only seem to, while a checkpoint is open."""

import os
import shutil
import threading
import time
from types import SimpleNamespace

import pytest

import gpuload
from files import assert_same, randn, write_safetensors, write_shards
from gpuload.storage import local

OLD, NEW = ({"w": randn(100, seed=seed)} for seed in (0, 1))


@pytest.fixture
def files(tmp_path):
    """Two files of one size and date."""
    paths = write_safetensors(tmp_path / "old", OLD), write_safetensors(tmp_path / "new", NEW)
    for path in paths:
        time.sleep(0.02)  # a file system's clock is coarse
        os.utime(path, (1, 1))
    return paths


def become_a_pipe(_, path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize("replace", [shutil.copy2, os.replace, become_a_pipe])
def test_a_replaced_file_is_caught(replace, files):
    old, new = files
    checkpoint = gpuload.open(old)
    replace(new, old)
    with pytest.raises(gpuload.CheckpointError, match="after its header was read"):
        gpuload.load(checkpoint, "cpu")


def test_a_link_that_leads_elsewhere_and_back_is_caught(files, tmp_path, monkeypatch):
    old, new = files
    link = tmp_path / "link"
    link.symlink_to(old)
    checkpoint = gpuload.open(link)
    open_reader = local.Folder.open

    def during_a_switch(*arguments):
        link.unlink()
        link.symlink_to(new)
        reader = open_reader(*arguments)
        link.unlink()
        link.symlink_to(old)
        return reader

    monkeypatch.setattr(local.Folder, "open", during_a_switch)
    with pytest.raises(gpuload.CheckpointError, match="changed after its header was read"):
        gpuload.load(checkpoint, "cpu")


def test_a_mount_may_renumber_its_files(files, monkeypatch):
    checkpoint = gpuload.open(files[0])

    def renumbering(function):
        def status(*arguments, **options):
            real = function(*arguments, **options)
            fields = {name: getattr(real, name) for name in dir(real) if name.startswith("st_")}
            return SimpleNamespace(**fields | {"st_ino": real.st_ino + 1, "st_dev": real.st_dev + 1})

        return status

    monkeypatch.setattr(os, "stat", renumbering(os.stat))
    monkeypatch.setattr(os, "fstat", renumbering(os.fstat))
    assert_same(gpuload.load(checkpoint, "cpu"), OLD)


def test_reads_that_come_up_short_go_on_where_they_ended(tmp_path, monkeypatch):
    tensors = {name: randn(100, seed=seed) for seed, name in enumerate("abc")}
    checkpoint = gpuload.open(write_safetensors(tmp_path / "m.safetensors", tensors))
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: min(preadv(*arguments), 530))
    assert_same(gpuload.load(checkpoint, "cpu"), tensors)


ATTRIBUTE_CHANGES = {
    "chmod": lambda path: path.chmod(path.stat().st_mode ^ 0o020),
    "chown": lambda path: os.chown(path, -1, os.getgid() + 1) if os.getuid() == 0 else pytest.skip("needs root"),
    "link": lambda path: os.link(path, path.with_name("link")),
}


@pytest.mark.parametrize("change", ATTRIBUTE_CHANGES)
def test_a_change_of_no_byte_is_harmless(change, tmp_path):
    path = write_safetensors(tmp_path / "m.safetensors", OLD)
    checkpoint = gpuload.open(path)
    time.sleep(0.02)
    ATTRIBUTE_CHANGES[change](path)
    assert_same(gpuload.load(checkpoint, "cpu"), OLD)


@pytest.mark.parametrize("mode", [0o644, 0o600])
@pytest.mark.parametrize("date_ns", [10**9, 1_234_567_891])
def test_cp_p_of_other_weights_with_the_same_header_and_date_is_caught(date_ns, mode, tmp_path):
    old, new = (write_safetensors(tmp_path / str(seed), {"w": randn(512, 512, seed=seed)}) for seed in (0, 1))
    for path in old, new:
        os.utime(path, ns=(date_ns, date_ns))
    old.chmod(0o644)
    new.chmod(mode)
    checkpoint = gpuload.open(old)
    time.sleep(0.02)
    shutil.copy2(new, old)
    with pytest.raises(gpuload.CheckpointError, match="changed after its header was read"):
        gpuload.load(checkpoint, "cpu")


@pytest.mark.parametrize("date_ns", [10**9, 1_234_567_891])
def test_cp_p_of_one_other_value_is_caught(date_ns, tmp_path):
    weight = randn(512, 512)
    old = write_safetensors(tmp_path / "old", {"w": weight})
    weight[100, 100] += 1
    new = write_safetensors(tmp_path / "new", {"w": weight})
    for path in old, new:
        os.utime(path, ns=(date_ns, date_ns))
    checkpoint = gpuload.open(old)
    time.sleep(0.02)
    shutil.copy2(new, old)
    with pytest.raises(gpuload.CheckpointError, match="changed after its header was read"):
        gpuload.load(checkpoint, "cpu")


@pytest.mark.parametrize("file_system", ["nfs4", "fuse", "ext4"])
def test_headers_that_keep_us_waiting_are_read_at_once(file_system, tmp_path, monkeypatch):
    write_shards(tmp_path, [{f"w{n}": randn(2)} for n in range(12)])
    monkeypatch.setattr(local, "file_system_of", lambda path: file_system)
    barrier = threading.Barrier(8, timeout=20)
    read = local.Folder.read

    def slow_read(folder, blob, offset, nbytes):
        if blob.name.endswith(".safetensors") and offset == 0:
            if blob.name < "model-00005":
                time.sleep(0.05)
            else:
                barrier.wait()
        return read(folder, blob, offset, nbytes)

    monkeypatch.setattr(local.Folder, "read", slow_read)
    assert len(gpuload.open(tmp_path)) == 12
