"""Choose the images to keep for review: all flagged ones, and a random sample of the rest."""

import csv
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

from demur.images.data_urls import as_file
from demur.review.fused import answers_by_view, model_names
from demur.review.quota import BLOCK_BYTES
from demur.review.store import ReviewStore
from demur.review.table import Row
from demur.schema import Answer, Fused, Options
from demur.system.text import spreadsheet_safe
from demur.tasks.presentation import presenter_for

_MAX_WAITING_BYTES = 64 * 2**20
_DETAIL_OPTIONS = {"coverage", "logits", "spread"}
"""The options that change neither the best guess nor the flag."""


class ReviewSampler:
    """Chooses among the answers that it is offered, and stores their images on its own thread.

    Args:
        store: Where the images go.
        share: The share of accepted answers to keep.
        on_outcome: Called for each chosen image with the model's name and what became of the
            image: "kept", "duplicate", "full", "busy" or "failed".
    """

    def __init__(
        self, store: ReviewStore, share: float, on_outcome: Callable[[str, str], None]
    ) -> None:
        self._store = store
        self._share = share
        self._on_outcome = on_outcome
        self._thread = ThreadPoolExecutor(1, "review")
        # Each of these has one writer, so neither needs a lock.
        self._queued_bytes = 0
        self._handled_bytes = 0

    def offer(
        self, uploads: list[bytes], answer: Answer, options: Options, request_id: str
    ) -> None:
        """Perhaps keep the image of an answer. `uploads` has a file or data URL for each frame."""
        if self._is_chosen(answer):
            row = _row(answer, _overrides(options), request_id)
            self._enqueue(answer["model"]["name"], uploads, row)

    def offer_fused(
        self, uploads: list[bytes], answer: Fused, options: Options, request_id: str
    ) -> None:
        """Perhaps keep the views of a fused answer, under its first model.

        Every view of a flagged answer is kept, and so is a view that was left out as unfamiliar.
        An accepted answer is sampled with just one view, so that it counts once in the error rate.
        """
        models = model_names(answer, len(uploads))
        # With this among its options, a row is not held to the bundle's promise for single images.
        overrides = {"fused": "+".join(models)} | _overrides(options)

        views = answers_by_view(answer, len(uploads))
        accepted = [view for view in views if not view["reasons"]]
        sample = accepted[0] if accepted and self._is_chosen(answer) else None
        for upload, view in zip(uploads, views, strict=True):
            if view["reasons"] or view is sample:
                self._enqueue(models[0], [upload], _row(view, overrides, request_id))

    def _is_chosen(self, answer: Answer) -> bool:
        return answer["outlier"] or random.random() < self._share

    def _enqueue(self, model: str, uploads: list[bytes], row: Row) -> None:
        if self._queued_bytes - self._handled_bytes > _MAX_WAITING_BYTES:
            self._on_outcome(model, "busy")
            return
        size = sum(len(upload) for upload in uploads) + BLOCK_BYTES
        self._queued_bytes += size
        self._thread.submit(self._write, model, uploads, row, size)

    def _write(self, model: str, uploads: list[bytes], row: Row, size: int) -> None:
        outcome: str
        try:
            frames = [as_file(upload) for upload in uploads]
            outcome = self._store.add(model, frames, row)
        except (OSError, ValueError, csv.Error):
            outcome = "failed"
        self._on_outcome(model, outcome)
        self._handled_bytes += size


def _overrides(options: Options) -> dict[str, Any]:
    return options.model_dump(exclude=_DETAIL_OPTIONS, exclude_defaults=True)


def _row(answer: Answer, overrides: dict[str, Any], request_id: str) -> Row:
    row = presenter_for(answer).review_cells(answer) | {
        "reasons": " ".join(answer["reasons"]),
        "familiarity": f"{answer['familiarity']:.4f}",
        "version": answer["model"]["version"],
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "request_id": request_id,
        # Last, so that rows from a replica that does not write it still line up.
        "options": " ".join(f"{name}={value}" for name, value in overrides.items()),
    }
    return {spreadsheet_safe(name): spreadsheet_safe(text) for name, text in row.items()}
