"""Replace a folder so that a reader, or a crash, sees the whole old one or the whole new one."""

import ctypes
import fcntl
import itertools
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_ACL_ATTRIBUTES = ("system.posix_acl_access", "system.posix_acl_default")


def replace_folder(path: Path, files: dict[str, bytes], check: Callable[[], None]) -> None:
    """Make `path` lead to a folder of `files`, with the permissions of the one that was there.

    The folder behind a link is someone's copy for rolling back, so it stays as it is: the new one
    is written beside it, and the link is pointed there.

    `check` is called just before the swap, while other writers wait. If it raises, nothing changes.
    """
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with _locked(path.parent, path.resolve().parent):
        old = current(path)
        if path.is_symlink() and any(old.glob("[!.]*")):
            target = _next_target(path)
            with _staged(path.parent / target, files, old) as new:
                check()
                _swap(new, path.parent / target)
            _point(path, target)
        else:
            folder = path.resolve()
            with _staged(folder, files, old) as new:
                check()
                _swap(new, folder)


def current(folder: Path) -> Path:
    """Where a swap takes two steps and has stopped between them, the folder that it set aside."""
    aside = None if folder.exists() else _set_aside(folder.resolve())
    return aside if aside and aside.exists() else folder


def folders_in(parent: Path) -> set[Path]:
    """Without hidden ones, but with those that only `current` finds."""
    set_aside = (parent / child.stem[1:] for child in parent.glob(".?*.old"))
    return {*parent.glob("[!.]*"), *set_aside}


@contextmanager
def _locked(*folders: Path) -> Iterator[None]:
    """Locks on the folders themselves leave no file behind, and end with a killed process."""
    # Each is taken once and in one order, so that writers cannot deadlock.
    by_identity = {(folder.stat().st_dev, folder.stat().st_ino): folder for folder in folders}
    with ExitStack() as stack:
        for identity in sorted(by_identity):
            descriptor = os.open(by_identity[identity], os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def _staged(folder: Path, files: dict[str, bytes], old: Path) -> Iterator[Path]:
    """A hidden folder of `files` beside `folder`. Whatever has its name afterwards is deleted."""
    new = _hidden_beside(folder)
    replacing = old.exists()
    # It stays private until its files have the old ones' permissions.
    new.mkdir(mode=0o700 if replacing else 0o777)
    try:
        for name, content in files.items():
            with (new / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        if replacing:
            _inherit_permissions(old, new)
        _flush(new)
        yield new
    finally:
        _delete(new)


def _inherit_permissions(old: Path, new: Path) -> None:
    """A file that is new to the folder follows the most private of the old ones."""
    old_files = {file.name: file for file in sorted(old.glob("[!.]*")) if file.is_file()}
    if old_files:
        most_private = min(old_files.values(), key=lambda file: file.stat().st_mode.bit_count())
        for file in new.iterdir():
            _copy_permissions(old_files.get(file.name, most_private), file)
    _copy_permissions(old, new)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    with suppress(OSError):  # Only a member of the group may.
        os.chown(new, -1, status.st_gid)
    if sys.platform == "linux":
        # An access control list inherited from the parent could admit more than the old one did.
        for attribute in _ACL_ATTRIBUTES:
            with suppress(OSError):  # There is none.
                os.removexattr(new, attribute)
    if new.stat().st_gid == status.st_gid:
        shutil.copystat(old, new)  # Unlike `copymode`, this brings the access control list.
        os.utime(new)
    else:
        # The group's rights would pass to other people, so all get only what all had.
        common = status.st_mode & (status.st_mode >> 3) & stat.S_IRWXO
        new.chmod((status.st_mode & stat.S_IRWXU) | (common << 3) | common)
    with suppress(OSError):  # Only root may.
        os.chown(new, status.st_uid, -1)


def _swap(new: Path, folder: Path) -> None:
    if not (folder.exists() and _exchange(new, folder)):
        if folder.exists():
            _delete(_set_aside(folder))
            folder.rename(_set_aside(folder))
        new.rename(folder)
    _flush(folder.parent)
    if _set_aside(folder).exists():
        # It is renamed first, so that `current` can never find half of it.
        _delete(_set_aside(folder).rename(_hidden_beside(folder)))


def _next_target(link: Path) -> Path:
    """`NAME@2` follows `NAME`, and `NAME@3` follows that. A relative link stays relative."""
    target = link.readlink()
    numbered = re.fullmatch(r"(.+)@(\d+)", target.name)
    name = numbered[1] if numbered else target.name
    first = int(numbered[2]) + 1 if numbered else 2
    candidates = (target.with_name(f"{name}@{number}") for number in itertools.count(first))
    return next(path for path in candidates if not os.path.lexists(current(link.parent / path)))


def _point(link: Path, target: Path) -> None:
    new = _hidden_beside(link)
    new.symlink_to(target)
    new.replace(link)
    _flush(link.parent)


def _delete(folder: Path) -> None:
    with suppress(OSError):  # A read-only folder cannot be emptied.
        folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def _hidden_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}-{secrets.token_hex(4)}")


def _set_aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.old")


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Not every file system can.
        os.fsync(descriptor)
    os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0
