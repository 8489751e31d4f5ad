"""Remember what a backbone made of each image, so that a second export need not run it again."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
import safetensors.numpy

from demur import images
from demur.datasets.example import Example
from demur.datasets.ledger import Digests
from demur.errors import DemurError
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels, read_file
from demur.runtime.backbone import Backbone, BackboneOutput
from demur.system.disk_cache import DiskCache

_DIGEST = "digest"

Content = tuple[bytes | Pixels, ...]
"""Each frame of an image, as its file's bytes or as an array."""


class Recalled(NamedTuple):
    """The images that a cache knew, and their rows."""

    examples: list[Example]
    digests: Digests
    output: BackboneOutput


def read_content(example: Example) -> Content:
    """Return what an example's frames hold now.

    Raises:
        NotFoundError: A file cannot be read.
    """
    frames = example.source if isinstance(example.source, tuple) else (example.source,)
    return tuple(read_file(frame) if isinstance(frame, str | Path) else frame for frame in frames)


class FeatureCache:
    """One backbone's rows in the user's cache, under keys that hold all that decides them."""

    def __init__(self, preprocessing: Preprocessing, backbone: Backbone) -> None:
        self._store = DiskCache.of_user()
        self._layout = backbone.layout
        decoder = (_code_of_images(), PIL.__version__, preprocessing)
        self._identity = hashlib.sha256(backbone.graph)
        self._identity.update(repr((decoder, backbone.session.provider)).encode())

    def key(self, content: Content, change: str) -> bytes:
        """Return the key of an image, after a change that has this name."""
        hashed = self._identity.copy()
        hashed.update(repr(change).encode())
        for frame in content:
            if isinstance(frame, bytes):
                hashed.update(repr(len(frame)).encode())
                hashed.update(frame)
            else:
                hashed.update(repr((frame.shape, frame.dtype)).encode())
                hashed.update(frame.tobytes())
        return hashed.digest()

    def recall(self, examples: Sequence[Example], change: str) -> Recalled | None:
        """Return the rows of those images that it has, or None if it has none."""
        if not self._store.enabled:
            return None
        keys = {}
        for example in examples:
            try:
                keys[example] = self.key(read_content(example), change)
            except DemurError:  # Decoding it will fail too, and say why.
                continue
        values = self._store.get(keys.values())
        known = [example for example, key in keys.items() if key in values]
        if not known:
            return None

        rows = [safetensors.numpy.load(values[keys[example]]) for example in known]
        columns = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        return Recalled(known, columns[_DIGEST], self._layout.read(columns))

    def keep(self, keys: Sequence[bytes], digests: Digests, output: BackboneOutput) -> None:
        """Store a row for each key."""
        if not self._store.enabled:
            return
        columns = self._columns(output) | {_DIGEST: digests}
        self._store.put({key: _row(columns, row) for row, key in enumerate(keys)})

    def recall_set(self, name: str) -> BackboneOutput | None:
        """Return the rows of a whole set of images that its name settles, if it has them."""
        key = self.key((), name)
        values = self._store.get([key])
        return self._layout.read(safetensors.numpy.load(values[key])) if values else None

    def keep_set(self, name: str, output: BackboneOutput) -> None:
        """Store the rows of such a set."""
        self._store.put({self.key((), name): safetensors.numpy.save(self._columns(output))})

    def _columns(self, output: BackboneOutput) -> dict[str, np.ndarray]:
        tensors = self._layout.by_name(output)
        return {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}


@cache
def _code_of_images() -> str:
    """Return a hash of the code that decodes, alters and generates pictures."""
    files = sorted(Path(images.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _row(columns: Mapping[str, np.ndarray], row: int) -> bytes:
    return safetensors.numpy.save({name: column[row : row + 1] for name, column in columns.items()})
