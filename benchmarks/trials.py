"""Export many bundles from one network while running it on each image only once."""

import hashlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from demur.classifier import Classifier, activations
from demur.export.fitting.curvature import plan_fitting
from demur.export.pipeline import fit_bundle
from PIL import Image

from benchmarks.datasets import BUILD
from benchmarks.peers import Detector, fit_peers
from demur.bundle.contents import Bundle
from demur.bundle.manifest import Guarantees
from demur.datasets.example import Example
from demur.datasets.labels import Classes
from demur.evaluation.scoring import Scored, score
from demur.export.backbone.splitting import SplitNetwork
from demur.export.fitting.splits import Sets, Splits, make_splits
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.runtime.session import Session
from demur.uncertainty.laplace.covariance import CovarianceForm

FOLDS = 5
CPU = torch.device("cpu")


class Memory(FeatureExtractor):
    """Remembers what the serving decoder and graph made of each set, on disk too."""

    def __init__(self, extractor: SplitNetwork) -> None:
        super().__init__(extractor.preprocessing, Session(extractor.graph))
        self.extractor = extractor
        self._key = hashlib.sha256(extractor.graph + repr(extractor.preprocessing).encode())
        self._rows: dict[tuple[bool, str], tuple[FeatureSet, int]] = {}

    def learn(self, name: str, examples: list[Example], altered_too: bool = False) -> None:
        stream, alter = super().stream, super().altered
        plain = self._keep(name, False, examples, lambda: FeatureSet.joined(stream(examples, name)))
        if altered_too:
            self._keep(name, True, examples, lambda: alter(plain, name))

    def learn_changed(
        self, name: str, examples: list[Example], change: Callable[[Image.Image], Image.Image]
    ) -> dict[Example, Example]:
        """Each example's changed twin."""
        twins = [replace(example, name=f"{name} {example.name}") for example in examples]
        preprocessing = self.extractor.preprocessing

        def pixels(example: Example) -> np.ndarray:
            return preprocessing.pixels(change(preprocessing.picture(example.source)))

        self._keep(
            name, False, twins, lambda: FeatureSet.joined(self._observe(twins, pixels, name))
        )
        return dict(zip(examples, twins, strict=True))

    def stream(self, examples: Sequence[Example], title: str = "") -> Iterator[FeatureSet]:
        for start in range(0, len(examples), 1000):
            yield self._recall(False, examples[start : start + 1000])

    def altered(self, originals: FeatureSet, title: str) -> FeatureSet:
        if any((True, example.name) not in self._rows for example in originals.examples):
            return super().altered(originals, title)
        return self._recall(True, originals.examples)

    def _keep(
        self, name: str, altered: bool, examples: list[Example], observe: Callable[[], FeatureSet]
    ) -> FeatureSet:
        file = BUILD / "cache" / f"{self._key.hexdigest()[:12]} {name}{' altered' * altered}.npz"
        if not file.exists():
            observed = observe()
            assert len(observed) == len(examples)
            file.parent.mkdir(parents=True, exist_ok=True)
            np.savez(file, observed.digests, *observed.outputs)
        digests, *outputs = np.load(file).values()
        observed = FeatureSet(examples, digests, outputs)
        self._rows |= {(altered, e.name): (observed, row) for row, e in enumerate(examples)}
        return observed

    def _recall(self, altered: bool, examples: Sequence[Example]) -> FeatureSet:
        places = [self._rows[altered, example.name] for example in examples]
        outputs = [np.array([seen.outputs[n][row] for seen, row in places]) for n in range(2)]
        return FeatureSet(list(examples), np.array([s.digests[row] for s, row in places]), outputs)


def folds(examples: list[Example]) -> Iterator[tuple[list[Example], list[Example]]]:
    """Five times, four fifths of each class to export with and the other fifth to test on."""
    shuffled = sorted(random.Random(1).sample(examples, len(examples)), key=lambda e: str(e.label))
    for fold in range(FOLDS):
        yield [e for row, e in enumerate(shuffled) if row % FOLDS != fold], shuffled[fold::FOLDS]


@dataclass
class Trial:
    """One export, by the code that `demur export` runs, and the images that it never saw."""

    memory: Memory
    sets: Sets
    test: list[Example]
    covariance: CovarianceForm | None = None
    targets: Guarantees = field(default_factory=Guarantees)

    @cached_property
    def classes(self) -> Classes:
        return Classes(sorted(self.sets.labels))

    @cached_property
    def splits(self) -> Splits:
        return make_splits(self.sets, self.classes, self.memory, self.memory.extractor.geometry)

    @cached_property
    def bundle(self) -> Bundle:
        extractor = self.memory.extractor
        fitting = plan_fitting(extractor, len(self.classes.names), self.covariance)
        return fit_bundle(
            extractor, self.memory, self.splits, self.classes, fitting, self.targets, CPU
        )[0]

    @cached_property
    def classifier(self) -> Classifier:
        return Classifier(self.bundle.manifest, self.bundle.arrays, CPU)

    @cached_property
    def peers(self) -> dict[str, Detector]:
        """They get the tuning images to fit on too, since they need none to tune."""
        examples = self.splits.sample.examples + self.splits.unsampled + self.splits.tuning.examples
        weights = self.classifier.weights
        training = activations(FeatureSet.joined(self.memory.stream(examples)).outputs, weights)
        labels = self.bundle.manifest.classes.indices_of(examples)
        return fit_peers(training, labels, weights, self.memory.extractor.hidden_widths)

    def served(self, examples: list[Example], labelled: bool = False) -> Scored:
        chunks = self.memory.stream(examples)
        if not labelled:
            chunks = (
                replace(c, examples=[Example("", e.source) for e in c.examples]) for c in chunks
            )
        return score(self.classifier, chunks)

    def scores(self, examples: list[Example]) -> dict[str, np.ndarray]:
        """By detector; larger is stranger."""
        chunks = [
            activations(c.outputs, self.classifier.weights) for c in self.memory.stream(examples)
        ]
        peers = {
            name: torch.cat(list(map(peer, chunks))).numpy() for name, peer in self.peers.items()
        }
        return {"demur": self.served(examples).strangeness} | peers
