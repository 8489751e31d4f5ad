"""The networks under test: each as a torch module for the peers, and as bundles for demur."""

from functools import cache
from pathlib import Path

import torch
from torch import nn

import demur
from benchmarks.datasets import BUILD, data_folder, mnist_training_and_calibration, paper_network
from demur.export.backbone.preprocessing import stated_fields
from demur.export.sources.opening import open_model
from demur.images.preprocessing import Preprocessing
from examples import mnist, train_digits

FOLDER = BUILD / "speed"
DIGITS = ("MLP", "CNN")
PHOTOS = {
    "ResNet-18": "timm:resnet18.a1_in1k",
    "DINOv2": "hf:facebook/dinov2-small",
    "ViT-B": "hf:google/vit-base-patch16-224",
}


@cache
def module(network: str) -> nn.Module:
    if network in PHOTOS:
        return open_model(PHOTOS[network], None).network.eval()
    return (paper_network() if network == "MLP" else _cnn()).eval()


def preprocessing(network: str) -> Preprocessing:
    """How a network's author, or its training, prepares an image."""
    if network in DIGITS:
        return demur.read_bundle(bundle(network)).manifest.input
    source = open_model(PHOTOS[network], None)
    return Preprocessing(**stated_fields(source.preprocessing, {}))


def bundle(network: str, precision: str = "float32") -> Path:
    """Exported once: delete `FOLDER` after a change to export."""
    folder = FOLDER / f"{network}-{precision}"
    if not folder.exists():
        export(network, folder, precision=precision)
    return folder


def export(network: str, folder: Path, **options: object) -> None:
    if network in PHOTOS:
        demur.export_bundle(
            PHOTOS[network], data_folder() / "imagenette/val", folder, unseen=True, **options
        )
    else:
        training, calibration = mnist_training_and_calibration()
        options |= {"calibration": calibration, "background": 0}
        demur.export_bundle(module(network), training, folder, **options)


def _cnn() -> nn.Module:
    """The architecture of `digits`. One epoch will do, since its weights do not set its speed."""
    torch.manual_seed(0)
    cnn, (images, labels) = (
        train_digits.network(),
        mnist.tensors(mnist_training_and_calibration()[0]),
    )
    optimiser = torch.optim.AdamW(cnn.parameters())
    mnist.train_epoch(cnn, optimiser, images, labels, train_digits.BATCH_SIZE)
    return cnn
