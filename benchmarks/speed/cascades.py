"""The default bundle and a cascade of trained classifiers, beside mosec with the large network."""

from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np

import demur
from benchmarks.datasets import data_folder, png
from benchmarks.flag.photo_sets import foreign_images, photos
from benchmarks.speed import networks, races
from benchmarks.speed.contenders import Tuning, demur_on, peer
from benchmarks.speed.figures import spread
from benchmarks.speed.rivals import PLAIN
from benchmarks.traffic import raw
from demur.datasets.example import Example
from demur.datasets.sets import open_set
from demur.evaluation.scoring import Scored, Scorer
from demur.runtime.engine import Engine
from demur.runtime.features import FeatureExtractor
from demur.system.text import table
from demur.tasks.classification.task import Classifier

SETS = ("flowers", "imagenette", "steel", "cifar", "tiles")
_IN_THE_MEAN = SETS[:4]
_GIVEN = 450
_UNSEEN = 300
_STRAYS = 4
_FOREIGN = 60
_PEER_IMAGES = 48
_SMALL = "timm:mobilenetv3_large_100.ra_in1k"


class Trial(NamedTuple):
    """A bundle, the images that it never saw, and the large network's answers for them."""

    name: str
    bundle: Path
    unseen: list[Example]
    large: Scored


class Answers(NamedTuple):
    wrong: np.ndarray
    confidence: np.ndarray
    unfamiliar: np.ndarray

    def flagged(self, gamma: float = 0.9) -> np.ndarray:
        return self.unfamiliar | (self.confidence < gamma)

    def error(self, gamma: float = 0.9) -> float:
        accepted = ~self.flagged(gamma)
        return self.wrong[accepted].sum() / max(1, accepted.sum())

    def flagged_at_error(self, error: float) -> float:
        """The least share that any threshold flags, with no more error among the rest."""
        thresholds = [*self.confidence, 2]
        return min(self.flagged(gamma).mean() for gamma in thresholds if self.error(gamma) <= error)

    def figures(self, equal_error: float) -> list[float]:
        right = 1 - self.wrong.mean()
        return [right, self.flagged().mean(), self.error(), self.flagged_at_error(equal_error)]


def given_and_unseen(name: str) -> tuple[list[Example], list[Example]]:
    """Return the images that export gets, with a few strays among them, and the others."""
    examples = photos(name, _GIVEN + _UNSEEN)
    given = examples[:_GIVEN]
    seen_groups = {example.group for example in given} - {None}
    unseen = [example for example in examples[_GIVEN:] if example.group not in seen_groups]
    strays = foreign_images("things", name)[-_STRAYS:]
    given = given + [Example(s.name, s.source, given[row].label) for row, s in enumerate(strays)]
    return given, unseen


def new_heads(name: str) -> Trial:
    """Export with no model and with DINOv2 alone, from the same images."""
    given, unseen = given_and_unseen(name)
    default = exported(f"{name}-default", None, given)
    large = exported(f"{name}-DINOv2", networks.PHOTOS["DINOv2"], given, new_head=True)
    return Trial(name, default, unseen, _scored(large, unseen))


def trained() -> Trial:
    """Photos of 500 ImageNet classes. Half of them calibrate, and the others are answered."""
    files = sorted(example.source for example in open_set(data_folder() / "things"))
    examples = [Example(file.name, file, file.name.partition("_")[0]) for file in files]
    given = examples[::2]
    unseen = examples[1::2]
    vit = networks.PHOTOS["ViT-B"]
    options = {"unseen": True}
    cascade = exported("imagenet-cascade", _SMALL, given, then=vit, **options)
    large = exported("imagenet-ViT-B", vit, given, **options)
    return Trial("ImageNet", cascade, unseen, _scored(large, unseen))


def show_new_heads(rounds: int) -> None:
    trials = [new_heads(name) for name in SETS]
    ratios = _show(trials, "DINOv2", rounds)
    mean = geometric_mean(ratios[name] for name in _IN_THE_MEAN)
    print(f"Geometric mean over {', '.join(_IN_THE_MEAN)}: {mean:.2f} times mosec's rate")
    _show_foreign(trials[0], rounds)


def show_trained(rounds: int) -> None:
    _show([trained()], "ViT-B", rounds)


def _show(trials: list[Trial], large: str, rounds: int) -> dict[str, float]:
    header = ["", "images", "passed on", "right", "flagged", "error", "flagged at equal error"]
    rows = [[*header, "images/s", "mosec", "ratio"]]
    ratios = {}
    for trial in trials:
        files = files_of(trial.unseen)
        ours, theirs, replies = _race(trial.bundle, large, files, rounds)
        ratios[trial.name] = median(ours) / median(theirs)
        passed_on = np.mean([reply.get("stage") == 2 for reply in replies])
        rows.append([trial.name, str(len(files)), f"{passed_on:.0%}", *_quality(trial, replies)])
        rows[-1] += [spread(ours), spread(theirs), f"{ratios[trial.name]:.2f}"]
    print(f"Each pair is demur's bundle, and then {large} alone.\n{table(rows)}")
    return ratios


def _quality(trial: Trial, replies: list[dict]) -> list[str]:
    labels = demur.read_bundle(trial.bundle).manifest.classes.indices_of(trial.unseen)
    ours = Answers(
        wrong=np.array([reply["class_index"] for reply in replies]) != labels,
        confidence=np.array([reply["confidence"] for reply in replies]),
        unfamiliar=np.array(["unfamiliar" in reply["reasons"] for reply in replies]),
    )
    large = Answers(trial.large.wrong, trial.large.confidence, trial.large.unfamiliar)
    columns = [each.figures(equal_error=large.error()) for each in (ours, large)]
    return [f"{first:.1%}, {second:.1%}" for first, second in zip(*columns, strict=True)]


def _show_foreign(trial: Trial, rounds: int) -> None:
    foreign = foreign_images("imagenette", trial.name, _FOREIGN)
    ours, theirs, replies = _race(trial.bundle, "DINOv2", files_of(foreign), rounds)
    passed_on = np.mean([reply.get("stage") == 2 for reply in replies])
    accepted = np.mean([not reply["outlier"] for reply in replies])
    by_large = np.mean(~_scored(networks.FOLDER / f"{trial.name}-DINOv2", foreign).flagged)
    print(
        f"{len(foreign)} foreign photos to the {trial.name} bundle: {passed_on:.0%} passed on, "
        f"{accepted:.1%} accepted ({by_large:.1%} by DINOv2 alone), {spread(ours)} a second "
        f"(mosec: {spread(theirs)})"
    )


def _race(
    bundle: Path, large: str, files: list[bytes], rounds: int
) -> tuple[list[float], list[float], list[dict]]:
    """Return demur's rates, mosec's, and demur's replies."""
    some = files[:_PEER_IMAGES]  # Each costs the peer the same.
    contenders = [
        demur_on(bundle, {"raw": raw(files)}),
        peer("mosec", PLAIN, large, some, Tuning(())),
    ]
    ours, theirs = races.race(contenders, rounds)
    return ours.rates, theirs.rates, ours.replies


def exported(name: str, model: str | None, given: list[Example], **options: object) -> Path:
    folder = networks.FOLDER / name
    if not folder.exists():
        demur.export_bundle(model, given, folder, **options)
    return folder


def _scored(folder: Path, examples: list[Example]) -> Scored:
    bundle = demur.read_bundle(folder)
    method = Classifier(bundle, Engine()).calibrated
    features = FeatureExtractor(bundle.manifest.input, method.backbone).extract(examples, "")
    return Scorer.of(method, bundle.manifest).score(features)


def files_of(examples: list[Example]) -> list[bytes]:
    return [each.source.read_bytes() if each.files else png(each) for each in examples]
