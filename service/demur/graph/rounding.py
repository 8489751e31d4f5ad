"""Prepare a float graph's weights, so that 8 bits lose less of what it computes.

Each edit leaves the graph in float32, and computing almost what it did. onnxruntime's quantiser
then finds weights that lie on its grid already, and inputs whose channels have like ranges.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from demur.graph.editing import cut
from demur.graph.wiring import attributes_of
from demur.runtime.session import Session

Floats = NDArray[np.float32]

_WEIGHT_LEVELS = 127
_INPUT_LEVELS = 255
_ROWS_PER_IMAGE = 8
_SMALLEST = 1e-5


@dataclass(frozen=True)
class Inputs:
    """What a layer read from some images, for each of its C input channels."""

    lowest: Floats
    highest: Floats
    mean: Floats
    sample: Floats
    """[rows, C]: what it read at a few places of each image."""

    @classmethod
    def of_image(cls, rows: Floats) -> Self:
        """Summarise what was read at every place of one image, [places, C]."""
        step = max(1, len(rows) // _ROWS_PER_IMAGE)
        return cls(rows.min(0), rows.max(0), rows.mean(0), rows[::step].copy())

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """Return the summary of several images."""
        return cls(
            lowest=np.min([part.lowest for part in parts], axis=0),
            highest=np.max([part.highest for part in parts], axis=0),
            mean=np.mean([part.mean for part in parts], axis=0),
            sample=np.concatenate([part.sample for part in parts]),
        )


@dataclass(frozen=True)
class Layer:
    """A convolution or a product, with weights that no other node reads."""

    node: NodeProto
    weights: TensorProto
    inputs: Inputs


def measure_layers(model: ModelProto, operator: str, images: NDArray[np.uint8]) -> list[Layer]:
    """Return the network's own `Conv` or `MatMul` layers, with what each reads from some images."""
    weights = _unshared_weights(model)
    nodes = [
        node
        for node in model.graph.node
        if node.op_type == operator and node.input[1] in weights and not is_added(node)
    ]
    if not nodes:
        return []
    names = sorted({node.input[0] for node in nodes})
    session = Session(cut(model, names).SerializeToString())
    channel_axis = 1 if operator == "Conv" else -1

    parts: dict[str, list[Inputs]] = {name: [] for name in names}
    for image in images:
        for name, values in session.run(image[None]).items():
            values = np.moveaxis(values, channel_axis, -1)
            parts[name].append(Inputs.of_image(values.reshape(-1, values.shape[-1])))
    inputs = {name: Inputs.joined(parts[name]) for name in names}
    return [Layer(node, weights[node.input[1]], inputs[node.input[0]]) for node in nodes]


def is_added(node: NodeProto) -> bool:
    """Return whether demur added a node, to scale the pixels or to pool a tap."""
    return node.name.startswith("demur/")


def round_convolution(model: ModelProto, layer: Layer) -> None:
    """Put a convolution's weights on the grid, in place, so that its average output stays.

    Features are averages over the image, in which noise cancels and a steady shift does not. So
    each kernel's rounding errors are made to cancel (Guo et al. 2022), and the bias takes up the
    shift that is left (Nagel et al. 2019).
    """
    exact = numpy_helper.to_array(layer.weights)
    kernels = exact.reshape(*exact.shape[:2], -1)
    step = np.abs(kernels).max((1, 2), keepdims=True) / _WEIGHT_LEVELS
    step[step == 0] = 1
    rounded = _round_keeping_sums(kernels / step) * step
    _set_values(layer.weights, rounded.reshape(exact.shape))

    groups = attributes_of(layer.node).get("group", 1)
    means = layer.inputs.mean.reshape(groups, -1).repeat(len(exact) // groups, axis=0)
    shift = ((kernels - rounded).sum(2) * means).sum(1)
    bias = _unshared_weights(model).get(layer.node.input[-1])
    if bias is not None and bias.name != layer.weights.name:
        _set_values(bias, numpy_helper.to_array(bias) + shift)


def channel_scales(layers: list[Layer]) -> Floats:
    """Return what to divide each channel by, of a tensor that these products all read.

    A few channels of a transformer are far larger than the rest, and would take all of the bits.
    Half of that imbalance moves into the weights (Xiao et al. 2023).
    """
    inputs = layers[0].inputs
    matrices = [numpy_helper.to_array(layer.weights) for layer in layers]
    largest_input = np.maximum(-inputs.lowest, inputs.highest).clip(min=_SMALLEST)
    largest_weight = np.abs(np.concatenate(matrices, axis=1)).max(1).clip(min=_SMALLEST)
    return np.asarray(np.sqrt(largest_input / largest_weight), np.float32)


def product_error(layer: Layer, scales: Floats) -> float:
    """Return how far 8 bits move a product's rows on average, as a share of their length."""
    inputs = layer.inputs
    weights = numpy_helper.to_array(layer.weights) * scales[:, None]
    rows = inputs.sample / scales
    spread = max(0, (inputs.highest / scales).max()) - min(0, (inputs.lowest / scales).min())
    rounded_rows = _on_grid(rows, spread / _INPUT_LEVELS)
    rounded_weights = _on_grid(weights, np.abs(weights).max(0) / _WEIGHT_LEVELS)

    exact = rows @ weights
    errors = np.linalg.norm(rounded_rows @ rounded_weights - exact, axis=1)
    return float(np.mean(errors / np.linalg.norm(exact, axis=1).clip(min=_SMALLEST)))


def rescale_products(model: ModelProto, layers: list[Layer], scales: Floats) -> None:
    """Divide the tensor that some products read by its scales, and multiply their weights."""
    source = layers[0].node.input[0]
    scaled = f"demur/scaled/{source}"
    gains = numpy_helper.from_array(1 / scales, f"demur/gains/{source}")
    model.graph.initializer.append(gains)
    for layer in layers:
        layer.node.input[0] = scaled
        _set_values(layer.weights, numpy_helper.to_array(layer.weights) * scales[:, None])
    model.graph.node.add(op_type="Mul", name=scaled, input=[source, gains.name], output=[scaled])


def _round_keeping_sums(values: Floats) -> Floats:
    """Round to whole numbers, so that each sum along the last axis is the nearest to the true one.

    Of those that must go the other way, the ones that were nearest to doing so are taken.
    """
    rounded = values.round()
    errors = values - rounded
    missing = errors.sum(-1, keepdims=True).round()
    direction = np.sign(missing)
    ranks = np.argsort(np.argsort(-errors * direction, axis=-1), axis=-1)
    rounded += direction * (ranks < np.abs(missing))
    return rounded.clip(-_WEIGHT_LEVELS, _WEIGHT_LEVELS)


def _on_grid(values: Floats, step: Floats | float) -> Floats:
    step = np.maximum(step, np.finfo(np.float32).tiny)
    return np.asarray((values / step).round() * step)


def _unshared_weights(model: ModelProto) -> dict[str, TensorProto]:
    readers = Counter(name for node in model.graph.node for name in node.input)
    return {
        tensor.name: tensor
        for tensor in model.graph.initializer
        if readers[tensor.name] == 1 and tensor.data_type == TensorProto.FLOAT
    }


def _set_values(tensor: TensorProto, values: Floats) -> None:
    tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))
