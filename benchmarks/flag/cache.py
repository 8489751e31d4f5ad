"""Remember a backbone's outputs on disk, so that many exports run it on each image only once."""

import hashlib
import inspect
import pickle
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch
from PIL import Image

from benchmarks.datasets import BUILD
from demur.datasets.example import Example
from demur.datasets.reading import ImageReader
from demur.export.backbone.feature_graph import FeatureGraph
from demur.images import augmentation
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Frames, Pixels
from demur.runtime.backbone import Backbone, BackboneOutput
from demur.runtime.engine import Engine
from demur.runtime.features import FeatureExtractor, FeatureSet

FOLDER = BUILD / "flag"
_ROWS_AT_ONCE = 64
_DECODED_FILES = 1500
_AUGMENTATION = hashlib.sha256(inspect.getsource(augmentation).encode()).hexdigest()[:12]

Change = Callable[[Image.Image], Image.Image]
Kept = TypeVar("Kept")


@dataclass(frozen=True)
class _CachedPreprocessing(Preprocessing):
    """Keeps the files that it decoded last, since each export reads a hundred for their look."""

    def pixels(self, source: Frames) -> Pixels:
        if isinstance(source, Path):
            return _decoded(self, source)
        return super().pixels(source)


class CachedExtractor(FeatureExtractor):
    """A `FeatureExtractor` that looks each image up by its content before it decodes it.

    Args:
        preprocessing: The backbone's input.
        backbone: What to run on the images that are new.
        tap_widths: Those of its output.
        identity: All that decides its output. It names a database, which processes may share.
    """

    def __init__(
        self,
        preprocessing: Preprocessing,
        backbone: Backbone,
        tap_widths: tuple[int, ...],
        identity: bytes,
    ) -> None:
        super().__init__(_CachedPreprocessing(**vars(preprocessing)), backbone)
        self._plain = FeatureExtractor(preprocessing, backbone)
        self._tap_widths = tap_widths

        name = hashlib.sha256(identity + repr(preprocessing).encode()).hexdigest()
        FOLDER.mkdir(parents=True, exist_ok=True)
        self._database = sqlite3.connect(FOLDER / f"{name[:16]}.sqlite", timeout=60)
        self._database.execute("PRAGMA journal_mode = WAL")
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS outputs (key TEXT PRIMARY KEY, digest, thumbnail, taps)"
        )

    @classmethod
    def of(cls, network: FeatureGraph) -> Self:
        """Return the extractor of a graph, which runs on one thread."""
        backbone = Backbone(network.graph, network.layout, Engine(threads=1))
        return cls(network.preprocessing, backbone, network.layout.tap_widths, network.graph)

    def stream(self, examples: Sequence[Example], title: str) -> Iterator[FeatureSet]:
        features = self._recall("plain", examples, lambda new: self._plain.extract(new, title))
        return features.chunks()

    def extract_pixels(self, images: Sequence[Pixels], title: str) -> FeatureSet:
        examples = [Example(f"{title} {row}", image) for row, image in enumerate(images)]

        def extract(new: list[Example]) -> FeatureSet:
            return self._plain.extract_pixels([example.source for example in new], title)

        return self._recall("pixels", examples, extract)

    def extract_augmented(self, originals: FeatureSet, title: str) -> FeatureSet:
        def extract(new: list[Example]) -> FeatureSet:
            return self._plain.extract_augmented(originals.select(new), title)

        return self._recall(f"augmented {_AUGMENTATION}", originals.examples, extract)

    def extract_changed(self, examples: Sequence[Example], name: str, change: Change) -> FeatureSet:
        """Return the features of a set's pictures after a change, which its name identifies."""
        preprocessing = self.preprocessing

        def decode(example: Example) -> Pixels:
            return preprocessing.pixels(change(preprocessing.picture(example.source)))

        def extract(new: list[Example]) -> FeatureSet:
            return FeatureSet.joined(self._chunks(ImageReader(new, preprocessing, name, decode)))

        return self._recall(name, examples, extract)

    def _recall(
        self,
        treatment: str,
        examples: Sequence[Example],
        extract: Callable[[list[Example]], FeatureSet],
    ) -> FeatureSet:
        keys = {example: f"{treatment} {content_hash(example)}" for example in examples}
        rows = {example: self._read(key) for example, key in keys.items()}
        missing = [example for example, row in rows.items() if row is None]
        for start in range(0, len(missing), _ROWS_AT_ONCE):
            new = missing[start : start + _ROWS_AT_ONCE]
            self._write([keys[example] for example in new], extract(new))
            rows |= {example: self._read(keys[example]) for example in new}

        digests, thumbnails, taps = zip(*(rows[example] for example in examples), strict=True)
        thumbnail = _stacked(thumbnails).unflatten(1, (self.preprocessing.channels, -1))
        output = BackboneOutput(thumbnail, _stacked(taps), self._tap_widths, [])
        return FeatureSet(list(examples), np.array(digests, np.uint32), output)

    def _read(self, key: str) -> tuple[int, bytes, bytes] | None:
        query = "SELECT digest, thumbnail, taps FROM outputs WHERE key = ?"
        return self._database.execute(query, [key]).fetchone()

    def _write(self, keys: list[str], features: FeatureSet) -> None:
        thumbnails = [row.tobytes() for row in features.output.thumbnail.float().numpy()]
        taps = [row.tobytes() for row in features.output.taps.float().numpy()]
        rows = zip(keys, features.digests.tolist(), thumbnails, taps, strict=True)
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?, ?)", rows)


def kept(name: str, make: Callable[[], Kept]) -> Kept:
    """Return what was kept on disk under a name, and make it first if nothing was."""
    file = FOLDER / f"{name}.pickle"
    if not file.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        file.write_bytes(pickle.dumps(make()))
    return pickle.loads(file.read_bytes())


def content_hash(example: Example) -> str:
    """Return a hash of an image's file or pixels."""
    source = example.source
    if isinstance(source, Path):
        return _file_hash(source)
    return hashlib.sha256(repr(source.shape).encode() + source.tobytes()).hexdigest()[:32]


@cache
def _file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:32]


@lru_cache(_DECODED_FILES)
def _decoded(preprocessing: Preprocessing, path: Path) -> Pixels:
    return Preprocessing.pixels(preprocessing, path)


def _stacked(rows: Sequence[bytes]) -> torch.Tensor:
    return torch.frombuffer(bytearray().join(rows), dtype=torch.float32).reshape(len(rows), -1)
