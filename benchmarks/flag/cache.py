"""Keep what the benchmark computes on disk, so that many exports compute it only once."""

import hashlib
import os
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

from benchmarks.datasets import BUILD
from demur.datasets.example import Example
from demur.export.backbone.feature_graph import FeatureGraph
from demur.runtime.backbone import Backbone
from demur.runtime.engine import Engine
from demur.runtime.features import FeatureExtractor
from demur.system.disk_cache import FOLDER_VARIABLE

FOLDER = BUILD / "flag"
os.environ.setdefault(FOLDER_VARIABLE, str(FOLDER))

Kept = TypeVar("Kept")


def extractor_of(network: FeatureGraph) -> FeatureExtractor:
    """Return the extractor of a graph, which runs on one thread."""
    backbone = Backbone(network.graph, network.layout, Engine(threads=1))
    return FeatureExtractor(network.preprocessing, backbone)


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
