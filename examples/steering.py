"""A DroNet-style network for the steering angle: three residual blocks and a linear layer."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from demur.datasets.example import Example
from demur.images.preprocessing import Preprocessing

INPUT = Preprocessing(48, 96)
EPOCHS = 40
BATCH_SIZE = 32


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            nn.BatchNorm2d(inputs),
            nn.ReLU(),
            nn.Conv2d(inputs, outputs, 3, stride=2, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride=2)

    def forward(self, maps: Tensor) -> Tensor:
        return self.main(maps) + self.shortcut(maps)


def network() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(3, 32, 5, stride=2, padding=2),
        nn.MaxPool2d(3, stride=2, padding=1),
        Block(32, 32),
        Block(32, 64),
        Block(64, 128),
        nn.Flatten(),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128 * 2 * 3, 1),
    )


def train(examples: list[Example]) -> nn.Module:
    torch.manual_seed(0)
    pixels = np.array([INPUT.pixels(example.source) for example in examples])
    frames = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    angles = torch.from_numpy(np.array([example.target for example in examples]))
    # A mirrored road needs the opposite angle.
    frames, angles = torch.cat([frames, frames.flip(3)]), torch.cat([angles, -angles])
    dronet = network()
    optimiser = torch.optim.AdamW(dronet.parameters(), weight_decay=0.05)
    steps = EPOCHS * math.ceil(len(frames) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, total_steps=steps)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(frames)).split(BATCH_SIZE):
            lit = frames[rows] * torch.empty(len(rows), 1, 1, 1).uniform_(0.7, 1.3)
            shifted = lit.clamp(max=1).roll(torch.randint(-3, 4, (2,)).tolist(), (2, 3))
            optimiser.zero_grad()
            nn.functional.mse_loss(dronet(shifted), angles[rows]).backward()
            optimiser.step()
            schedule.step()
    return dronet.eval()
