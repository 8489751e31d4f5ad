"""Write a file so that a full disk, or a crash, never leaves part of it under its name."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, which replaces `path` if the block ends without an error.

    Raises:
        OSError: The file could not be written. Whatever was at `path` is as it was.
    """
    # Replacing a link's target, and not the link, keeps the link pointing at the file.
    target = Path(os.path.realpath(path))
    # The name is not built on the target's, which may already have the greatest length allowed.
    temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if target.exists():
            # A file that was made private stays so.
            permissions = stat.S_IMODE(target.stat().st_mode)
            temporary.touch(0o600)
            temporary.chmod(permissions)
        yield temporary
        # Windows flushes only a file that is open for writing.
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())  # Some file systems tell of a full disk only now.
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
