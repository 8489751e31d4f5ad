"""Replace a folder so that a reader, or a crash, sees the whole old one or the whole new one.

The new folder is written under a hidden name, and then exchanged with the old one in one step.
Where the file system cannot do that, the old folder is first set aside as `.NAME.old`, and readers
find it there with `readable_folder` until the new one has its name.
"""

import ctypes
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from demur.bundle.permissions import inherit_permissions

if sys.platform != "win32":
    import fcntl

# Linux's constants for `renameat2`.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2

_VISIBLE = "[!.]*"
_NUMBERED_NAME = re.compile(r"(?P<name>.+)@(?P<number>\d+)")


def replace_folder(path: Path, files: dict[str, bytes], check: Callable[[], None]) -> None:
    """Make `path` lead to a folder of `files`, with the permissions of the one that was there.

    The folder behind a link is someone's copy for rolling back, so it stays as it is: the new one
    is written beside it, and the link is pointed there.

    Args:
        path: The folder, or a link to it. It need not exist yet.
        files: The content of each file, by name.
        check: Called just before the swap, while other writers wait. If it raises, nothing changes.

    Raises:
        OSError: If the folder cannot be written.
    """
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with _locked(path.parent, path.resolve().parent):
        old = readable_folder(path)
        if path.is_symlink() and any(old.glob(_VISIBLE)):
            target = _next_target(path)
            _install(path.parent / target, files, old, check)
            _repoint(path, target)
        else:
            _install(path.resolve(), files, old, check)


def readable_folder(folder: Path) -> Path:
    """Return the folder to read: `folder`, or the one set aside by a swap that is half done."""
    with suppress(OSError):  # Whoever reads the folder says why it cannot be read.
        if not folder.exists():
            aside = _aside_path(real_path(folder))
            if aside.exists():
                return aside
    return folder


def real_path(path: Path) -> Path:
    """Follow links as far as they go. Unlike `Path.resolve`, this does not raise at a loop."""
    return Path(os.path.realpath(path))


def folders_in(parent: Path) -> set[Path]:
    """Return the visible entries of `parent`, and the folders that only `readable_folder` finds.

    Raises:
        OSError: `parent` cannot be listed.
    """
    folders = set()
    for entry in parent.iterdir():
        if entry.match(_VISIBLE):
            folders.add(entry)
        elif entry.match(".?*.old"):
            folders.add(parent / entry.stem.removeprefix("."))
    return folders


@contextmanager
def _locked(*folders: Path) -> Iterator[None]:
    """Lock the folders themselves, which leaves no file behind and ends with a killed process."""
    if sys.platform == "win32":  # It cannot lock a folder, so writers there do not take turns.
        yield
        return

    by_inode = {}
    for folder in folders:
        status = folder.stat()
        by_inode[status.st_dev, status.st_ino] = folder

    with ExitStack() as stack:
        # Each lock is taken once and in one order, so that writers cannot deadlock.
        for inode in sorted(by_inode):
            descriptor = os.open(by_inode[inode], os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _install(folder: Path, files: dict[str, bytes], old: Path, check: Callable[[], None]) -> None:
    """Write the files to a hidden folder with the permissions of `old`, and name it `folder`."""
    staging = _temporary_path(folder)
    replacing = old.exists()
    # It stays private until its files have the old ones' permissions.
    staging.mkdir(mode=0o700 if replacing else 0o777)
    try:
        for name, content in files.items():
            _write_durably(staging / name, content)
        if replacing:
            inherit_permissions(old, staging)
        _sync_folder(staging)
        check()
        _swap(staging, folder)
    finally:
        # After a failure this is the new folder, and after an exchange it is the old one.
        _delete(staging)


def _swap(new: Path, folder: Path) -> None:
    aside = _aside_path(folder)
    if not folder.exists():
        new.rename(folder)
    elif not _exchange(new, folder):
        _delete(aside)
        folder.rename(aside)
        new.rename(folder)
    _sync_folder(folder.parent)

    if aside.exists():
        # It is renamed first, so that `readable_folder` can never find half of it.
        discarded = aside.rename(_temporary_path(folder))
        _delete(discarded)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, and return whether the system and the file system could."""
    if sys.platform != "linux":
        return False
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    status: int = renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return status == 0


def _next_target(link: Path) -> Path:
    """Return an unused target for the link: `NAME@2` follows `NAME`, and `NAME@3` follows that.

    The target of a relative link is relative too.
    """
    target = link.readlink()
    numbered = _NUMBERED_NAME.fullmatch(target.name)
    if numbered:
        name = numbered["name"]
        number = int(numbered["number"])
    else:
        name = target.name
        number = 1

    while True:
        number += 1
        candidate = target.with_name(f"{name}@{number}")
        if not os.path.lexists(readable_folder(link.parent / candidate)):
            return candidate


def _repoint(link: Path, target: Path) -> None:
    """Point a link at another target in one step."""
    new_link = _temporary_path(link)
    new_link.symlink_to(target)
    new_link.replace(link)
    _sync_folder(link.parent)


def _write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    """Write the folder's list of entries to the disk."""
    if sys.platform == "win32":  # It cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Not every file system can.
        os.fsync(descriptor)
    os.close(descriptor)


def _delete(folder: Path) -> None:
    with suppress(OSError):  # A read-only folder cannot be emptied.
        folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def _temporary_path(path: Path) -> Path:
    """Return a hidden, random name beside `path`."""
    return path.with_name(f".{path.name}-{secrets.token_hex(4)}")


def _aside_path(folder: Path) -> Path:
    """Return where the old folder waits while a swap takes two steps."""
    return folder.with_name(f".{folder.name}.old")
