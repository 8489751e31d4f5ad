"""What dead frames and unrelated photos in the user's data do to the flag."""

import argparse
import logging
import random
from dataclasses import replace

import numpy as np

from benchmarks import datasets
from benchmarks.flag import photo_sets, small_sets
from benchmarks.flag.exports import export
from benchmarks.flag.networks import BACKBONES, Network, pretrained, shipped
from benchmarks.flag.results import Results
from demur.datasets.example import Example
from demur.export.fitting.sets import Sets

SETS = ("steel", "flowers", "mnist")
SHARES = (0.003, 0.01, 0.02)


def dead_frames(side: int, count: int = 200) -> list[Example]:
    """Near-black, each with its own level and sensor noise."""
    generator = np.random.default_rng(0)
    frames = []
    for number in range(count):
        levels = generator.normal(generator.uniform(0, 8), generator.uniform(0, 3), (side, side))
        frames.append(Example(f"dead frame {number}", levels.clip(0, 255).astype(np.uint8)))
    return frames


def mixed(examples: list[Example], strays: list[Example], share: float, seed: int) -> list[Example]:
    """Each stray takes the label of an image drawn at random."""
    draw = random.Random(seed)
    chosen = draw.sample(strays, round(share * len(examples)))
    return examples + [replace(stray, label=draw.choice(examples).label) for stray in chosen]


def measure(
    name: str, network: Network, familiar: list[Example], foreign: list[Example], splits: int
) -> None:
    """Print the clean set's figures, and then those with each share of each kind of stray."""
    dead = dead_frames(28 if name == "mnist" else 200)
    new_dead = dead[100:]
    kinds = {"dead frames": dead[:100], "photos": photo_sets.foreign_images("things", name)}
    mixtures = {"clean": ([], 0.0)}
    for kind, strays in kinds.items():
        for share in SHARES:
            mixtures[f"{share:.1%} {kind}"] = (strays, share)

    results = Results(f"Strays in {name}, on {network.name}")
    for row, (strays, share) in mixtures.items():
        for fold in range(splits):
            given, unseen = photo_sets.split(familiar, fold)
            served = export(network, Sets(mixed(given, strays, share, fold), None))
            results.add(row, "foreign caught", served.flagged(foreign))
            results.add(row, "dead frames caught", served.flagged(new_dead))
            results.add(row, "false alarms", served.flagged(unseen))
            results.add(row, "stated", served.stated_rate)
    results.show()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", choices=BACKBONES, default="resnet")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--splits", type=int, choices=range(1, photo_sets.FOLDS + 1), default=3)
    options = parser.parse_args()
    logging.getLogger("demur").setLevel(logging.ERROR)

    for name in options.sets:
        if name == "mnist":
            fashion = small_sets.foreign_sets(name)["fashion"]
            measure(name, shipped(), datasets.mnist_test()[:3000], fashion, options.splits)
        else:
            # Of another set than the strays, which the flag may have learnt from.
            foreign = photo_sets.foreign_images("imagenette", name)
            network = pretrained(options.backbone)
            measure(name, network, photo_sets.photos(name), foreign, options.splits)


if __name__ == "__main__":
    main()
