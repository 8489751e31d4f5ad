"""The networks and the data for the two experiments of Loquercio et al."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import demur
from benchmarks.datasets import BUILD, data_folder
from demur.datasets.example import Example
from demur.datasets.regression_targets import open_regression_set, target_of
from demur.datasets.sets import open_set
from examples import motion, steering

STRETCH = 45
"""Frames in about ten seconds. Neighbouring frames are nearly the same picture."""
SHRINK = 3
"""Middlebury's frames and their motion are made this much smaller, to suit a small network."""


def trained(name: str, network: nn.Module, train: Callable[[], nn.Module]) -> nn.Module:
    """The weights are kept in `build/`."""
    file = BUILD / f"{name}.pt"
    if not file.exists():
        print(f"Training the {name} network", flush=True)
        BUILD.mkdir(exist_ok=True)
        torch.save(train().state_dict(), file)
    network.load_state_dict(torch.load(file))
    return network.eval()


@cache
def driving() -> tuple[list[Example], list[Example], list[Example]]:
    """To train on, every other stretch of the drive. Of the rest, the earlier half calibrates
    and the later half tests."""
    frames = open_regression_set(data_folder() / "driving/driving_log.csv", ["steering"])
    seen, unseen = (
        [frame for row, frame in enumerate(frames) if row // STRETCH % 2 == side] for side in (0, 1)
    )
    return seen, unseen[: len(unseen) // 2], unseen[len(unseen) // 2 :]


def steering_network() -> nn.Module:
    return trained("steering", steering.network(), lambda: steering.train(driving()[0]))


def steering_bundle(calibration: list[Example]) -> Path:
    options = {"task": "regression", "target": "steering", "size": steering.INPUT.shape[:2]}
    out = BUILD / "steering"
    demur.export_bundle(steering_network(), driving()[0], out, calibration=calibration, **options)
    return out


@cache
def motion_photos(part: str) -> torch.Tensor:
    return motion.read_photos(open_set(data_folder() / "imagenette" / part))


def motion_network() -> nn.Module:
    return trained("motion", motion.FlowNet(), lambda: motion.train(motion_photos("train")))


def middlebury_tiles() -> list[Example]:
    tiles, side = [], motion.SIDE
    for folder in sorted((data_folder() / "middlebury").iterdir()):
        pictures = [Image.open(folder / f"frame{n}.png").convert("RGB") for n in (10, 11)]
        width, height = pictures[0].size
        flow = target_of(Example("", folder, target=folder / "flow10.flo"), (2, height, width))
        flow = nn.functional.avg_pool2d(torch.from_numpy(flow), SHRINK).numpy() / SHRINK
        frames = [np.asarray(picture.reduce(SHRINK)) for picture in pictures]
        for top in range(0, flow.shape[1] - side + 1, side):
            for left in range(0, flow.shape[2] - side + 1, side):
                tile = np.s_[top : top + side, left : left + side]
                pair = tuple(frame[tile] for frame in frames)
                tiles.append(Example(folder.name, pair, target=flow[:, *tile]))
    return tiles
