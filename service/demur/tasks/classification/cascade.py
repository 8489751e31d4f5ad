"""A cascade's first stage: a small network that answers only where it is sure."""

from dataclasses import dataclass

from demur.bundle.contents import ClassifierBundle, first_stage_of
from demur.runtime.backbone import Backbone, BackboneOutput
from demur.runtime.devices import to_device
from demur.runtime.engine import Engine
from demur.schema import Options
from demur.tasks.classification.head import LaplaceHead
from demur.tasks.classification.laplace import LaplaceMethod
from demur.tasks.classification.scores import ClassScores
from demur.tasks.protocol import Response
from demur.uncertainty.decision import Flags, Mask, Scores, Thresholds, decide


def is_sure(scores: Scores, passing_on: Thresholds) -> Mask:
    """Return which images the first stage answers: those that stricter thresholds do not flag."""
    return scores.finite & ~decide(scores, passing_on).outlier


@dataclass(frozen=True)
class FirstStageMethod(LaplaceMethod):
    """The default method on the small network. Each response says which stage is to answer."""

    passing_on: Thresholds
    """No option changes these, since the whole was calibrated with them."""

    def respond(
        self, outputs: BackboneOutput, scores: ClassScores, flags: Flags, options: Options
    ) -> list[Response]:
        responses = super().respond(outputs, scores, flags, options)
        sure = is_sure(scores, self.passing_on).tolist()
        for response, answers in zip(responses, sure, strict=True):
            response["stage"] = 1 if answers else 2
        return responses


def load_first_stage(
    bundle: ClassifierBundle, second: LaplaceMethod, engine: Engine
) -> FirstStageMethod | None:
    """Return a bundle's first stage, if it has one. It flags by the thresholds of the second."""
    stage = first_stage_of(bundle)
    if stage is None:
        return None
    graph, settings, state = stage
    return FirstStageMethod(
        backbone=Backbone(graph, settings.layout, engine),
        head=LaplaceHead(state.posterior, settings.sampling, engine.device),
        detector=to_device(state.detector, engine.device),
        default_thresholds=second.default_thresholds,
        labels=second.labels,
        true_probabilities=second.true_probabilities,
        passing_on=settings.passing_on.for_deciding(),
    )
