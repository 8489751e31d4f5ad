"""What the training scripts share: reading MNIST, the training loop and saving the result."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import demur
from demur.datasets.example import Example
from demur.datasets.sets import open_set

TRAINING_FILE = "train-images-idx3-ubyte.gz"
TEST_FILE = "t10k-images-idx3-ubyte.gz"
TRAINED_ON = 50_000
"""The network never sees the last 10,000 training images: they calibrate it."""


def argument_parser(description: str | None, out: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("mnist", type=Path, help="the folder with MNIST's four .gz files")
    parser.add_argument("--out", type=Path, default=Path(out), help="default: %(default)s")
    return parser


def export(train: Callable[[list[Example]], nn.Module], options: argparse.Namespace) -> None:
    training, calibration = training_and_calibration(options.mnist)
    bundle = demur.export_bundle(
        train(training), training, options.out, calibration=calibration, background=0, adf=True
    )
    print(demur.describe(bundle))


def training_and_calibration(folder: Path) -> tuple[list[Example], list[Example]]:
    examples = open_set(folder / TRAINING_FILE)
    return examples[:TRAINED_ON], examples[TRAINED_ON:]


def tensors(examples: list[Example]) -> tuple[Tensor, Tensor]:
    images = torch.from_numpy(np.stack([example.source for example in examples]))
    labels = torch.tensor([int(str(example.label)) for example in examples])
    return images[:, None] / 255, labels


def train_epoch(
    network: nn.Module,
    optimiser: torch.optim.Optimizer,
    images: Tensor,
    labels: Tensor,
    batch_size: int,
    after_step: Callable[[], object] = lambda: None,
) -> None:
    network.train()
    for rows in torch.randperm(len(images)).split(batch_size):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[rows]), labels[rows]).backward()
        optimiser.step()
        after_step()
    network.eval()
