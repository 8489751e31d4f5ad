"""Where the benchmarks find their images, and the digit networks that they measure."""

import os
import sys
from functools import cache
from pathlib import Path

import torch

import demur
from examples import mnist, train_paper_network

BUILD = Path("build")


def data_folder() -> Path:
    if "DEMUR_DATA" not in os.environ:
        sys.exit("Set DEMUR_DATA to the folder of data sets that docs/benchmarks.md describes.")
    return Path(os.environ["DEMUR_DATA"])


@cache
def paper_network() -> torch.nn.Sequential:
    training, _ = mnist.training_and_calibration(data_folder() / "mnist")
    return train_paper_network.train(training)


def paper_bundle() -> Path:
    training, calibration = mnist.training_and_calibration(data_folder() / "mnist")
    demur.export_bundle(
        paper_network(), training, BUILD / "paper", calibration=calibration, background=0
    )
    return BUILD / "paper"
