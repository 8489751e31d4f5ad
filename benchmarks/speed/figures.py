"""Timing, and how timings are printed."""

from collections.abc import Callable
from statistics import median
from time import perf_counter


def timed(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def in_turn(ways: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds. Taking turns spreads a slow spell of the machine over all of them."""
    runs = [[timed(way) for way in ways.values()] for _ in range(rounds)]
    return dict(zip(ways, map(list, zip(*runs, strict=True)), strict=True))


def spread(runs: list[float]) -> str:
    """The median, and the range."""
    form = "{:,.0f}" if median(runs) >= 100 else "{:.3g}"
    return "{} ({}–{})".format(*map(form.format, (median(runs), min(runs), max(runs))))
