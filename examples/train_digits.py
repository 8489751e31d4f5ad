"""Train the small CNN that ships as `digits`, and export it."""

import math
from pathlib import Path

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

import demur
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


def restore(folder: Path) -> nn.Module:
    """The network that a bundle of this script holds, to export again without training."""
    bundle = demur.read_bundle(folder)
    graph = onnx.load_from_string(bundle.graph).graph
    arrays = {array.name: numpy_helper.to_array(array) for array in graph.initializer}
    nodes = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    parameters = [[torch.tensor(arrays[name]) for name in node.input[1:]] for node in nodes]
    (head,) = bundle.state.posterior.weights
    parameters.append([head[:, :-1], head[:, -1]])

    # Export has folded each batch normalisation into its convolution.
    cnn = nn.Sequential(*(layer for layer in network() if not isinstance(layer, nn.BatchNorm2d)))
    layers = [layer for layer in cnn if isinstance(layer, nn.Conv2d | nn.Linear)]
    for layer, (weight, bias) in zip(layers, parameters, strict=True):
        layer.weight = nn.Parameter(weight.clone())
        layer.bias = nn.Parameter(bias.clone())
    return cnn.eval()


def main() -> None:
    parser = mnist.argument_parser(__doc__, "model_artifacts/digits")
    parser.add_argument(
        "--network-from", type=Path, metavar="BUNDLE", help="take its network, and train none"
    )
    options = parser.parse_args()
    if options.network_from is None:
        mnist.export(train, options)
    else:
        mnist.export(lambda examples: restore(options.network_from), options)


if __name__ == "__main__":
    main()
