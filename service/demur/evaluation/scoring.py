"""A bundle's answers on a set of images."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from demur.classifier import Classifier, Verdicts, activations
from demur.images.example import Example
from demur.images.labels import label_numbers
from demur.observation import Digests, Observed
from demur.schema import Options


@dataclass(frozen=True)
class Scored(Verdicts):
    examples: list[Example]
    digests: Digests
    labels: NDArray[np.intp]
    logits: NDArray[np.float32]
    votes: NDArray[np.float64]
    """The PMF of `method=votes`."""

    def rows(self, mask: NDArray[np.bool_]) -> Self:
        arrays = {name: rows[mask] for name, rows in vars(self).items() if name != "examples"}
        return replace(self, examples=[self.examples[r] for r in np.flatnonzero(mask)], **arrays)

    @property
    def flagged(self) -> NDArray[np.bool_]:
        return self.ambiguous | self.unfamiliar

    @property
    def wrong(self) -> NDArray[np.bool_]:
        return np.asarray(self.pmf.argmax(1) != self.labels)

    def __len__(self) -> int:
        return len(self.examples)


def score(classifier: Classifier, chunks: Iterable[Observed]) -> Scored:
    examples: list[Example] = []
    parts: list[dict[str, Any]] = []
    for chunk in chunks:
        examples += chunk.examples
        others = {
            "digests": chunk.digests,
            "logits": activations(chunk.outputs, classifier.weights).logits.cpu().numpy(),
            "votes": classifier.judge(chunk.outputs, Options(method="votes")).pmf,
        }
        parts.append(vars(classifier.judge(chunk.outputs, Options())) | others)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    labels = label_numbers(examples, classifier.manifest.labels)
    return Scored(examples=examples, labels=labels, **columns)
