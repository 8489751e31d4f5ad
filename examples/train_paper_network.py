"""Train the 784-784-200-100-10 network of Malmström et al. by their recipe, and export it."""

import torch
from torch import nn

from demur.datasets.example import Example
from examples import mnist

EPOCHS = 3
BATCH_SIZE = 128  # The paper gives none.


def network() -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 784),
        nn.ReLU(),
        nn.Linear(784, 200),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(200, 100),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(100, 10),
    )


def train(examples: list[Example]) -> nn.Sequential:
    torch.manual_seed(0)
    images, labels = mnist.tensors(examples)
    mlp = network()
    optimiser = torch.optim.Adam(mlp.parameters(), lr=1e-4, weight_decay=1e-4)
    for _ in range(EPOCHS):
        mnist.train_epoch(mlp, optimiser, images, labels, BATCH_SIZE)
    return mlp


if __name__ == "__main__":
    mnist.export(train, mnist.argument_parser(__doc__, "build/paper").parse_args())
