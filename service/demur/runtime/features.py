"""Stream a set of images through the serving decoder and a feature graph."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tqdm import tqdm

from demur.datasets.example import Example
from demur.errors import DataError, DemurError
from demur.images.augmentation import altered
from demur.images.preprocessing import Pixels, Preprocessing, frames_of
from demur.images.streaming import batch_size, decoded_batches
from demur.runtime.session import Outputs

_CHUNK_IMAGES = 512
_FAULTS_NAMED = 10

Digests = NDArray[np.uint32]

log = logging.getLogger("demur")


@dataclass(frozen=True)
class FeatureSet:
    """A row for each image that could be read."""

    examples: list[Example]
    digests: Digests
    """Equal for images that reach the network as the same pixels."""
    outputs: Outputs

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        return cls(
            [example for part in parts for example in part.examples],
            np.concatenate([part.digests for part in parts]),
            [np.concatenate(output) for output in zip(*(p.outputs for p in parts), strict=True)],
        )

    def rows(self, which: ArrayLike | slice) -> Self:
        """By mask, indices or slice."""
        rows = np.arange(len(self))[which]  # type: ignore[index]
        examples = [self.examples[row] for row in rows]
        return type(self)(examples, self.digests[rows], [output[rows] for output in self.outputs])

    def chunks(self) -> Iterator[Self]:
        starts = range(0, len(self), _CHUNK_IMAGES)
        return (self.rows(slice(start, start + _CHUNK_IMAGES)) for start in starts)

    def __len__(self) -> int:
        return len(self.examples)


def digest(content: bytes | memoryview) -> int:
    """Short, since a bundle keeps one for each image: a rare collision only drops an image."""
    return int.from_bytes(hashlib.sha256(content).digest()[:4])


class Network(Protocol):
    def run(self, images: Pixels, /) -> list[NDArray[Any]]:
        """Outputs with a row for each image. The second must be finite."""


class FeatureExtractor:
    """Images that cannot be used are named, counted and passed over."""

    def __init__(self, preprocessing: Preprocessing, runner: Network) -> None:
        self._preprocessing = preprocessing
        self._runner = runner

    def stream(self, examples: Sequence[Example], title: str) -> Iterator[FeatureSet]:
        return self._observe(examples, lambda e: self._preprocessing.pixels(e.source), title)

    def altered(self, originals: FeatureSet, title: str) -> FeatureSet:
        """A harmlessly altered copy of each image; always the same copy of the same image."""
        seeds = dict(zip(originals.examples, originals.digests.tolist(), strict=True))
        side = min(self._preprocessing.height, self._preprocessing.width)

        def pixels(example: Example) -> Pixels:
            pictures = map(self._preprocessing.picture, frames_of(example.source))
            copies = [altered(picture, side, Random(seeds[example])) for picture in pictures]
            return self._preprocessing.pixels(tuple(copies))

        return FeatureSet.joined(self._observe(originals.examples, pixels, title))

    def _observe(
        self, examples: Sequence[Example], pixels: Callable[[Example], Pixels], title: str
    ) -> Iterator[FeatureSet]:
        size, remaining = batch_size(self._preprocessing), iter(examples)
        faults: list[str] = []
        chunk: list[FeatureSet] = []
        quiet = not log.isEnabledFor(logging.INFO)
        with tqdm(desc=title, total=len(examples), unit=" images", disable=quiet) as progress:
            for batch in decoded_batches(examples, pixels, size):
                readable = {}
                for (result, _), example in zip(batch, remaining, strict=False):
                    if isinstance(result, DemurError):
                        faults.append(f"{example.name}: {result}")
                    else:
                        readable[example] = result
                if readable:
                    chunk.append(self._run(readable, faults))
                if len(chunk) * size >= _CHUNK_IMAGES:
                    yield FeatureSet.joined(chunk)
                    chunk = []
                progress.update(len(batch))
        if len(faults) == len(examples):
            raise DataError(f"None of the {len(examples):,} images could be used. {faults[0]}")
        if faults:
            log.warning("Passed over %d of %d images:", len(faults), len(examples))
            for fault in faults[:_FAULTS_NAMED]:
                log.warning("  %s", fault)
        if chunk:
            yield FeatureSet.joined(chunk)

    def _run(self, images: dict[Example, Pixels], faults: list[str]) -> FeatureSet:
        outputs = self._runner.run(np.array(list(images.values())))
        digests = np.array([digest(image.data) for image in images.values()], np.uint32)
        observed = FeatureSet(list(images), digests, outputs)
        finite = np.isfinite(outputs[1]).all(1)
        if finite.all():
            return observed
        broken = observed.rows(~finite).examples
        faults += (f"{example.name}: The network's output is not a number." for example in broken)
        return observed.rows(finite)
