"""Run a backbone over a set of images."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur.datasets.example import Example
from demur.datasets.ledger import Digests, Identities
from demur.datasets.reading import ImageReader
from demur.images.augmentation import augment
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels, frames_of
from demur.runtime.backbone import Backbone, BackboneOutput
from demur.runtime.devices import CPU

_CHUNK_IMAGES = 512


@dataclass(frozen=True)
class FeatureSet:
    """Images, and what the backbone made of each. The outputs are on the CPU."""

    examples: list[Example]
    digests: Digests
    """Equal for images that reach the network as the same pixels."""
    output: BackboneOutput

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        """Return the rows of several sets as one."""
        parts = list(parts)
        examples = [example for part in parts for example in part.examples]
        digests = np.concatenate([part.digests for part in parts])
        return cls(examples, digests, BackboneOutput.joined([part.output for part in parts]))

    def rows(self, which: ArrayLike | slice) -> Self:
        """Select images by a mask, by indices or by a slice."""
        rows = np.arange(len(self))[which]  # type: ignore[index]
        examples = [self.examples[row] for row in rows]
        return type(self)(examples, self.digests[rows], self.output.rows(rows))

    @property
    def identities(self) -> Identities:
        """The images without their outputs, which are too large to keep for a whole set."""
        return Identities(self.examples, self.digests)

    def among(self, examples: Collection[Example]) -> NDArray[np.bool_]:
        """Return which of the images are some of these."""
        wanted = set(examples)
        return np.array([example in wanted for example in self.examples], bool)

    def without(self, examples: Collection[Example]) -> Self:
        """Return the images that are none of these."""
        return self.rows(~self.among(examples))

    def select(self, examples: Sequence[Example]) -> Self:
        """Return those of these images that the set has, in their order."""
        rows = {example: row for row, example in enumerate(self.examples)}
        return self.rows(np.array([rows[each] for each in examples if each in rows], np.intp))

    def shuffled(self) -> Self:
        """Return the images in an order that is as good as random, and always the same."""
        return self.rows(np.argsort(self.digests))

    def chunks(self) -> Iterator[Self]:
        """Yield the images in parts that are small enough to compute on."""
        for start in range(0, len(self), _CHUNK_IMAGES):
            yield self.rows(slice(start, start + _CHUNK_IMAGES))

    def __len__(self) -> int:
        return len(self.examples)


class FeatureExtractor:
    """The serving decoder and a backbone. Images that cannot be used are named and passed over."""

    def __init__(self, preprocessing: Preprocessing, backbone: Backbone) -> None:
        self.preprocessing = preprocessing
        self._backbone = backbone

    def stream(self, examples: Sequence[Example], title: str) -> Iterator[FeatureSet]:
        """Yield the features of a set in chunks, under a progress bar with this title."""
        return self._chunks(ImageReader(examples, self.preprocessing, title))

    def extract(self, examples: Sequence[Example], title: str) -> FeatureSet:
        """Return the features of a whole set."""
        return FeatureSet.joined(self.stream(examples, title))

    def extract_pixels(self, images: Sequence[Pixels], title: str) -> FeatureSet:
        """Return the features of images that are already as the network takes them."""
        pixels = {Example(f"{title} {row}", image): image for row, image in enumerate(images)}
        reader = ImageReader(list(pixels), self.preprocessing, title, pixels.__getitem__)
        return FeatureSet.joined(self._chunks(reader))

    def extract_augmented(self, originals: FeatureSet, title: str) -> FeatureSet:
        """Return the features of a harmlessly altered copy of each image.

        The same image always gets the same copy.
        """
        preprocessing = self.preprocessing
        seeds = dict(zip(originals.examples, originals.digests.tolist(), strict=True))
        side = min(preprocessing.height, preprocessing.width)

        def decode(example: Example) -> Pixels:
            pictures = map(preprocessing.picture, frames_of(example.source))
            copies = [augment(picture, side, Random(seeds[example])) for picture in pictures]
            return preprocessing.pixels(tuple(copies))

        reader = ImageReader(originals.examples, preprocessing, title, decode)
        return FeatureSet.joined(self._chunks(reader))

    def _chunks(self, reader: ImageReader) -> Iterator[FeatureSet]:
        pending: list[FeatureSet] = []
        for batch in reader:
            output = self._backbone.run(batch.pixels).to(CPU)
            features = FeatureSet(batch.examples, batch.digests, output)
            finite = np.isfinite(output.taps.numpy()).all(1)
            if not finite.all():
                reader.note_not_finite(batch, finite)
                features = features.rows(finite)
            pending.append(features)
            if sum(map(len, pending)) >= _CHUNK_IMAGES:
                yield FeatureSet.joined(pending)
                pending = []
        if pending:
            yield FeatureSet.joined(pending)
