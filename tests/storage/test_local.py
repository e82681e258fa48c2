"""Local files that change, or only seem to, while a checkpoint is open."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest

import gpuload
from files import assert_same, randn, write_safetensors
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
