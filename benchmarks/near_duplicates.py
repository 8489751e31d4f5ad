"""How well near-duplicates are found, and whether a promise holds without the user's groups."""

import argparse
import logging
import random
from dataclasses import replace

import numpy as np

from benchmarks import datasets
from benchmarks.flag.exports import export
from benchmarks.flag.networks import BACKBONES, Network, pretrained, shipped
from benchmarks.flag.photo_sets import photos
from demur.datasets.example import Example
from demur.errors import DataError
from demur.export.fitting.sets import Sets
from demur.runtime.features import FeatureExtractor
from demur.runtime.screening import screen
from demur.system.text import percent, table


def group_numbers(examples: list[Example]) -> np.ndarray:
    names = [example.group or example.name for example in examples]
    return np.unique(names, return_inverse=True)[1]


def grouping(name: str, extractor: FeatureExtractor, examples: list[Example]) -> list[str]:
    ungrouped = extractor.extract([replace(example, group=None) for example in examples], name)
    found = group_numbers(screen(ungrouped, extractor.preprocessing).images.examples)
    row = [name, f"{len(examples):,}", f"{found.max() + 1:,}"]
    if examples[0].group is None:
        return [*row, "", "", ""]
    true = group_numbers(examples)
    together = np.triu(true[:, None] == true, 1)
    joined = np.triu(found[:, None] == found, 1)
    shares = joined[together].mean(), together[joined].mean()
    return [*row, f"{true.max() + 1:,}", *map(percent, shares)]


def promise(network: Network, tiles: list[Example], rate: float, splits: int) -> list[str]:
    """Export from two thirds of the tiles, without their groups, and measure on the others."""
    groups = sorted({tile.group for tile in tiles})
    missed = []
    for seed in range(splits):
        unseen = set(random.Random(seed).sample(groups, len(groups) // 3))
        given = [replace(tile, group=None) for tile in tiles if tile.group not in unseen]
        defects = [tile for tile in tiles if tile.group in unseen and tile.label == "defect"]
        try:
            served = export(network, Sets(given, None), max_miss={"defect": rate})
        except DataError:
            continue
        answers = served.answers(defects)
        missed.append(np.mean([answer["decision"] == "good" for answer in answers]))
    counts = splits - len(missed), sum(share > rate for share in missed)
    return [percent(rate), *map(str, counts), percent(np.mean(missed) if missed else None)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", choices=BACKBONES, default="resnet")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--rates", nargs="+", type=float, default=[0.05, 0.2, 0.4])
    options = parser.parse_args()
    logging.getLogger("demur").setLevel(logging.ERROR)

    tiles = photos("tiles")
    tiles = [replace(tile, label="good" if tile.label == "good" else "defect") for tile in tiles]
    network = pretrained(options.backbone)
    extractor = network.extractor
    digits = shipped().extractor
    rows = [
        ["", "images", "groups found", "true groups", "pairs found", "found pairs that are true"],
        grouping("tiles", extractor, tiles),
        grouping("steel", extractor, photos("steel")),
        grouping("flowers", extractor, photos("flowers")),
        grouping("MNIST", digits, datasets.mnist_test()),
        grouping("MNIST's first", digits, datasets.mnist_test()[:200]),
    ]
    print(table(rows), flush=True)

    heading = ["--max-miss defect", f"refused, of {options.splits}", "broken", "missed on average"]
    rows = [promise(network, tiles, rate, options.splits) for rate in options.rates]
    print(table([heading, *rows]))


if __name__ == "__main__":
    main()
