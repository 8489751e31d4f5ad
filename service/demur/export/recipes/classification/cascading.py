"""Put a small network before a large one, or choose the quickest of the two and their cascade."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from demur.bundle.classification import PAPER_THRESHOLD, FirstStageState
from demur.evaluation.scoring import Scored
from demur.export.backbone.timing import milliseconds_an_image
from demur.export.fitting.cascade import FittedFirstStage, choose_thresholds, least_familiarity
from demur.export.recipes.classification.steps import Learner, Learnt
from demur.system.text import percent, table

_CLEARLY_LESS_ACCURATE = 0.01
_CLEARLY_LESS_SAFE = 0.005
_CLEARLY_MORE_FLAGGED = 0.02
_HARDLY_QUICKER = 0.9

log = logging.getLogger("demur")


class Candidate(NamedTuple):
    """One way to serve, and how it did on images that it never saw."""

    name: str
    learnt: Learnt
    """The only network, or a cascade's large one."""
    first_stage: FittedFirstStage | None
    answers: Scored
    milliseconds: float
    """For the networks, on average for one image."""

    @property
    def accuracy(self) -> float | None:
        """The share of right answers, if there are labels."""
        return float(np.mean(~self.answers.wrong)) if self.answers.all_labelled else None

    @property
    def flagged(self) -> float:
        """The share of the images that are flagged at the usual threshold."""
        return float(self.answers.at(PAPER_THRESHOLD).flagged.mean())

    @property
    def wrongly_accepted(self) -> float | None:
        """The share of all images that get a wrong answer and no flag, if there are labels."""
        if not self.answers.all_labelled:
            return None
        return float(self.answers.at(PAPER_THRESHOLD).accepted_errors.sum() / len(self.answers))


class Candidates(NamedTuple):
    """Two networks, and their cascade."""

    small: Candidate
    cascade: Candidate
    large: Candidate


def compare(small: Learnt, large: Learnt, names: tuple[str, str], learner: Learner) -> Candidates:
    """Make the cascade of two networks that learnt from the same splits, and log how each does.

    Args:
        small: It must not have learnt from the foreign examples, which choose what it passes on.
        large: The network that answers the rest.
        names: What the user calls the two.
        learner: The images and the device that both learnt with.
    """
    device = learner.device
    small_name, large_name = names
    small_answers = small.answers(small.choosing, device)
    large_answers = large.answers(large.choosing, device)
    small_answers = small_answers.select(large_answers.examples)
    large_answers = large_answers.select(small_answers.examples)

    familiarity = least_familiarity(large.flag.false_alarm_rate)
    fitted = small.tuned.fitted
    first_stage = FittedFirstStage(
        backbone=fitted.backbone,
        fitting=fitted.fitting,
        sampling=small.tuned.tempered.sampling,
        flag=small.flag.figures,
        state=FirstStageState(fitted.posterior, small.flag.detector),
        passing_on=choose_thresholds(small_answers, large_answers, familiarity),
        answers=small.answers(small.tuned.trials, device),
    )
    first_stage = first_stage.wary_of(learner.sets.all_foreign, fitted.classes, device)
    passing_on = first_stage.passing_on.for_deciding()
    answers, passed_on = large_answers.after_first_stage(small_answers, passing_on)

    small_time = milliseconds_an_image(fitted.backbone, device)
    large_time = milliseconds_an_image(large.tuned.fitted.backbone, device)
    name = f"their cascade, which passes on {passed_on.mean():.0%}"
    candidates = Candidates(
        Candidate(small_name, small, None, small_answers, small_time),
        Candidate(name, large, first_stage, answers, small_time + passed_on.mean() * large_time),
        Candidate(large_name, large, None, large_answers, large_time),
    )
    _log_table(candidates)
    return candidates


def quickest_good(candidates: Candidates) -> Candidate:
    """Return the quickest that is not clearly worse than the best, by each measure in turn."""
    good = _nearly_least(candidates, lambda each: -(each.accuracy or 0), _CLEARLY_LESS_ACCURATE)
    good = _nearly_least(good, lambda each: each.wrongly_accepted or 0, _CLEARLY_LESS_SAFE)
    good = _nearly_least(good, lambda each: each.flagged, _CLEARLY_MORE_FLAGGED)
    chosen = min(good, key=lambda each: each.milliseconds)
    log.info("Taking %s.", chosen.name)
    return chosen


def warn_if_useless(candidates: Candidates) -> None:
    """Say so if a cascade is hardly quicker than its large network."""
    if candidates.cascade.milliseconds > _HARDLY_QUICKER * candidates.large.milliseconds:
        log.warning(
            "The cascade is hardly quicker than %s alone. The first network should be the smaller "
            "one, and sure of most images.",
            candidates.large.name,
        )


def _nearly_least(
    candidates: Sequence[Candidate], measure: Callable[[Candidate], float], margin: float
) -> list[Candidate]:
    least = min(map(measure, candidates))
    return [each for each in candidates if measure(each) <= least + margin]


def _log_table(candidates: Candidates) -> None:
    rows: list[Sequence[str]] = [("", "right", "wrong but accepted", "flagged", "ms an image")]
    for each in candidates:
        time = f"{each.milliseconds:.3g}"
        shares = (each.accuracy, each.wrongly_accepted, each.flagged)
        rows.append((each.name, *map(percent, shares), time))
    log.info("On %d images that each had not seen:", len(candidates.large.answers))
    for line in table(rows).splitlines():
        log.info("%s", line)
