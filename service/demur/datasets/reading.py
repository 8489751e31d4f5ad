"""Decode a set of images in batches. Those that cannot be used are named and passed over."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from demur.datasets.example import Example
from demur.datasets.ledger import Digests, digest
from demur.errors import DataError, DemurError
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels
from demur.images.streaming import batch_size, decoded_batches

_FAULTS_NAMED = 10

log = logging.getLogger("demur")


@dataclass(frozen=True)
class ImageBatch:
    """Some images of a set, as the network takes them."""

    examples: list[Example]
    digests: Digests
    """Equal for images that reach the network as the same pixels."""
    pixels: Pixels


class ImageReader:
    """One pass over a set, through the decoder that serving uses.

    Iterate over it to read the whole set. To read it in parts, enter it and call `read`.

    Args:
        examples: The set.
        preprocessing: The network's input.
        title: What the progress bar says.
        decode: Gives an example's pixels, if they are not simply its file's.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        preprocessing: Preprocessing,
        title: str,
        decode: Callable[[Example], Pixels] | None = None,
    ) -> None:
        self._examples = examples
        self._batch_size = batch_size(preprocessing)
        self._title = title
        self._decode = decode or (lambda example: preprocessing.pixels(example.source))
        self._faults: list[str] = []

    def __iter__(self) -> Iterator[ImageBatch]:
        """Yield the readable images in order, and at the end log the others.

        Raises:
            DataError: No image could be used.
        """
        with self:
            yield from self.read(self._examples)

    def __enter__(self) -> Self:
        quiet = not log.isEnabledFor(logging.INFO)
        total = len(self._examples)
        self._progress = tqdm(desc=self._title, total=total, unit=" images", disable=quiet)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._progress.close()
        if error is None:
            self._report_faults()

    def read(self, part: Sequence[Example]) -> Iterator[ImageBatch]:
        """Yield the readable images of a part of the set, in order."""
        remaining = iter(part)
        for outcomes in decoded_batches(part, self._decode, self._batch_size):
            examples = []
            images = []
            for outcome in outcomes:
                example = next(remaining)
                if isinstance(outcome.result, DemurError):
                    self._faults.append(f"{example.name}: {outcome.result}")
                else:
                    examples.append(example)
                    images.append(outcome.result)
            if examples:
                digests = np.array([digest(image.data) for image in images], np.uint32)
                yield ImageBatch(examples, digests, np.array(images))
            self._progress.update(len(outcomes))

    def skip(self, count: int) -> None:
        """Count as done some images that need not be read."""
        self._progress.update(count)

    def note_not_finite(self, batch: ImageBatch, finite: NDArray[np.bool_]) -> None:
        """Count as unusable the images of a batch for which the network gave no number."""
        for row in np.flatnonzero(~finite):
            name = batch.examples[row].name
            self._faults.append(f"{name}: The network's output is not a number.")

    def _report_faults(self) -> None:
        faults = self._faults
        total = len(self._examples)
        if not faults:
            return
        if len(faults) == total:
            raise DataError(f"None of the {total:,} images could be used. {faults[0]}")
        log.warning("Passed over %d of %d images:", len(faults), total)
        for fault in faults[:_FAULTS_NAMED]:
            log.warning("  %s", fault)
