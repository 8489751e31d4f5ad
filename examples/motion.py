"""A small FlowNetS-style network for optical flow, trained on synthetic warps of photos."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.datasets.example import Example
from demur.images.preprocessing import Preprocessing

SIDE = 64
STEPS = 3000
BATCH_SIZE = 16
_PHOTO = Preprocessing(128, 128, fit="crop")


def _down(inputs: int, outputs: int, kernel: int = 3, stride: int = 2) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1))


def _up(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.1))


class FlowNet(nn.Module):
    """An encoder on both frames at once, and a decoder with skips to a quarter of their size."""

    def __init__(self) -> None:
        super().__init__()
        self.quarter = nn.Sequential(_down(6, 24, 5), _down(24, 32))
        self.eighth = nn.Sequential(_down(32, 48), _down(48, 48, stride=1))
        self.sixteenth = nn.Sequential(_down(48, 64), _down(64, 64, stride=1))
        self.to_eighth, self.to_quarter = _up(64, 32), _up(80, 24)
        self.flow = nn.Conv2d(56, 2, 3, padding=1)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        quarter = self.quarter(torch.cat([first - 0.5, 4 * (second - first)], 1))
        eighth = self.eighth(quarter)
        eighth = torch.cat([eighth, self.to_eighth(self.sixteenth(eighth))], 1)
        quarter = torch.cat([quarter, self.to_quarter(eighth)], 1)
        return functional.interpolate(self.flow(quarter), scale_factor=4, mode="bilinear")


def read_photos(examples: list[Example]) -> Tensor:
    pixels = np.array([_PHOTO.pixels(example.source) for example in examples])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def warps(photos: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Two frames and the flow from the first, in pixels: a disc and its background each move."""
    axis = torch.arange(SIDE) - (SIDE - 1) / 2
    places = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)

    def random(*shape: int) -> Tensor:
        return 2 * torch.rand(count, *shape) - 1

    def layer() -> tuple[Tensor, Tensor, Tensor, Tensor]:
        source, origin = photos[torch.randint(len(photos), (count,))], 20 * random(1, 1, 2)
        speed = 0.3 + 3.7 * torch.rand(count, 1, 1, 1) ** 2
        shift, linear = speed * random(1, 1, 2), torch.eye(2) + 0.01 * speed * random(1, 2, 2)
        came_from = (places - shift) @ linear.inverse()
        first, second = (
            functional.grid_sample(source, (at + origin) / SIDE, "bicubic", align_corners=False)
            for at in (places, came_from)
        )
        return first, second, (places @ linear + shift - places).permute(0, 3, 1, 2), came_from

    (*back, _), (*front, came_from) = layer(), layer()
    centre, radius = 32 * random(1, 1, 2), 16 + 10 * random(1, 1)
    before, after = (((at - centre).norm(dim=3) < radius)[:, None] for at in (places, came_from))
    first, second, flow = map(torch.where, (before, after, before), front, back)
    return first.clamp(0, 1), second.clamp(0, 1), flow


def as_examples(first: Tensor, second: Tensor, flow: Tensor) -> list[Example]:
    frames = ((255 * x).round().byte().permute(0, 2, 3, 1).numpy() for x in (first, second))
    rows = enumerate(zip(*frames, flow.numpy(), strict=True))
    return [Example(f"warp {row}", (a, b), target=target) for row, (a, b, target) in rows]


def train(photos: Tensor) -> nn.Module:
    torch.manual_seed(0)
    flownet = FlowNet()
    optimiser = torch.optim.AdamW(flownet.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=STEPS)
    for _ in range(STEPS):
        first, second, flow = warps(photos, BATCH_SIZE)
        optimiser.zero_grad()
        (flownet(first, second) - flow).norm(dim=1).mean().backward()
        optimiser.step()
        schedule.step()
    return flownet.eval()
