"""Images to try a bundle's flag on, and the share of them that it catches."""

from dataclasses import replace

import numpy as np
from PIL import Image

import demur
from demur.datasets.example import Example
from demur.images.augmentation import adjust_levels, as_jpeg
from demur.uncertainty.ood.kernel import Ranks, Signals, StoredVectors


def dead_frames(count, seed=0):
    frames = np.random.default_rng(seed).integers(0, 5, (count, 28, 28), np.uint8)
    return [Example(f"dead-{n}.png", frame, str(n % 10)) for n, frame in enumerate(frames)]


def labelled(examples, label):
    return [replace(example, label=label) for example in examples]


def exposures(examples, gains):
    return [
        replace(
            example,
            name=f"{example.name} at {gain}",
            source=np.asarray(as_jpeg(adjust_levels(Image.fromarray(example.source), gain), 90)),
        )
        for example in examples
        for gain in gains
    ]


def unfamiliar(bundle, examples):
    answers = demur.load(bundle).predict_many(example.source for example in examples)
    return np.mean(["unfamiliar" in answer["reasons"] for answer in answers])


def with_light_flag(bundle):
    """Its flag is of no use, but compressing the real one's vectors is most of a write."""
    detector = bundle.state.detector
    stored = vars(detector.score.signals.vectors)
    vectors = StoredVectors(**{name: rows[:20] for name, rows in stored.items()})
    score = replace(detector.score, signals=Signals.fit(vectors, Ranks(0, 0, 0)))
    state = replace(bundle.state, detector=replace(detector, score=score))
    return replace(bundle, state=state, origin=None)
