"""Keep flagged images, and a random sample of accepted ones, for a person to label."""

import csv
import fcntl
import hashlib
import logging
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import IO, Any

from demur.errors import DemurError
from demur.images.decoding import format_of
from demur.review.table import ReviewTable, Row
from demur.schema import Answer, Options
from demur.server.http.json import as_file
from demur.server.metrics import Metrics
from demur.server.settings import Settings
from demur.system.atomic import atomic_file
from demur.system.text import spreadsheet_safe

_MOST_WAITING_BYTES = 2**26
_BLOCK = 4096
_RECOUNT_SECONDS = 10
_KINDS = ("accepted", "flagged")
_DETAILS = {"coverage", "logits", "spread"}
"""The options that change neither the best guess nor the flag."""

log = logging.getLogger("demur")


class Review:
    """Each kind has half of the room, so that a flood of flagged images leaves the sample alone.

    Nothing is ever deleted, since a person may be at work on it.
    """

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._root = Path(str(settings.review_dir))
        self._room = settings.review_mib * 2**20 // len(_KINDS)
        self._share, self._results = settings.review_share, metrics.reviews
        self._thread = ThreadPoolExecutor(1, "review")
        self._offered = self._handled = 0
        """Bytes. Each has one writer, so neither needs a lock."""
        self._counted = dict.fromkeys(_KINDS, -float("inf"))
        try:
            self._root.mkdir(0o750, parents=True, exist_ok=True)
            for kind in _KINDS:
                self._tally(kind).touch()
        except OSError as error:
            raise DemurError(
                f"Cannot write in --review-dir {self._root}: {error.strerror}."
            ) from None

    def offer(
        self, uploads: list[bytes], answer: Answer, options: Options, request_id: str
    ) -> None:
        if not (answer["outlier"] or random.random() < self._share):
            return
        if self._offered - self._handled > _MOST_WAITING_BYTES:
            self._results.labels(answer["model"]["name"], "busy").inc()
            return
        self._offered += (size := sum(map(len, uploads)) + _BLOCK)
        row = _row(answer, options, request_id)
        self._thread.submit(self._handle, uploads, row, answer["model"]["name"], size)

    def _handle(self, uploads: list[bytes], row: dict[str, str], model: str, size: int) -> None:
        try:
            result = self._store(list(map(as_file, uploads)), row, model)
        except (OSError, ValueError, csv.Error):
            result = "failed"
        self._results.labels(model, result).inc()
        self._handled += size

    def _store(self, files: list[bytes], row: dict[str, str], model: str) -> str:
        kind = _KINDS[bool(row["reasons"])]
        stem = hashlib.sha256(b"".join(files)).hexdigest()[:24]
        names = [f"{kind}/{stem}{'b' * n}.{str(format_of(f)).lower()}" for n, f in enumerate(files)]
        folder = self._root / model
        images = {folder / name: file for name, file in zip(names, files, strict=True)}
        row = dict(zip(("path", "path2"), names, strict=False)) | row
        self._root.mkdir(0o750, exist_ok=True)
        with self._tally(kind).open("a+b", buffering=0) as tally:
            fcntl.flock(tally, fcntl.LOCK_EX)  # Other workers and replicas write here too.
            return self._store_locked(images, row, folder / f"{kind}.csv", tally)

    def _store_locked(
        self, images: dict[Path, bytes], row: Row, table_path: Path, tally: IO[bytes]
    ) -> str:
        """An image is stored once, with a row for each version and options that answered it."""
        table = ReviewTable(table_path)
        present = [path for path in images if path.exists()]
        whole = [path for path in present if path.read_bytes() == images[path]]
        missing = [path for path in images if path not in whole]
        earlier_rows = table.rows_of(row["path"]) if present else []
        is_listed = any(_same_request(row, earlier) for earlier in earlier_rows)
        if is_listed and not missing:
            return "duplicate"

        size = sum(_on_disk(len(images[path])) for path in missing)
        size -= sum(_on_disk(path.stat().st_size) for path in present if path in missing)
        if not is_listed:
            size += len(",".join(row.values()).encode()) + len("\r\n")
        if present and (missing or not earlier_rows):
            tally.truncate(0)  # The write that failed here was counted as if it had succeeded.
        used = self._used(table_path.stem, tally, size)
        if used + size > self._room:
            _record(tally, used)
            return "full"

        _record(tally, used + size)
        try:
            for path in missing:
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_file(path) as temporary:
                    temporary.write_bytes(images[path])
            if not is_listed:
                table.append(row)
        except BaseException:
            if not earlier_rows:
                for path in images:
                    path.unlink(missing_ok=True)
            if present:
                tally.truncate(0)
            else:
                _record(tally, used)
            raise
        return "kept"

    def _used(self, kind: str, tally: IO[bytes], size: int) -> int:
        """The bytes that a kind takes up, counted afresh if `size` more would not fit."""
        tally.seek(0)
        stored = tally.read()
        stale = monotonic() > self._counted[kind] + _RECOUNT_SECONDS
        if stored.isdigit() and not (stale and int(stored) + size > self._room):
            return int(stored)
        self._counted[kind] = monotonic()
        return self._measure(kind)

    def _tally(self, kind: str) -> Path:
        return self._root / f".{kind}-bytes"

    def _measure(self, kind: str) -> int:
        """Someone may have made room."""
        files = [*self._root.glob(f"*/{kind}/*"), *self._root.glob(f"*/{kind}.csv")]
        return sum(_on_disk(file.stat().st_size) for file in files)


def _row(answer: Any, options: Options, request_id: str) -> dict[str, str]:
    """The label is left empty: one that was filled in already would be believed."""
    if "class" in answer:
        guess = {
            "label": "",
            "predicted": answer["class"],
            "confidence": f"{answer['confidence']:.4f}",
        }
    else:
        guess = dict.fromkeys(answer["outputs"] if answer["mean"].ndim == 1 else ["target"], "")
    overrides = options.model_dump(exclude=_DETAILS, exclude_defaults=True)
    row = guess | {
        "reasons": " ".join(answer["reasons"]),
        "familiarity": f"{answer['familiarity']:.4f}",
        "version": answer["model"]["version"],
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "request_id": request_id,
        # Last, so that rows from a replica that does not write it still line up.
        "options": " ".join(f"{name}={value}" for name, value in overrides.items()),
    }
    return {spreadsheet_safe(name): spreadsheet_safe(text) for name, text in row.items()}


def _same_request(row: Row, earlier: Row) -> bool:
    return all(row[name] == earlier.get(name, "") for name in ("version", "options"))


def _record(tally: IO[bytes], used: int) -> None:
    """If this fails the tally is empty, and the next writer counts afresh."""
    tally.truncate(0)
    tally.write(str(used).encode())


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
