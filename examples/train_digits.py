"""Train the small CNN that ships as `digits`, and export it."""

import math

import torch
from torch import Tensor, nn

from demur.datasets.example import Example
from examples import mnist

EPOCHS = 15
BATCH_SIZE = 128


def network() -> nn.Sequential:
    def stage(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, kernel, padding="same", bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(
        *stage(1, 16, 5),
        *stage(16, 32, 3),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 64),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(64, 10),
    )


def jittered(images: Tensor) -> Tensor:
    """Each digit slightly turned, sheared, scaled and shifted."""
    warps = torch.eye(2, 3) + 0.24 * (torch.rand(len(images), 2, 3) - 0.5)
    grid = nn.functional.affine_grid(warps, list(images.shape), align_corners=False)
    return nn.functional.grid_sample(images, grid, align_corners=False)


def train(examples: list[Example]) -> nn.Module:
    torch.manual_seed(0)
    images, labels = mnist.tensors(examples)
    cnn = network()
    optimiser = torch.optim.AdamW(cnn.parameters(), weight_decay=0.02)
    steps = EPOCHS * math.ceil(len(images) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    for _ in range(EPOCHS):
        mnist.train_epoch(cnn, optimiser, jittered(images), labels, BATCH_SIZE, schedule.step)
    return cnn


if __name__ == "__main__":
    mnist.train_and_export(train, __doc__, "model_artifacts/digits")
