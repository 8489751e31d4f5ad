"""Convert PyTorch networks to ONNX."""

import copy
import itertools
import logging
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from demur.errors import ModelError
from demur.export.sources.conversion_cache import converted_once
from demur.export.sources.source import check_size
from demur.system.spelling import option

_EXAMPLE_BATCH_SIZE = 2  # A batch of one would be taken for a fixed size.


class _TwoArguments(nn.Module):
    """A wrapper that takes two stacked frames, for a network that takes each as an argument."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, frames: Tensor) -> Any:
        first, second = frames.chunk(2, dim=1)
        return self.network(first, second)


def convert_module(
    module: nn.Module, size: tuple[int, int], channels: Sequence[int], frames: int
) -> tuple[onnx.ModelProto, nn.Module]:
    """Convert a module for the first input shape that it accepts.

    Args:
        module: The network, which is left unchanged.
        size: The height and width of a frame.
        channels: The numbers of channels that a frame may have, in the order to try them.
        frames: How many frames make one input, 1 or 2.

    Returns:
        The graph, and the copy of the module that takes the same input as the graph.

    Raises:
        ModelError: The module accepts none of the shapes, or cannot be converted.
    """
    module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    # With gradients, attention is traced with other strides than it is then converted with.
    module.requires_grad_(False)
    candidates = [module]
    if frames > 1:
        candidates.append(_TwoArguments(module).eval())
    shapes = _input_shapes(size, channels, frames)

    errors = []
    for candidate, shape in itertools.product(candidates, shapes):
        example = torch.zeros(_EXAMPLE_BATCH_SIZE, *shape)
        try:
            with torch.no_grad():
                candidate(example)
        except Exception as error:  # The user's code may raise anything.
            errors.append(error)
            continue
        convert = partial(_export_module, candidate, example)
        return converted_once(candidate, example, convert), candidate
    raise ModelError(
        f"The network does not run on images shaped {shapes[0]} ({errors[0]}). "
        f"Give the size that it was trained at with {option('size')}. If it takes more than an "
        "image, such as a prompt, wrap it in a module that supplies the rest."
    ) from errors[0]


def convert_program(program: torch.export.ExportedProgram) -> onnx.ModelProto:
    """Convert a program that torch.export made, or raise a ModelError."""
    return _export(program, ())


def _input_shapes(
    size: tuple[int, int], channels: Sequence[int], frames: int
) -> list[tuple[int, ...]]:
    """Return the shape of an image, and then of a flattened one, for each number of channels."""
    height, width = size
    shapes: list[tuple[int, ...]] = []
    for count in channels:
        stacked = count * frames
        shapes.append((stacked, height, width))
        shapes.append((stacked * height * width,))
    return shapes


def _export_module(module: nn.Module, example: Tensor) -> onnx.ModelProto:
    free_batch_size = ({0: torch.export.Dim.AUTO},)
    try:
        return _export(module, (example,), free_batch_size)
    except ModelError as error:
        fused: list[Any] = [layer for layer in module.modules() if hasattr(layer, "fused_attn")]
        if not fused or "scaled_dot_product_attention" not in str(error):
            raise
    # The exporter translates fused attention only for four axes. timm's layers have a plain form.
    for layer in fused:
        layer.fused_attn = False
    return _export(module, (example,), free_batch_size)


def _export(
    network: nn.Module | torch.export.ExportedProgram,
    example: tuple[Tensor, ...],
    dynamic_shapes: tuple[Any, ...] | None = None,
    optimise: bool = True,
) -> onnx.ModelProto:
    # The exporter remarks on torch's own internals, which no user can act on.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network,
                example,
                dynamo=True,
                verbose=False,
                dynamic_shapes=dynamic_shapes,
                optimize=optimise,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        first_line = str(cause).strip().splitlines()[0]
        raise ModelError(
            f"torch.onnx.export cannot convert the network: {first_line} Write that step with "
            "plain tensor operations, without a branch on their values, or give an ONNX file."
        ) from error

    assert program is not None
    weights = [value.const_value for value in program.model.graph.initializers.values()]
    check_size(sum(tensor.nbytes for tensor in weights if tensor is not None))
    model: onnx.ModelProto = program.model_proto
    if optimise and _reads_undefined_tensors(model):
        # The exporter's optimiser loses the bounds where one tensor is clamped several times.
        return _export(network, example, dynamic_shapes, optimise=False)
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this computer in them.
    return model


def _reads_undefined_tensors(model: onnx.ModelProto) -> bool:
    graph = model.graph
    defined = {name for node in graph.node for name in node.output}
    defined.update(source.name for source in graph.input)
    defined.update(weights.name for weights in graph.initializer)
    return any(name and name not in defined for node in graph.node for name in node.input)
