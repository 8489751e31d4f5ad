"""Write a file so that a full disk, or a crash, never leaves part of it under its name."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """A hidden file to write, which takes the place of `path` if the block ends without an error.

    Raises:
        OSError: The file could not be written. Whatever was at `path` is as it was.
    """
    # A link keeps pointing at the file, and a name of the greatest length still fits.
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if path.exists():  # A file that was made private stays so.
            temporary.touch(0o600)
            temporary.chmod(stat.S_IMODE(path.stat().st_mode))
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())  # Some file systems tell of a full disk only now.
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
