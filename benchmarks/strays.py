"""What dead frames and unrelated photos in the user's data do to the flag."""

import argparse
import logging
import random
from dataclasses import replace

import numpy as np

from benchmarks import datasets
from benchmarks.trials import Memory, Trial, folds
from demur.datasets.example import Example
from demur.datasets.sets import open_set
from demur.export.backbone.splitting import split_network
from demur.export.fitting.sets import Sets
from demur.export.sources.opening import open_model
from demur.system.text import percent, table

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
    name: str, memory: Memory, familiar: list[Example], foreign: list[Example], side: int
) -> list[list[str]]:
    dead = dead_frames(side)
    kinds = {"dead frames": dead[:100], "photos": open_set(datasets.data_folder() / "things")}
    memory.learn(f"{name} familiar", familiar, altered_too=True)
    memory.learn(f"{name} foreign", foreign)
    memory.learn("new dead frames", dead[100:])
    for kind, strays in kinds.items():
        memory.learn(kind, strays, altered_too=True)

    rows = []
    for kind, share in [("photos", 0), *((kind, share) for kind in kinds for share in SHARES)]:
        results = []
        for seed, (given, test) in enumerate(folds(familiar)):
            trial = Trial(memory, Sets(mixed(given, kinds[kind], share, seed), None), test)
            flagged = [trial.served(part).unfamiliar.mean() for part in (foreign, dead[100:], test)]
            results.append([*flagged, trial.bundle.manifest.promised_false_alarms])
        title = f"{name}, {share:.1%} {kind}" if share else f"{name}, clean"
        rows.append([title, *map(percent, np.mean(results, 0))])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="timm:resnet18.a1_in1k")
    parser.add_argument("--only", nargs="+", default=["steel", "flowers", "MNIST"])
    options = parser.parse_args()
    logging.getLogger("demur").setLevel(logging.ERROR)

    photos = datasets.photo_sets()
    heading = ["", "foreign caught", "dead frames caught", "false alarms", "stated"]
    for name in options.only:
        if name == "MNIST":
            memory = Memory(datasets.shipped_extractor())
            foreign = datasets.foreign_to_digits()["Fashion"][:2000]
            rows = measure(name, memory, datasets.mnist_test()[:3000], foreign, 28)
        else:
            memory = Memory(split_network(open_model(options.backbone), photos[name], {}, 0))
            rows = measure(name, memory, photos[name], photos["dogs"], 200)
        print(table([heading, *rows]), flush=True)


if __name__ == "__main__":
    main()
