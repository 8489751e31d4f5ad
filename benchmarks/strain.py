"""The models and the photo that put a service under strain. They need no download."""

import logging
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import demur
from benchmarks.datasets import BUILD
from benchmarks.files import encoded
from demur.datasets.example import Example
from demur.datasets.sets import open_set

WIDE_CLASSES = 2000


def digit_images() -> list[np.ndarray]:
    """Return the digits that the repository holds."""
    return [example.source for example in open_set("tests/data/mnist.npz")]


def digit_files(count: int) -> list[bytes]:
    """Return some of them as PNG files."""
    return [encoded(Image.fromarray(image)) for image in digit_images()[:count]]


def phone_photo() -> bytes:
    """Return a JPEG of 12 megapixels and about 2 MB."""
    random = np.random.default_rng(0)
    shapes = Image.fromarray(random.integers(0, 240, (30, 40, 3), np.uint8)).resize((4000, 3000))
    grain = random.integers(0, 12, (3000, 4000, 3), np.uint8)
    photo = Image.fromarray(np.minimum(np.asarray(shapes), 240) + grain)
    return encoded(photo, "JPEG", quality=90)


def wide_bundle() -> Path:
    """Return an untrained model of small images, whose many classes make its answers large."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Flatten(), nn.Linear(28 * 28, 16), nn.Tanh(), nn.Linear(16, WIDE_CLASSES)
    )
    return _exported("wide", network, size=28, colour="grey")


def photo_bundle() -> Path:
    """Return an untrained model of photos, whose network costs little beside decoding them."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.AvgPool2d(16), nn.Flatten(), nn.Linear(3 * 14 * 14, 16), nn.Tanh(), nn.Linear(16, 5)
    )
    return _exported("photos", network, size=224, colour="rgb", reduced_decoding=True)


def _exported(name: str, network: nn.Module, **options: object) -> Path:
    folder = BUILD / "strain" / name
    if not folder.exists():
        logging.getLogger("demur").setLevel(logging.ERROR)
        images = digit_images()[:600]
        examples = [Example(str(number), image) for number, image in enumerate(images)]
        demur.export_bundle(network, examples[:300], folder, calibration=examples[300:], **options)
    return folder
