"""Check the stated rates by repeating a calibration many times, where the truth is known."""

import numpy as np

from demur.errors import DataError
from demur.uncertainty.ood.detector import p_values
from demur.uncertainty.risk_control import THRESHOLD_GRID, safe_for_error

RUNS = 200


def false_alarms(strangeness: np.ndarray, rate: float) -> dict[str, float]:
    """Split familiar images' scores at random into a reference and a test, again and again."""
    random, rates = np.random.default_rng(0), []
    for _ in range(RUNS):
        reference, test = np.split(random.permutation(strangeness), [len(strangeness) * 2 // 3])
        rates.append(np.mean(p_values(np.sort(reference), test) <= rate))
    return {"mean": np.mean(rates), "standard error": np.std(rates, ddof=1) / RUNS**0.5}


def error_bounds(rate: float, images: int, overconfidence: float) -> dict[str, float]:
    """A model whose doubt is Beta(0.2, 3), and whose chance of error is a multiple of its doubt."""
    random = np.random.default_rng(0)

    def draw(count: int) -> tuple[np.ndarray, np.ndarray]:
        doubt = random.beta(0.2, 3, count)
        return 1 - doubt, np.minimum(1, overconfidence * doubt)

    population, chance = draw(2_000_000)
    risks = np.array([chance[population >= gamma].mean() for gamma in THRESHOLD_GRID])
    shares = np.array([np.mean(population >= gamma) for gamma in THRESHOLD_GRID])
    chosen = []
    for _ in range(RUNS):
        confidence, chance = draw(images)
        wrong, planning = random.random(images) < chance, draw(images * 3 // 7)[0]
        try:
            chosen.append(np.flatnonzero(safe_for_error(rate, confidence, wrong, planning))[-1])
        except DataError:
            continue
    return {
        "failed": int(np.sum(risks[chosen] > rate)),
        "refused": RUNS - len(chosen),
        "accepted": shares[chosen].mean() if chosen else 0.0,
        "best": shares[risks <= rate].max(),
    }
