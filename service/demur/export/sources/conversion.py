"""PyTorch to ONNX."""

import copy
import logging
import math
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch import nn

from demur.errors import ModelError


class _TwoArguments(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, frames: torch.Tensor) -> Any:
        return self.network(*frames.chunk(2, 1))


def convert_module(
    module: nn.Module, size: tuple[int, int], channels: Sequence[int], frames: int
) -> tuple[onnx.ModelProto, nn.Module]:
    """The graph for the first input shape that the module takes, and the module as converted."""
    module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    stacked = [count * frames for count in channels]
    shapes = [shape for c in stacked for shape in ((c, *size), (c * math.prod(size),))]
    faults = []
    for candidate in (module, _TwoArguments(module).eval())[:frames]:
        for shape in shapes:
            example = torch.zeros(2, *shape)  # A batch of one would be taken for a fixed size.
            try:
                with torch.no_grad():
                    candidate(example)
            except Exception as error:
                faults.append(error)
            else:
                free_batch = ({0: torch.export.Dim.AUTO},)
                return _convert(candidate, (example,), dynamic_shapes=free_batch), candidate
    raise ModelError(
        f"The network does not run on images shaped {shapes[0]} ({faults[0]}). "
        "Give the size that it was trained at with --size."
    )


def convert_program(program: torch.export.ExportedProgram) -> onnx.ModelProto:
    return _convert(program, ())


def _convert(network: Any, example: tuple[torch.Tensor, ...], **options: Any) -> onnx.ModelProto:
    # The exporter remarks on torch's own internals, which no user can act on.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            converted = torch.onnx.export(network, example, dynamo=True, verbose=False, **options)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ModelError(f"torch.onnx.export cannot convert the network: {cause}") from None
    assert converted is not None
    model: onnx.ModelProto = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this computer in them.
    return model
