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
from typing import Any

from demur.errors import DemurError
from demur.images.decoding import format_of
from demur.schema import Answer
from demur.server.documents import as_file
from demur.server.metrics import Metrics
from demur.server.settings import Settings
from demur.text import spreadsheet_safe

_MOST_WAITING_BYTES = 2**26
_BLOCK = 4096
_RECOUNT_SECONDS = 10
_KINDS = ("accepted", "flagged")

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

    def offer(self, uploads: list[bytes], answer: Answer, request_id: str) -> None:
        if not (answer["outlier"] or random.random() < self._share):
            return
        if self._offered - self._handled > _MOST_WAITING_BYTES:
            self._results.labels(answer["model"]["name"], "busy").inc()
            return
        self._offered += (size := sum(map(len, uploads)) + _BLOCK)
        self._thread.submit(
            self._handle, uploads, _row(answer, request_id), answer["model"]["name"], size
        )

    def _handle(self, uploads: list[bytes], row: dict[str, str], model: str, size: int) -> None:
        try:
            result = self._store(list(map(as_file, uploads)), row, model)
        except (OSError, ValueError):
            result = "failed"
        self._results.labels(model, result).inc()
        self._handled += size

    def _store(self, files: list[bytes], row: dict[str, str], model: str) -> str:
        kind = _KINDS[bool(row["reasons"])]
        stem = hashlib.sha256(b"".join(files)).hexdigest()[:24]
        names = [f"{kind}/{stem}{'b' * n}.{str(format_of(f)).lower()}" for n, f in enumerate(files)]
        folder, size = self._root / model, sum(_on_disk(len(file)) for file in files)
        row = dict(zip(("path", "path2"), names, strict=False)) | row
        size += len(",".join(row.values()).encode()) + len(row)
        self._root.mkdir(0o750, exist_ok=True)
        with self._tally(kind).open("a+") as tally:
            fcntl.flock(tally, fcntl.LOCK_EX)  # Other workers and replicas write here too.
            if (folder / names[0]).exists():
                return "duplicate"
            tally.seek(0)
            used = int(stored := tally.read() or 0)
            stale = monotonic() > self._counted[kind] + _RECOUNT_SECONDS
            if not stored or (stale and used + size > self._room):
                used, self._counted[kind] = self._measure(kind), monotonic()
            fits = used + size <= self._room
            tally.truncate(0)
            tally.write(str(used + size * fits))
            if fits:
                (folder / kind).mkdir(parents=True, exist_ok=True)
                for name, file in zip(names, files, strict=True):
                    (folder / name).write_bytes(file)
                _append(folder / f"{kind}.csv", row)
        return "kept" if fits else "full"

    def _tally(self, kind: str) -> Path:
        return self._root / f".{kind}-bytes"

    def _measure(self, kind: str) -> int:
        """Someone may have made room."""
        files = [*self._root.glob(f"*/{kind}/*"), *self._root.glob(f"*/{kind}.csv")]
        return sum(_on_disk(file.stat().st_size) for file in files)


def _row(answer: Any, request_id: str) -> dict[str, str]:
    """The label is left empty: one that was filled in already would be believed."""
    if "class" in answer:
        guess = {
            "label": "",
            "predicted": answer["class"],
            "confidence": f"{answer['confidence']:.4f}",
        }
    else:
        guess = dict.fromkeys(answer["outputs"] if answer["mean"].ndim == 1 else ["target"], "")
    row = guess | {
        "reasons": " ".join(answer["reasons"]),
        "familiarity": f"{answer['familiarity']:.4f}",
        "version": answer["model"]["version"],
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "request_id": request_id,
    }
    return {spreadsheet_safe(name): spreadsheet_safe(text) for name, text in row.items()}


def _append(table: Path, row: dict[str, str]) -> None:
    # With a byte order mark, which only a new file gets, spreadsheets read it as UTF-8.
    with table.open("a", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([row.values()] if file.tell() else [row, row.values()])


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
