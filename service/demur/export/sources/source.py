"""A network, with what its author states about it."""

from dataclasses import dataclass, field
from typing import Any

import onnx
import torch
from torch import nn

Network = onnx.ModelProto | torch.export.ExportedProgram | nn.Module


@dataclass(frozen=True)
class Source:
    """A network as it was opened, before it is converted and taken apart."""

    network: Network
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """The fields of `Preprocessing` that the network's author states."""
    names: list[str] | None = None
    """The class names that the author states, in the order of the outputs."""
    retrained: bool = False
    """Whether the weights are the user's, so that the author's statements may no longer hold."""
    scaling_known: bool = True
    """False if `preprocessing` does not give the values that the author's own transform gives."""
    geometry_known: bool = True
    """False if `preprocessing` does not resize and crop as the author's own transform does."""
    problem_type: str | None = None
    """What the network was trained for, in the words of transformers."""
