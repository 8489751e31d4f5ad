"""Whether a new bundle is worse than an old one, image for image."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import numpy as np

from demur.bundle.manifest import Record
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.datasets.ledger import one_per_group
from demur.errors import DataError
from demur.evaluation.classification.running import Run
from demur.evaluation.metrics import sign_test
from demur.evaluation.scoring import Scored
from demur.uncertainty.decision import Mask

_FAIR_PRICE = 10
"""In flags for each wrong acceptance avoided."""

ChangeVerdict = Literal["better", "same", "worse", "traded"]


class Change(Record):
    """The share of images that something happened to, under an older bundle and this one."""

    measure: str
    before: float
    after: float
    verdict: ChangeVerdict
    """`same` is no clear difference: the images may be too few to show one."""

    @property
    def verdict_in_words(self) -> str:
        """The verdict as it is printed."""
        return "no clear difference" if self.verdict == "same" else self.verdict


def compare(old: Run, new: Run) -> list[Change]:
    """Return the changes in wrong answers, in wrong acceptances and in flags.

    More flags count against a bundle unless they bought enough fewer wrong acceptances.

    Raises:
        DataError: The runs have no familiar image in common.
    """
    if not _shared(old.familiar, new.familiar):
        raise DataError("No image is new to both bundles, so they cannot be compared.")
    before, after = _paired(old.familiar, new.familiar)
    errors = []
    acceptances = []
    labelled = after.labels != UNLABELLED
    if labelled.any():
        was = before.rows(labelled)
        now = after.rows(labelled)
        errors.append(_change("wrong answers", was.wrong, now.wrong))
        acceptances.append(
            _change("wrong answers accepted", was.wrong & ~was.flagged, now.wrong & ~now.flagged)
        )
    for name in new.foreign:
        # Between them, the two bundles may have been taught a whole set.
        if name not in old.foreign or not _shared(old.foreign[name], new.foreign[name]):
            continue
        was, now = _paired(old.foreign[name], new.foreign[name])
        acceptances.append(_change(f"{name} accepted", ~was.flagged, ~now.flagged))

    flags = _change("familiar images flagged", before.flagged, after.flagged)
    if flags.verdict == "worse" and _is_fair_trade(flags, acceptances):
        flags = flags.model_copy(update={"verdict": "traded"})
    return [*errors, *acceptances, flags]


def _is_fair_trade(flags: Change, acceptances: list[Change]) -> bool:
    gains = [change.before - change.after for change in acceptances if change.verdict == "better"]
    return flags.after - flags.before <= _FAIR_PRICE * max(gains, default=0)


def _shared(old: Scored, new: Scored) -> set[Example]:
    return set(old.examples) & set(new.examples)


def _paired(old: Scored, new: Scored) -> tuple[Scored, Scored]:
    """Return each bundle's answers on the independent images that both could score."""
    shared = _shared(old, new)
    after = _among(new, shared)
    # The digests choose each group's image, and they vary with a bundle's preprocessing.
    before = replace(_among(old, shared), digests=after.digests)
    return one_per_group(before), one_per_group(after)


def _among(scored: Scored, examples: Collection[Example]) -> Scored:
    return scored.rows(np.array([example in examples for example in scored.examples], bool))


def _change(measure: str, before: Mask, after: Mask) -> Change:
    verdict: ChangeVerdict = "same"
    if sign_test(before, after):
        verdict = "worse"
    elif sign_test(after, before):
        verdict = "better"
    return Change(measure=measure, before=before.mean(), after=after.mean(), verdict=verdict)
