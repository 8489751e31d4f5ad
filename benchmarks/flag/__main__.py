"""Measure the flag as it is served: default options, and each bundle's own threshold."""

import argparse
import logging
import time

import torch

from benchmarks.flag import (
    accuracy,
    cost,
    error_bound,
    false_alarms,
    harmless,
    photos,
    small,
    withheld,
)
from benchmarks.flag.networks import BACKBONES
from benchmarks.flag.photo_sets import FAMILIAR, FOLDS
from benchmarks.flag.plan import Plan
from benchmarks.flag.small_sets import FILES

PARTS = {
    "photos": photos.run,
    "small": small.run,
    "withheld": withheld.run,
    "harmless": harmless.run,
    "false-alarms": false_alarms.run,
    "accuracy": accuracy.run,
    "cost": cost.run,
    "error-bound": error_bound.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--backbones",
        nargs="+",
        choices=BACKBONES,
        default=list(BACKBONES),
        help="parts that measure one backbone take the first",
    )
    parser.add_argument("--sets", nargs="+", choices=sorted({*FAMILIAR, *FILES, "digits"}))
    parser.add_argument("--splits", type=int, choices=range(1, FOLDS + 1), default=3)
    parser.add_argument("--repeats", type=int, default=200, help="the splits of false-alarms")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--gram", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    logging.getLogger("demur").setLevel(logging.ERROR)
    torch.set_num_threads(1)

    plan = Plan(
        options.backbones,
        options.sets,
        options.splits,
        options.repeats,
        options.peers,
        options.gram,
    )
    for name in options.parts:
        started = time.perf_counter()
        PARTS[name](plan)
        print(f"\n{name} took {time.perf_counter() - started:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
