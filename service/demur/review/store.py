"""The review folder, which holds images and their tables until a person labels them.

Each model has the folders `accepted` and `flagged`, and a table of the same name beside each.
"""

import hashlib
from pathlib import Path
from typing import Literal

from demur.errors import DemurError
from demur.images.decoding import format_of
from demur.review.quota import Quota, Tally, size_on_disk
from demur.review.table import ReviewTable, Row
from demur.system.atomic import atomic_file
from demur.system.spelling import option

Outcome = Literal["kept", "duplicate", "full"]

_KINDS = ("accepted", "flagged")
_FOLDER_MODE = 0o750
# The column that names each frame, and what is added to its file's stem.
_FRAME_SUFFIXES = {"path": "", "path2": "b"}
# Rows for one image that agree in these columns record the same answer.
_IDENTIFYING_COLUMNS = ("version", "options")


class ReviewStore:
    """Adds images to the review folder. Nothing is deleted, since a person may be at work on it.

    Each kind has half of the `capacity` in bytes, so that a flood of flagged images leaves the
    sample of accepted ones alone.
    """

    def __init__(self, root: Path, capacity: int) -> None:
        self._root = root
        self._quotas = {kind: Quota(root, kind, capacity // len(_KINDS)) for kind in _KINDS}

    def check_writable(self) -> None:
        """Create the folder, or raise DemurError if it cannot be written."""
        try:
            self._root.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
            for quota in self._quotas.values():
                quota.tally_path.touch()
        except OSError as error:
            where = option("review_dir", str(self._root))
            raise DemurError(f"Cannot write in {where}: {error.strerror}.") from error

    def add(self, model: str, frames: list[bytes], row: Row) -> Outcome:
        """Store an image once, with a row for each version and set of options that answered it.

        Args:
            model: The name of the model that answered.
            frames: The image's file, or the two files of a pair.
            row: The cells that describe the answer. Those that name the files are added here.

        Raises:
            OSError: A write failed. No partial image or row is left.
            ValueError, csv.Error: Someone has made the table unreadable.
        """
        kind = "flagged" if row["reasons"] else "accepted"
        folder = self._root / model
        stem = _content_hash(frames)
        path_cells = {}
        files = {}
        for (column, suffix), frame in zip(_FRAME_SUFFIXES.items(), frames, strict=False):
            extension = str(format_of(frame)).lower()
            name = f"{kind}/{stem}{suffix}.{extension}"
            path_cells[column] = name
            files[folder / name] = frame

        self._root.mkdir(_FOLDER_MODE, exist_ok=True)  # It may have been moved aside.
        quota = self._quotas[kind]
        with quota.locked() as tally:
            entry = _Entry(files, path_cells | row, ReviewTable(folder / f"{kind}.csv"))
            return _add_entry(entry, quota, tally)


def _content_hash(files: list[bytes]) -> str:
    """Return a short name for the contents of some files."""
    return hashlib.sha256(b"".join(files)).hexdigest()[:24]


class _Entry:
    """An image's files and its row, compared with what the folder holds of them already."""

    def __init__(self, files: dict[Path, bytes], row: Row, table: ReviewTable) -> None:
        self._files = files
        self._row = row
        self._table = table
        self.existing = [path for path in files if path.exists()]
        intact = [path for path in self.existing if path.read_bytes() == files[path]]
        self._unwritten = [path for path in files if path not in intact]
        self._earlier_rows = table.rows_of(row["path"]) if self.existing else []
        self._is_listed = any(_is_same_answer(row, earlier) for earlier in self._earlier_rows)

    def is_complete(self) -> bool:
        return self._is_listed and not self._unwritten

    def is_damaged(self) -> bool:
        """Return whether an earlier write of this image stopped halfway."""
        if not self.existing:
            return False
        return bool(self._unwritten) or not self._earlier_rows

    def added_bytes(self) -> int:
        size = 0
        for path in self._unwritten:
            size += size_on_disk(len(self._files[path]))
            if path in self.existing:
                size -= size_on_disk(path.stat().st_size)
        if not self._is_listed:
            line = ",".join(self._row.values()) + "\r\n"
            size += len(line.encode())
        return size

    def write(self) -> None:
        for path in self._unwritten:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(path) as temporary:
                temporary.write_bytes(self._files[path])
        if not self._is_listed:
            self._table.append(self._row)

    def remove_unlisted_files(self) -> None:
        if not self._earlier_rows:
            for path in self._files:
                path.unlink(missing_ok=True)


def _add_entry(entry: _Entry, quota: Quota, tally: Tally) -> Outcome:
    if entry.is_complete():
        return "duplicate"
    if entry.is_damaged():
        tally.clear()  # The write that failed was counted as if it had succeeded.

    size = entry.added_bytes()
    used = quota.used(tally, size)
    if used + size > quota.capacity:
        tally.write(used)
        return "full"

    tally.write(used + size)
    try:
        entry.write()
    except BaseException:
        entry.remove_unlisted_files()
        if entry.existing:
            tally.clear()
        else:
            tally.write(used)
        raise
    return "kept"


def _is_same_answer(row: Row, earlier: Row) -> bool:
    return all(row.get(name, "") == earlier.get(name, "") for name in _IDENTIFYING_COLUMNS)
