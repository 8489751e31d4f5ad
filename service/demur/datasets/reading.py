"""Decode a set of images in batches. Those that cannot be used are named and passed over."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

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
        remaining = iter(self._examples)
        quiet = not log.isEnabledFor(logging.INFO)
        total = len(self._examples)
        with tqdm(desc=self._title, total=total, unit=" images", disable=quiet) as progress:
            for outcomes in decoded_batches(self._examples, self._decode, self._batch_size):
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
                progress.update(len(outcomes))
        self._report_faults()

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
