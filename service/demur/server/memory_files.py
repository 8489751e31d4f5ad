"""Files that processes share by descriptor."""

import os
import sys
import tempfile
from typing import BinaryIO


def memory_file(purpose: str) -> BinaryIO:
    """Return an empty file that has no name, and so cannot be cleaned away.

    On Linux it is on no disk either, so that a full one cannot harm it.

    Args:
        purpose: What listings of a process's open files call it.
    """
    name = f"demur-{purpose}"
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create(name), "w+b")
    return tempfile.TemporaryFile(prefix=name)
