"""Foreign images missed by a new head's bundle and by its peers, at their own thresholds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.flag import photo_sets
from benchmarks.flag.exports import export_without_and_with
from benchmarks.flag.networks import Network, pretrained
from benchmarks.flag.peers import peer_scores
from benchmarks.flag.plan import Plan
from benchmarks.flag.results import Results
from demur.datasets.example import Example

_SLOW_BACKBONE = "dinov2"
_SLOW_SETS = ("flowers", "steel", "tiles")
_SLOW_IMAGES = 500
_SLOW_FOREIGN_IMAGES = 100


class Trial(NamedTuple):
    """One split of one familiar set."""

    name: str
    given: list[Example]
    unseen: list[Example]
    foreign: dict[str, list[Example]]


class Tables(NamedTuple):
    """The results of one backbone at one size of set."""

    missed: Results
    false_alarms: Results


def run(plan: Plan) -> None:
    """Print two tables for each backbone and size, and then demur's means over the backbones."""
    overall = Results("Foreign images missed, as served")
    for backbone in plan.backbones:
        network = pretrained(backbone)
        for size in ("whole", "150 images"):
            tables = Tables(
                Results(f"{backbone}, {size}: foreign images missed, by familiar set"),
                Results(f"{backbone}, {size}: false alarms on unseen images"),
            )
            for trial in trials(plan, backbone, cut=size != "whole"):
                for row, missed in _measure(network, trial, plan, tables).items():
                    overall.add(f"{backbone}, {size}: {row}", trial.name, missed)
            tables.missed.show_with_means()
            tables.false_alarms.show_with_means()
    overall.show_with_means()


def trials(plan: Plan, backbone: str, cut: bool) -> Iterator[Trial]:
    """Yield each split of each set. The slowest backbone gets fewer sets, and smaller ones."""
    names = photo_sets.FAMILIAR
    images = photo_sets.MAX_IMAGES
    foreign_images = photo_sets.MAX_FOREIGN_IMAGES
    if backbone == _SLOW_BACKBONE:
        names = _SLOW_SETS
        images = _SLOW_IMAGES
        foreign_images = _SLOW_FOREIGN_IMAGES

    for name in plan.sets(names):
        for fold in range(plan.splits):
            given, unseen = photo_sets.split(photo_sets.photos(name, images), fold)
            if cut:
                given = photo_sets.few(given, fold)
            yield Trial(name, given, unseen, photo_sets.foreign_sets(name, foreign_images))


def _measure(network: Network, trial: Trial, plan: Plan, tables: Tables) -> dict[str, float]:
    """Add one trial to the tables, and return the shares that demur missed."""
    things = photo_sets.foreign_images("things", trial.name)
    plain, taught = export_without_and_with(network, trial.given, things)
    others = [examples for name, examples in trial.foreign.items() if name != "things"]
    missed = {
        "demur": 1 - np.mean(list(map(plain.flagged, trial.foreign.values()))),
        "demur, --foreign": 1 - np.mean(list(map(taught.flagged, others))),
    }
    for row, share in missed.items():
        tables.missed.add(row, trial.name, share)
    tables.false_alarms.add("stated", trial.name, plain.stated_rate)
    tables.false_alarms.add("demur", trial.name, plain.flagged(trial.unseen))
    tables.false_alarms.add("demur, --foreign", trial.name, taught.flagged(trial.unseen))
    if plan.peers:
        _measure_peers(network, trial, plain.stated_rate, plan, tables)
    return missed


def _measure_peers(network: Network, trial: Trial, rate: float, plan: Plan, tables: Tables) -> None:
    tested = {"unseen": trial.unseen, **trial.foreign}
    for peer, scores in peer_scores(network, trial.given, tested, plan.gram).items():
        caught = [scores.flagged(name, rate) for name in trial.foreign]
        tables.missed.add(peer, trial.name, 1 - np.mean(caught))
        tables.false_alarms.add(peer, trial.name, scores.flagged("unseen", rate))
