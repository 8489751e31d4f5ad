"""The room that one kind of image may take in the review folder."""

import fcntl
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import IO

BLOCK_BYTES = 4096
_RECOUNT_SECONDS = 10


def size_on_disk(size: int) -> int:
    """Return a file's size rounded up to whole blocks."""
    return math.ceil(size / BLOCK_BYTES) * BLOCK_BYTES


class Tally:
    """An open, locked file that holds a count of bytes, or nothing if the count is unknown."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self) -> int | None:
        self._file.seek(0)
        stored = self._file.read()
        return int(stored) if stored.isdigit() else None

    def write(self, used: int) -> None:
        # If the disk is full this leaves the tally empty, and the next writer counts afresh.
        self.clear()
        self._file.write(str(used).encode())

    def clear(self) -> None:
        self._file.truncate(0)


class Quota:
    """The bytes that the images and tables of one kind, such as "flagged", take over all models.

    Other workers and replicas write to the folder too, so they share a tally, which is also their
    lock.
    """

    def __init__(self, root: Path, kind: str, capacity: int) -> None:
        self.capacity = capacity
        self.tally_path = root / f".{kind}-bytes"
        self._root = root
        self._kind = kind
        self._measured_at = -math.inf

    @contextmanager
    def locked(self) -> Iterator[Tally]:
        """Keep other writers of this kind out, and yield the tally."""
        with self.tally_path.open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield Tally(file)

    def used(self, tally: Tally, wanted: int) -> int:
        """Return the bytes in use, measured afresh now and then if `wanted` more would not fit."""
        recorded = tally.read()
        if recorded is None:
            return self._measure()
        is_stale = monotonic() > self._measured_at + _RECOUNT_SECONDS
        if is_stale and recorded + wanted > self.capacity:
            return self._measure()  # Someone may have made room.
        return recorded

    def _measure(self) -> int:
        self._measured_at = monotonic()
        images = self._root.glob(f"*/{self._kind}/*")
        tables = self._root.glob(f"*/{self._kind}.csv")
        return sum(size_on_disk(file.stat().st_size) for file in [*images, *tables])
