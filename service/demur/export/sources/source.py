"""A network, with what its author states about it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import onnx
import torch
from torch import nn

from demur.errors import ModelError

Network = onnx.ModelProto | torch.export.ExportedProgram | nn.Module
Output = Literal["logits", "features"]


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
    geometry_exact: bool = True
    """False if it does so only to within half a pixel."""
    problem_type: str | None = None
    """What the network was trained for, in the words of transformers."""
    output: Output | None = None
    """What the network gives, if its library says."""


def check_size(weight_bytes: int) -> None:
    """Raise ModelError if a network's weights are more than one ONNX graph can hold."""
    if weight_bytes >= onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError(
            f"The network's weights take {weight_bytes / 2**30:.1f} GB, and a bundle's graph must "
            "be under 2 GB. Use a smaller network, or an ONNX file of this one in int8."
        )
