"""Whether a set of images bears out what a bundle promises.

Each promise limits the rate of some fault. It is broken if a sound bundle would very rarely give
so many faults, by an exact test. It has held if it is not broken and the images rule out a plainly
worse rate. In between, the images cannot tell.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import scipy  # It loads `stats` on first use, which spares every export most of a second.

from demur.bundle.manifest import Manifest, Record
from demur.uncertainty.decision import Mask
from demur.uncertainty.risk_control import upper_bound

_FALSE_VERDICT_RISK = 0.01
"""The chance that any promise of a sound bundle is called broken. The promises share it equally."""

Verdict = Literal["held", "broken", "too few images to tell", "not a fair sample"]


class Promise(Record):
    """A rate that the bundle promises not to exceed, beside what the images showed."""

    name: str
    promised: float
    measured: float | None
    images: int
    """The independent images that the measured rate rests on."""
    verdict: Verdict


@dataclass(frozen=True)
class Evidence:
    """How often a fault occurred among independent images that did not make the bundle."""

    name: str
    promised: float
    faults: float
    """A fraction where a dense output is at fault in some of its places."""
    images: int
    unlabelled: int = 0
    """Further images that may be faults. A verdict must stand whether they are or not."""
    calibration_images: int | None = None
    """Given if the promise is an average over calibration sets of this size."""

    def p_value(self) -> float:
        """Return the chance that a sound bundle gives at least so many faults."""
        faults = math.floor(self.faults)
        trials = self.images + self.unlabelled
        if faults == 0:
            return 1.0
        if self.calibration_images is None:
            return float(scipy.stats.binom.sf(faults - 1, trials, self.promised))
        # One sound bundle's rate is Beta(k, n + 1 − k), with k at most R (n + 1).
        ranks = self.calibration_images + 1
        rank = self.promised * ranks
        return float(scipy.stats.betabinom.sf(faults - 1, trials, rank, ranks - rank))

    def rules_out_plain_breach(self) -> bool:
        """Return whether twice the promised odds (for a small rate, twice it) are ruled out."""
        plain_breach = 2 * self.promised / (1 + self.promised)
        worst_case = math.ceil(self.faults) + self.unlabelled
        return bool(upper_bound(worst_case, self.images + self.unlabelled) < plain_breach)

    def verdict(self, risk: float) -> Verdict:
        """Return the verdict, with this chance of calling a sound bundle's promise broken."""
        if self.p_value() < risk:
            return "broken"
        if self.rules_out_plain_breach():
            return "held"
        return "too few images to tell"


def judge(evidence: Sequence[Evidence]) -> list[Promise]:
    """Return a verdict on each of one bundle's promises."""
    risk = _FALSE_VERDICT_RISK / len(evidence)
    return [
        Promise(
            name=item.name,
            promised=item.promised,
            measured=item.faults / item.images if item.images else None,
            images=item.images,
            verdict=item.verdict(risk),
        )
        for item in evidence
    ]


def unjudged(item: Evidence) -> Promise:
    """Return no verdict, since a review table's images were chosen by whether they were flagged."""
    return Promise(
        name=item.name, promised=item.promised, measured=None, images=0, verdict="not a fair sample"
    )


def false_alarms(manifest: Manifest, unfamiliar: Mask) -> Evidence:
    """Return the evidence on the promise that every bundle makes, from familiar images' flags."""
    return Evidence(
        name="familiar images called unfamiliar",
        promised=manifest.promised_false_alarms,
        faults=int(unfamiliar.sum()),
        images=unfamiliar.size,
        calibration_images=manifest.flag.images + manifest.strays.calibration,
    )
