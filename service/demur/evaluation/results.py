"""The figures that an evaluation yields."""

from typing import Literal

from pydantic import Field

from demur.bundle.contents import Bundle
from demur.bundle.manifest import Record
from demur.datasets.labels import UNLABELLED
from demur.evaluation.methods import Detection, Quality, answers_by_method, detection, quality
from demur.evaluation.promises import Promise
from demur.evaluation.scoring import Scored
from demur.evaluation.served import ServedError
from demur.schema import ModelId


class Change(Record):
    """The share of images that something happened to, under an older bundle and this one."""

    measure: str
    before: float
    after: float
    verdict: Literal["better", "same", "worse", "traded"]
    """`same` is no clear difference: the images may be too few to show one."""

    @property
    def verdict_in_words(self) -> str:
        return "no clear difference" if self.verdict == "same" else self.verdict


class Evaluation(Record):
    model: ModelId
    images: int
    labelled: int
    flagged: float
    unfamiliar: float
    error_bound: float | None = None
    """On the error among accepted answers, with 95% confidence; None if none holds."""
    methods: dict[str, Quality]
    foreign: dict[str, dict[str, Detection]]
    """By set, then by method."""
    promises: list[Promise] = Field(default_factory=list)
    served: list[ServedError] = Field(default_factory=list)
    """From a review table: for each version, and last for all of them."""
    changes: list[Change] = Field(default_factory=list)
    regressed: bool = False
    notes: list[str] = Field(default_factory=list)


class OutputQuality(Record):
    rmse: float
    nll: float
    """Of a Gaussian with the calibrated variance."""
    coverage: float
    width: float


class RegressionEvaluation(Record):
    model: ModelId
    images: int
    unfamiliar: float
    outputs: dict[str, OutputQuality]
    foreign: dict[str, float]
    """The share of each set that was flagged."""
    promises: list[Promise]
    notes: list[str]


def measure(bundle: Bundle, familiar: Scored, foreign: dict[str, Scored]) -> Evaluation:
    manifest, labelled = bundle.manifest, familiar.rows(familiar.labels != UNLABELLED)
    known = answers_by_method(labelled, manifest) if len(labelled) else {}
    usual = answers_by_method(familiar, manifest)
    return Evaluation(
        model={"name": bundle.name, "version": manifest.version},
        images=len(familiar),
        labelled=len(labelled),
        flagged=familiar.flagged.mean(),
        unfamiliar=familiar.unfamiliar.mean(),
        methods={
            method: quality(answers, labelled.labels, manifest.labels)
            for method, answers in known.items()
        },
        foreign={
            name: {
                method: detection(usual[method], answers)
                for method, answers in answers_by_method(scored, manifest).items()
            }
            for name, scored in foreign.items()
        },
    )
