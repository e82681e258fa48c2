"""Switch several files of a folder from old to new in one step, so that no reader finds some of each.

A rename replaces only one name, and swapping the whole folder fails for a mount point and strands a shell inside it.
So for a moment every name is a symbolic link that leads through one more link, in a hidden scratch folder:

    config.json -> .gpuload-save-X/current/config.json        current -> old, and then current -> new

`old` holds hard links to the files that were there. Renaming `current` switches all the names at once. After that the
switch is *settled*: each link gives way to the file that it leads to. A process that dies leaves links that work, and
the next save settles them.

A file system without links has no such single step. There the scratch folder records the switch, and settling carries
it out: `outdated` has an empty file for each name that must go, and `new` is renamed to `ready`.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from gpuload.saving import disk


def switch(scratch: Path, outdated: set[str]) -> None:
    """Move the files of `scratch/new` into the folder that holds `scratch`, and remove the outdated ones."""
    folder = scratch.parent
    names = sorted(outdated.union(disk.files_below(scratch / "new")))
    if len(names) == 1 and "/" not in names[0]:
        (name,) = names
        os.replace(scratch / "new" / name, folder / name)
        disk.sync_folder(folder)
        return
    try:
        if _link_old_files(scratch, names):
            _switch_links(scratch, names)
        else:
            _record_renames(scratch, names)
        settle(scratch)
    except BaseException:
        settle(scratch)  # this goes back to the old files before the switch, and on to the new ones after it
        raise


def is_settled(scratch: Path) -> bool:
    """Whether the folder has no need of `scratch`."""
    return not (scratch / "current").is_symlink() and not (scratch / "ready").is_dir()


def settle(scratch: Path) -> None:
    """Leave the folder with plain files. This may be stopped at any step, and run again."""
    if (scratch / "current").is_symlink():
        _replace_links_with_files(scratch)
    elif (scratch / "ready").is_dir():
        _finish_renames(scratch)


# With links


def _link_old_files(scratch: Path, names: list[str]) -> bool:
    """Make `current` show what the folder holds now. Returns False if the file system has no links."""
    folder = scratch.parent
    old = scratch / "old"
    old.mkdir()
    try:
        for name in names:
            present = folder / name
            disk.make_parents(old / name)
            if present.is_symlink():  # as in the Hub's cache; a relative one would lead nowhere from here
                os.symlink(os.path.realpath(present), old / name)
            elif present.exists():
                os.link(present, old / name)
        os.symlink("old", scratch / "current")
    except OSError as error:
        if error.errno in disk.UNSUPPORTED:
            return False
        raise
    disk.sync_tree(scratch)
    disk.sync_folder(folder)
    return True


def _switch_links(scratch: Path, names: list[str]) -> None:
    """Lead every name through `current`, and then turn that to the new files."""
    folder = scratch.parent
    for name in names:
        disk.make_parents(folder / name)
        _place_link(scratch, folder / name, _link_target(scratch, name))
    disk.sync_parents(folder, names)
    _place_link(scratch, scratch / "current", "new")
    disk.sync_folder(scratch)


def _link_target(scratch: Path, name: str) -> str:
    """Where a name's link leads. The path is relative, so that the folder may be moved or copied."""
    up_to_the_folder = "../" * name.count("/")
    return f"{up_to_the_folder}{scratch.name}/current/{name}"


def _place_link(scratch: Path, path: Path, target: str) -> None:
    """Replace whatever is at `path` in one step, which `os.symlink` alone cannot."""
    os.symlink(target, scratch / "link")
    os.replace(scratch / "link", path)


def _replace_links_with_files(scratch: Path) -> None:
    folder = scratch.parent
    current = scratch / "current"
    names = sorted({*disk.files_below(scratch / "old"), *disk.files_below(scratch / "new")})
    for name in names:
        link = folder / name
        is_our_link = link.is_symlink() and os.readlink(link) == _link_target(scratch, name)
        if not is_our_link:
            continue
        if os.path.lexists(current / name):
            os.replace(current / name, link)
        else:
            _remove(folder, name)
    disk.sync_parents(folder, names)
    current.unlink()


# Without links


def _record_renames(scratch: Path, names: list[str]) -> None:
    for name in names:
        marker = scratch / "outdated" / name
        disk.make_parents(marker)
        marker.touch()
    disk.sync_tree(scratch)
    os.rename(scratch / "new", scratch / "ready")
    disk.sync_folder(scratch)


def _finish_renames(scratch: Path) -> None:
    """Carry out a recorded switch. Weights leave first and arrive last, so the folder never opens as a mixture."""
    folder = scratch.parent
    outdated = scratch / "outdated"
    ready = scratch / "ready"
    for name in reversed(_weights_last(outdated)):
        _remove(folder, name)
        (outdated / name).unlink()
    disk.sync_tree(outdated)

    names = _weights_last(ready)
    for name in names:
        disk.make_parents(folder / name)
        os.replace(ready / name, folder / name)
    disk.sync_parents(folder, names)
    shutil.rmtree(ready)


def _weights_last(root: Path) -> list[str]:
    """The files below `root`, with the shards and their index after the others."""
    return sorted(disk.files_below(root), key=lambda name: (".safetensors" in name.lower(), name))


def _remove(folder: Path, name: str) -> None:
    """Remove a file, and its subfolder if it was the last one there."""
    path = folder / name
    path.unlink(missing_ok=True)
    if path.parent != folder:
        with suppress(OSError):
            path.parent.rmdir()
