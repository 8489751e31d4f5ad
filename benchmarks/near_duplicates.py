"""How well near-duplicates are found, and whether a promise holds without the user's groups."""

import argparse
import logging
import random
from dataclasses import replace

import numpy as np

import demur
from benchmarks import datasets
from demur.datasets.example import Example
from demur.datasets.sets import open_set
from demur.errors import DataError
from demur.export.backbone.feature_graph import FeatureGraph
from demur.export.backbone.splitting import headless_network
from demur.export.sources.opening import open_model
from demur.runtime.devices import CPU
from demur.runtime.features import FeatureExtractor
from demur.runtime.screening import screen
from demur.system.text import percent, table

SPLITS = 20
MISS_RATES = (0.05, 0.2, 0.4)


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


def promise(backbone: str, tiles: list[Example], rate: float) -> list[str]:
    """Export from two thirds of the tiles, without their groups, and measure on the others."""
    groups = sorted({tile.group for tile in tiles})
    out = datasets.BUILD / "tiles"
    missed = []
    for seed in range(SPLITS):
        unseen = set(random.Random(seed).sample(groups, len(groups) // 3))
        given = [replace(tile, group=None) for tile in tiles if tile.group not in unseen]
        defects = [tile for tile in tiles if tile.group in unseen and tile.label == "defect"]
        try:
            demur.export_bundle(backbone, given, out, new_head=True, max_miss={"defect": rate})
        except DataError:
            continue
        answers = demur.load(out).predict_many(tile.source for tile in defects)
        missed.append(np.mean([answer["decision"] == "good" for answer in answers]))
    counts = SPLITS - len(missed), sum(share > rate for share in missed)
    return [percent(rate), *map(str, counts), percent(np.mean(missed) if missed else None)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="timm:resnet18.a1_in1k")
    options = parser.parse_args()
    logging.getLogger("demur").setLevel(logging.ERROR)

    tiles = open_set(datasets.data_folder() / "tiles" / "tiles.csv")
    tiles = [replace(tile, label="good" if tile.label == "good" else "defect") for tile in tiles]
    extractor = headless_network(open_model(options.backbone), tiles, {}).extractor(CPU)
    digits = FeatureGraph.of(demur.read_bundle()).extractor(CPU)
    photos = datasets.photo_sets()
    rows = [
        ["", "images", "groups found", "true groups", "pairs found", "found pairs that are true"],
        grouping("tiles", extractor, tiles),
        grouping("steel familiar", extractor, photos["steel"]),
        grouping("flowers familiar", extractor, photos["flowers"]),
        grouping("MNIST", digits, datasets.mnist_test()),
        grouping("MNIST's first", digits, datasets.mnist_test()[:200]),
    ]
    print(table(rows), flush=True)

    heading = ["--max-miss defect", f"refused, of {SPLITS}", "broken", "missed on average"]
    print(table([heading, *(promise(options.backbone, tiles, rate) for rate in MISS_RATES)]))


if __name__ == "__main__":
    main()
