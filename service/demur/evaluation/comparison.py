"""Whether a new bundle is worse than an old one, image for image."""

import numpy as np

from demur.datasets.labels import UNLABELLED
from demur.datasets.ledger import one_per_group
from demur.errors import DataError
from demur.evaluation.metrics import Mask, sign_test
from demur.evaluation.results import Change
from demur.evaluation.scoring import Scored

_FAIR_PRICE = 10
"""In flags for each wrong acceptance avoided."""

Run = tuple[Scored, dict[str, Scored]]
"""One bundle's answers on the familiar set and on each foreign one."""


def compare(old: Run, new: Run) -> list[Change]:
    """More flags count against a bundle unless they bought enough fewer wrong acceptances."""
    before, after = _paired(old[0], new[0])
    errors, acceptances = [], []
    if (labelled := after.labels != UNLABELLED).any():
        was, now = before.rows(labelled), after.rows(labelled)
        errors.append(_change("wrong answers", was.wrong, now.wrong))
        acceptances.append(
            _change("wrong answers accepted", was.wrong & ~was.flagged, now.wrong & ~now.flagged)
        )
    for name in new[1]:
        was, now = _paired(old[1][name], new[1][name])
        acceptances.append(_change(f"{name} accepted", ~was.flagged, ~now.flagged))
    flags = _change("familiar images flagged", before.flagged, after.flagged)
    gains = [c.before - c.after for c in acceptances if c.verdict == "better"]
    if flags.verdict == "worse" and flags.after - flags.before <= _FAIR_PRICE * max(
        gains, default=0
    ):
        flags = flags.model_copy(update={"verdict": "traded"})
    return [*errors, *acceptances, flags]


def _paired(old: Scored, new: Scored) -> tuple[Scored, Scored]:
    """The independent images that both bundles could score."""
    both = set(old.examples) & set(new.examples)
    if not both:
        raise DataError("No image is new to both bundles, so they cannot be compared.")
    was, now = (run.rows(np.array([e in both for e in run.examples])) for run in (old, new))
    independent = one_per_group(now)
    return was.rows(independent), now.rows(independent)


def _change(measure: str, before: Mask, after: Mask) -> Change:
    worse, better = sign_test(before, after), sign_test(after, before)
    return Change(
        measure=measure,
        before=before.mean(),
        after=after.mean(),
        verdict="worse" if worse else "better" if better else "same",
    )
