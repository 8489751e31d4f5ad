"""Stream a set of images through the serving decoder and the feature graph."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from demur.errors import DataError, DemurError
from demur.graph.runner import Runner
from demur.images.example import Example
from demur.images.preprocessing import Preprocessing
from demur.images.streaming import batch_size, decoded_batches

_FAULTS_NAMED = 10

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Observed:
    """A row for each image that could be read."""

    examples: list[Example]
    digests: list[bytes]
    """Equal for images that reach the network as the same pixels."""
    features: NDArray[np.float32]

    def rows(self, rows: Iterable[int]) -> "Observed":
        rows = list(rows)
        examples, digests = [self.examples[r] for r in rows], [self.digests[r] for r in rows]
        return Observed(examples, digests, self.features[rows])

    def __len__(self) -> int:
        return len(self.examples)


def joined(parts: Iterable[Observed]) -> Observed:
    parts = list(parts)
    return Observed(
        [example for part in parts for example in part.examples],
        [digest for part in parts for digest in part.digests],
        np.concatenate([part.features for part in parts]),
    )


def observe(
    examples: list[Example], preprocessing: Preprocessing, runner: Runner, title: str
) -> Iterator[Observed]:
    """Yield a batch at a time. Images that cannot be used are named, counted and passed over."""
    size, faults = batch_size(preprocessing), []
    batches = decoded_batches((example.source for example in examples), preprocessing.pixels, size)
    quiet = not log.isEnabledFor(logging.INFO)
    with tqdm(desc=title, total=len(examples), unit=" images", mininterval=1, disable=quiet) as bar:
        for start, batch in zip(range(0, len(examples), size), batches, strict=True):
            readable, images = [], []
            for example, (pixels, _) in zip(examples[start : start + size], batch, strict=True):
                if isinstance(pixels, DemurError):
                    faults.append(f"{example.name}: {pixels}")
                else:
                    readable.append(example)
                    images.append(pixels)
            if images:
                (features,) = runner.run(np.array(images))
                finite = np.isfinite(features).all(1)
                faults += (
                    f"{readable[row].name}: The network's output is not a number."
                    for row in np.flatnonzero(~finite)
                )
                digests = [hashlib.sha256(image.data).digest()[:12] for image in images]
                yield Observed(readable, digests, features).rows(np.flatnonzero(finite))
            bar.update(len(batch))
    if len(faults) == len(examples):
        raise DataError(f"None of the {len(examples):,} images could be used. {faults[0]}")
    if faults:
        named = "\n  ".join(faults[:_FAULTS_NAMED])
        log.warning("Passed over %d of %d images:\n  %s", len(faults), len(examples), named)
