"""Calibrate the familiarity test, which every task has."""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch

from demur.bundle.manifest import DEFAULT_FALSE_ALARM_RATE
from demur.errors import DataError
from demur.export.fitting.splits import Supply, rows_among
from demur.runtime.devices import CPU, to_device
from demur.runtime.features import FeatureSet
from demur.runtime.screening import log_strays
from demur.uncertainty.decision import Floats
from demur.uncertainty.ood.detector import OODDetector
from demur.uncertainty.ood.score import BLANK_SCORE, OODScore
from demur.uncertainty.ood.strays import far_out

log = logging.getLogger("demur")


class CalibratedDetector(NamedTuple):
    """A detector, and what calibrating it showed."""

    detector: OODDetector
    false_alarm_rate: float
    strays: int
    familiarity: Floats
    """Of each calibration image, as if it had been a new one."""


@torch.inference_mode()
def calibrate_detector(
    score: OODScore, images: FeatureSet, requested_rate: float | None, supply: Supply
) -> CalibratedDetector:
    """Rank a score on unseen, independent images. Their strays do not count.

    Raises:
        DataError: They are too few for the rate that was asked for.
    """
    served = to_device(score, CPU)
    scores = torch.cat([served(chunk.output) for chunk in images.chunks()]).double()
    screened = rows_among(images, supply.strays)
    extreme = (far_out(scores) | (scores > BLANK_SCORE / 2)).numpy()
    log_strays(images.rows(extreme & ~screened).examples)

    ordinary = ~(screened | extreme)
    rate = false_alarm_rate(requested_rate, int(ordinary.sum()), supply)
    detector = OODDetector(score, np.sort(scores.numpy()[ordinary]))
    familiarity = detector.p_values(scores.numpy(), among_them=ordinary)
    return CalibratedDetector(detector, rate, int(np.sum(~ordinary)), familiarity)


def false_alarm_rate(requested: float | None, independent: int, supply: Supply) -> float:
    """Return the rate that this many calibration scores can keep.

    A p-value is at least 1 / (n + 1), so a rate below that would never flag anything.
    """
    if independent == 0:
        raise DataError(
            "Every image that would set the familiarity threshold is blank or a stray: "
            "give ordinary images to calibrate on."
        )
    rate = requested or DEFAULT_FALSE_ALARM_RATE
    least = 1 / (independent + 1)
    if rate >= least:
        return rate
    needed = math.ceil(1 / rate - 1e-9) - 1
    shortfall = (
        f"A false-alarm rate of {rate * 100:g}% takes {needed:,} independent images to set the "
        f"threshold, and there are {independent:,}. {supply.advice(needed / independent)}"
    )
    if requested:
        raise DataError(shortfall)
    log.warning("%s Until then it is %.1f%%.", shortfall, least * 100)
    return least
