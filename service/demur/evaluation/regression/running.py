"""Run a regression over a set of images, as the service would."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from demur.datasets.example import Example
from demur.datasets.ledger import Digests
from demur.datasets.reading import ImageReader
from demur.evaluation.regression.sums import Sums
from demur.runtime.devices import CPU
from demur.runtime.features import FeatureSet
from demur.schema import Options
from demur.tasks.regression.intervals import IntervalMethod
from demur.uncertainty.decision import Mask, decide


@dataclass(frozen=True)
class Measured:
    """Some images, their flags, and how their answers compare with their targets."""

    features: FeatureSet
    unfamiliar: Mask
    sums: Sums

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of several sets as one."""
        return cls(
            features=FeatureSet.joined([part.features for part in parts]),
            unfamiliar=np.concatenate([part.unfamiliar for part in parts]),
            sums=Sums.joined([part.sums for part in parts]),
        )

    def rows(self, which: Mask) -> Self:
        """Select some images."""
        return type(self)(self.features.rows(which), self.unfamiliar[which], self.sums.rows(which))

    @property
    def examples(self) -> list[Example]:
        return self.features.examples

    @property
    def digests(self) -> Digests:
        return self.features.digests


@torch.inference_mode()
def run(method: IntervalMethod, examples: list[Example], title: str) -> Measured:
    """Answer for a set, under a progress bar with this title.

    Raises:
        DataError: No image is usable, or a target does not fit the network's output.
    """
    options = Options()
    reader = ImageReader(examples, method.manifest.input, title)
    parts = []
    for batch in reader:
        outputs = method.run_network(batch.pixels, options)
        scores = method.score(outputs, options)
        reader.note_not_finite(batch, scores.finite)
        part = Measured(
            features=FeatureSet(batch.examples, batch.digests, outputs.backbone.to(CPU)),
            unfamiliar=decide(scores, method.thresholds(options)).unfamiliar,
            sums=Sums.of(scores, batch.examples),
        )
        parts.append(part.rows(scores.finite))
    return Measured.joined(parts)
