"""The networks that are measured, taken apart as export does and kept on disk."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

import demur
from benchmarks.flag.cache import extractor_of, kept
from benchmarks.flag.photo_sets import photos
from benchmarks.flag.small_sets import small_set
from demur.datasets.example import Example
from demur.export.backbone.feature_graph import FeatureGraph
from demur.export.backbone.splitting import SplitNetwork, headless_network, split_network
from demur.export.sources.opening import open_model
from demur.export.sources.source import Source
from demur.runtime.features import FeatureExtractor
from examples import mnist, train_digits

BACKBONES = {
    "mobilenet": "timm:mobilenetv3_large_100.ra_in1k",
    "resnet": "timm:resnet18.a1_in1k",
    "dinov2": "hf:facebook/dinov2-small",
}
_OPTIONS = {"reduced_decoding": True}
"""What export adds to the preprocessing when the user gives no option."""
_EPOCHS = 5
_BATCH_SIZE = 64


@dataclass(frozen=True)
class Network:
    """A backbone, with its last layer unless export is to fit a new one."""

    name: str
    backbone: FeatureGraph
    weights: list[Tensor] | None
    extractor: FeatureExtractor


@cache
def pretrained(name: str) -> Network:
    """Return one of `BACKBONES`, ready for a new head."""

    def take_apart() -> FeatureGraph:
        return headless_network(open_model(BACKBONES[name]), photos("flowers"), dict(_OPTIONS))

    backbone = kept(name, take_apart)
    return Network(name, backbone, None, extractor_of(backbone))


@cache
def from_scratch(name: str) -> Network:
    """Return a small CNN that has been trained on one of the small sets."""

    def take_apart() -> SplitNetwork:
        training = small_set(name).training
        return split_network(Source(_train(training)), training, dict(_OPTIONS))

    network = kept(name, take_apart)
    weights = [torch.from_numpy(matrix) for matrix in network.weights]
    return Network(name, network.backbone, weights, extractor_of(network.backbone))


@cache
def shipped() -> Network:
    """Return the CNN of `digits`."""
    bundle = demur.read_bundle()
    backbone = FeatureGraph.of(bundle)
    weights = list(bundle.state.posterior.weights)
    return Network("digits", backbone, weights, extractor_of(backbone))


def _train(examples: list[Example]) -> nn.Module:
    torch.manual_seed(1)
    pixels = np.stack([np.atleast_3d(example.source) for example in examples])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    names, labels = np.unique([example.label for example in examples], return_inverse=True)
    cnn = train_digits.network() if images.shape[1] == 1 else _colour_network(len(names))

    optimiser = torch.optim.AdamW(cnn.parameters())
    steps = _EPOCHS * math.ceil(len(images) / _BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps)
    for _ in range(_EPOCHS):
        mnist.train_epoch(cnn, optimiser, images, torch.tensor(labels), _BATCH_SIZE, schedule.step)
    return cnn


def _colour_network(classes: int) -> nn.Sequential:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(
        *stage(3, 16),
        *stage(16, 32),
        *stage(32, 64),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )
