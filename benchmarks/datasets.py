"""Where the benchmarks find their images, and the bundles that several of them measure."""

import itertools
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import demur
from benchmarks.files import encoded
from demur.datasets.example import Example
from demur.datasets.sets import open_set
from examples import mnist, train_paper_network

BUILD = Path("build")


def data_folder() -> Path:
    if "DEMUR_DATA" not in os.environ:
        sys.exit("Set DEMUR_DATA to the folder of data sets that docs/benchmarks.md describes.")
    return Path(os.environ["DEMUR_DATA"])


@cache
def mnist_training_and_calibration() -> tuple[list[Example], list[Example]]:
    return mnist.training_and_calibration(data_folder() / "mnist")


@cache
def mnist_test() -> list[Example]:
    return open_set(data_folder() / "mnist" / mnist.TEST_FILE)


def foreign_to_digits() -> dict[str, list[Example]]:
    numbers = itertools.count()

    def unlabelled(images: object) -> list[Example]:
        return [Example(f"foreign {next(numbers)}", image) for image in images]

    def read(name: str) -> list[Example]:
        return unlabelled(e.source for e in open_set(data_folder() / name / mnist.TEST_FILE))

    return {
        "Fashion": read("fashion"),
        "notMNIST": read("notmnist"),
        "noise": unlabelled(np.random.default_rng(0).integers(0, 256, (2000, 28, 28), np.uint8)),
        "inverted": unlabelled(255 - example.source for example in mnist_test()[::5]),
        "blank": unlabelled(np.full((28, 28), level, np.uint8) for level in range(256)),
    }


def photo_sets() -> dict[str, list[Example]]:
    folders = {
        "flowers": ["flowers"],
        "steel": ["steel"],
        "imagenette": ["imagenette/train", "imagenette/val"],
        "dogs": ["imagewoof/val"],
    }
    return {
        name: [example for part in parts for example in open_set(data_folder() / part)]
        for name, parts in folders.items()
    }


def png(example: Example) -> bytes:
    return encoded(Image.fromarray(example.source))


@cache
def paper_network() -> torch.nn.Sequential:
    return train_paper_network.train(mnist_training_and_calibration()[0])


def paper_bundle(adf: bool = False) -> Path:
    training, calibration = mnist_training_and_calibration()
    demur.export_bundle(
        paper_network(), training, BUILD / "paper", calibration=calibration, background=0, adf=adf
    )
    return BUILD / "paper"


def flowers_bundle() -> Path:
    """A new head on ResNet-18."""
    if not (BUILD / "flowers").exists():
        flowers = data_folder() / "flowers"
        demur.export_bundle("timm:resnet18.a1_in1k", flowers, BUILD / "flowers", new_head=True)
    return BUILD / "flowers"
