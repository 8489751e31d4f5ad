"""Run a backbone over a set of images."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from demur.datasets.example import Example
from demur.datasets.ledger import Digests, Identities
from demur.datasets.reading import ImageBatch, ImageReader
from demur.images.augmentation import augment
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels
from demur.runtime.backbone import Backbone, BackboneOutput
from demur.runtime.devices import CPU
from demur.runtime.feature_cache import Content, FeatureCache, read_content

_CHUNK_IMAGES = 512
_UNCHANGED = ""

Change = Callable[[Example, Image.Image], Image.Image]
"""Makes another picture of one of an example's frames."""
Decode = Callable[[Example, Content], Pixels]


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
    """The serving decoder and a backbone. Images that cannot be used are named and passed over.

    What it computes is kept in the user's cache, unless the images are so small that running the
    network is quicker than looking them up.
    """

    def __init__(self, preprocessing: Preprocessing, backbone: Backbone) -> None:
        self.preprocessing = preprocessing
        self._backbone = backbone
        self._cache = None if preprocessing.tiny else FeatureCache(preprocessing, backbone)

    def stream(self, examples: Sequence[Example], title: str) -> Iterator[FeatureSet]:
        """Yield the features of a set in chunks, under a progress bar with this title."""

        def decode(_: Example, content: Content) -> Pixels:
            return self.preprocessing.pixels(content)

        return self._chunks(examples, title, decode, _UNCHANGED)

    def extract(self, examples: Sequence[Example], title: str) -> FeatureSet:
        """Return the features of a whole set."""
        return FeatureSet.joined(self.stream(examples, title))

    def extract_generated(self, draw: Callable[[], Iterable[Pixels]], title: str) -> BackboneOutput:
        """Return the output for generated pictures, which are not drawn if it is in the cache.

        Args:
            draw: Returns frames as the network takes them. Unless they are tiny, they must be the
                same whenever the title is.
            title: What the progress bar says.
        """
        cache = self._cache
        output = cache.recall_set(title) if cache else None
        if output is not None:
            return output

        frames = self.preprocessing.frames
        images = [np.tile(picture, (1, 1, frames)) for picture in draw()]
        pixels = {Example(f"{title} {row}", image): image for row, image in enumerate(images)}
        reader = ImageReader(list(pixels), self.preprocessing, title, pixels.__getitem__)
        output = FeatureSet.joined(self._run(batch, reader) for batch in reader).output
        if cache:
            cache.keep_set(title, output)
        return output

    def extract_changed(
        self, examples: Sequence[Example], title: str, change: Change
    ) -> FeatureSet:
        """Return the features of changed copies. The title stands for the change in the cache."""

        def decode(example: Example, content: Content) -> Pixels:
            pictures = map(self.preprocessing.picture, content)
            copies = [change(example, picture) for picture in pictures]
            return self.preprocessing.pixels(tuple(copies))

        return FeatureSet.joined(self._chunks(examples, title, decode, title))

    def extract_augmented(self, originals: FeatureSet, title: str) -> FeatureSet:
        """Return the features of a harmlessly altered copy of each image.

        The same image always gets the same copy.
        """
        seeds = dict(zip(originals.examples, originals.digests.tolist(), strict=True))
        side = min(self.preprocessing.height, self.preprocessing.width)

        def alter(example: Example, picture: Image.Image) -> Image.Image:
            return augment(picture, side, Random(seeds[example]))

        return self.extract_changed(originals.examples, title, alter)

    def _chunks(
        self, examples: Sequence[Example], title: str, decode: Decode, change: str
    ) -> Iterator[FeatureSet]:
        cache = self._cache
        keys: dict[Example, bytes] = {}

        def read(example: Example) -> Pixels:
            content = read_content(example)
            if cache is not None:
                # From the very bytes that are decoded, since a file may change at any time.
                keys[example] = cache.key(content, change)
            return decode(example, content)

        with ImageReader(examples, self.preprocessing, title, read) as reader:
            for start in range(0, len(examples), _CHUNK_IMAGES):
                chunk = examples[start : start + _CHUNK_IMAGES]
                parts = self._recall(chunk, change)
                known = {example for part in parts for example in part.examples}
                reader.skip(len(known))
                missing = [example for example in chunk if example not in known]
                computed = [self._run(batch, reader) for batch in reader.read(missing)]
                self._keep(computed, keys)
                keys.clear()
                if parts or computed:
                    yield FeatureSet.joined(parts + computed).select(chunk)

    def _run(self, batch: ImageBatch, reader: ImageReader) -> FeatureSet:
        output = self._backbone.run(batch.pixels).to(CPU)
        features = FeatureSet(batch.examples, batch.digests, output)
        finite = np.isfinite(output.taps.numpy()).all(1)
        if finite.all():
            return features
        reader.note_not_finite(batch, finite)
        return features.rows(finite)

    def _recall(self, examples: Sequence[Example], change: str) -> list[FeatureSet]:
        recalled = self._cache.recall(examples, change) if self._cache else None
        return [] if recalled is None else [FeatureSet(*recalled)]

    def _keep(self, parts: list[FeatureSet], keys: dict[Example, bytes]) -> None:
        if self._cache is None or not parts:
            return
        new = FeatureSet.joined(parts)
        own_keys = [keys[example] for example in new.examples]
        self._cache.keep(own_keys, new.digests, new.output)
