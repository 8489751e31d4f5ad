"""A store on disk for results that are slow to compute, shared by all of a user's processes.

SQLite makes each write whole, and makes processes take turns. The cache is only ever a shortcut: if
it cannot be used, that is said once, and everything is computed.
"""

import logging
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self

import platformdirs

from demur.errors import DemurError

FOLDER_VARIABLE = "DEMUR_CACHE_DIR"
SIZE_VARIABLE = "DEMUR_CACHE_MIB"
_DEFAULT_MIB = 2048
_FILE_NAME = "cache.sqlite"
_LOCK_SECONDS = 60

# The values have a table of their own, so that marking one as used does not write it again.
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS uses_by_time ON uses (time);
"""
_BYTES_IN_USE = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""

_unusable_files: set[Path] = set()

log = logging.getLogger("demur")


class DiskCache:
    """Bytes by key. When it is full, those that were used longest ago are dropped.

    Args:
        folder: Where its one file is kept.
        max_bytes: The most that the file may hold. With 0, nothing is read or written.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._file = folder / _FILE_NAME
        self._max_bytes = max_bytes

    @property
    def enabled(self) -> bool:
        """Whether it is worth asking."""
        return self._max_bytes > 0 and self._file not in _unusable_files

    @classmethod
    def of_user(cls) -> Self:
        """Return the cache that the environment names, or else the one in the user's folder.

        Raises:
            DemurError: The size is not a number.
        """
        folder = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("demur")
        size = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_MIB)
        if not size.isdecimal():
            raise DemurError(f"{SIZE_VARIABLE} is a whole number of MiB, or 0, not {size!r}.")
        return cls(Path(folder).expanduser(), int(size) * 2**20)

    def get(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the values of those keys that it has."""
        found: dict[bytes, bytes] = {}
        if not self.enabled:
            return found
        with self._forgiving(), self._transaction() as database:
            for key in keys:
                row = database.execute("SELECT value FROM entries WHERE key = ?", [key]).fetchone()
                if row is not None:
                    (found[key],) = row
            _mark_used(database, found)
        return found

    def put(self, values: Mapping[bytes, bytes]) -> None:
        """Keep some values."""
        fitting = {key: value for key, value in values.items() if len(value) < self._max_bytes}
        if not self.enabled or not fitting:
            return
        with self._forgiving(), self._transaction() as database:
            database.executemany("REPLACE INTO entries VALUES (?, ?)", fitting.items())
            _mark_used(database, fitting)
            self._make_room(database)

    def _make_room(self, database: sqlite3.Connection) -> None:
        while database.execute(_BYTES_IN_USE).fetchone()[0] > self._max_bytes:
            oldest = database.execute("SELECT key FROM uses ORDER BY time LIMIT 1").fetchone()
            if oldest is None:
                return
            database.execute("DELETE FROM entries WHERE key = ?", oldest)
            database.execute("DELETE FROM uses WHERE key = ?", oldest)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        # What is kept says something of the user's images, so only the user may read it.
        self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._file.touch(0o600)
        with closing(sqlite3.connect(self._file, _LOCK_SECONDS)) as database, database:
            database.executescript(_SCHEMA)
            # A reader that waited to become a writer could deadlock with another.
            database.execute("BEGIN IMMEDIATE")
            yield database

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            _unusable_files.add(self._file)
            log.warning(
                "Going on without the cache %s (%s). Delete it, or set %s to another folder.",
                self._file,
                error,
                FOLDER_VARIABLE,
            )


def _mark_used(database: sqlite3.Connection, keys: Iterable[bytes]) -> None:
    now = time.time()
    database.executemany("REPLACE INTO uses VALUES (?, ?)", [(key, now) for key in keys])
