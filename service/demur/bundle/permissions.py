"""Give a new folder the permissions of the one that it replaces, and never wider ones."""

import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

_ACL_ATTRIBUTES = ("system.posix_acl_access", "system.posix_acl_default")
_UNCHANGED = -1
"""Tells `chown` to leave the owner, or the group, as it is."""


def inherit_permissions(old: Path, new: Path) -> None:
    """Copy the owner, group and permissions of the folder `old` and of its files to `new`.

    A file that is new to the folder follows the most private of the old ones.
    """
    old_files = {file.name: file for file in sorted(old.glob("[!.]*")) if file.is_file()}
    if old_files:
        most_private = min(old_files.values(), key=_count_rights)
        for file in new.iterdir():
            _copy_permissions(old_files.get(file.name, most_private), file)
    _copy_permissions(old, new)


def _count_rights(file: Path) -> int:
    return file.stat().st_mode.bit_count()


def _copy_permissions(old: Path, new: Path) -> None:
    if sys.platform == "win32":  # It has no such owners or modes.
        return

    old_status = old.stat()
    with suppress(OSError):  # Only a member of the group may.
        os.chown(new, _UNCHANGED, old_status.st_gid)

    if sys.platform == "linux":
        # An access control list inherited from the parent could admit more than the old one did.
        for attribute in _ACL_ATTRIBUTES:
            with suppress(OSError):  # There is none.
                os.removexattr(new, attribute)

    if new.stat().st_gid == old_status.st_gid:
        shutil.copystat(old, new)  # Unlike `copymode`, this brings the access control list.
        os.utime(new)  # It also brings the old times, which are not wanted.
    else:
        new.chmod(_mode_for_another_group(old_status.st_mode))

    with suppress(OSError):  # Only root may.
        os.chown(new, old_status.st_uid, _UNCHANGED)


def _mode_for_another_group(mode: int) -> int:
    """Return a mode in which the group and others have only the rights that both had.

    The old group's rights would otherwise pass to different people.
    """
    owner_rights = mode & stat.S_IRWXU
    group_rights = (mode & stat.S_IRWXG) >> 3
    other_rights = mode & stat.S_IRWXO
    common_rights = group_rights & other_rights
    return owner_rights | (common_rights << 3) | common_rights
