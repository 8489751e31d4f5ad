"""Add MC dropout to a graph: T passes through its last layers, side by side on the batch axis.

The masks are an input with a row for each pass of each image, in the order [T, B]. A mask drops
whole channels. Whatever no mask affects is computed once, and tiled where the passes need it.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper

from demur.errors import ModelError
from demur.graph.editing import Nodes, addition, cut, shapes_of
from demur.graph.inputs import PIXELS, network_input
from demur.graph.symbols import Symbol
from demur.graph.wiring import attributes_of, inputs_of, node_title, producers_of, varying_tensors
from demur.runtime.mc_dropout import PASSES
from demur.system.spelling import option

MASKS = "demur/masks"

_CHANNEL_AXES = {"Conv": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": -1}
"""The axis of its input along which each kind of layer finds the channels."""
_DEFAULT_SHARE_OF_LAYERS = 0.25
_FEWEST_DEFAULT_LAYERS = 2


@dataclass(frozen=True)
class DropoutAddition:
    """The addition to a graph that computes `PASSES` from `MASKS`, and its sizes."""

    addition: ModelProto
    layers: int
    """The number of tensors that are masked."""
    channels: int
    """The width of the masks."""
    largest: int
    """The most values that one pass of one image has in any tensor."""


def dropout_addition(
    model: ModelProto, target: str, image: NDArray[np.uint8], layers: int | None, head: bool
) -> DropoutAddition:
    """Build the addition that masks the inputs of the network's last layers.

    Args:
        model: A network that takes pixels.
        target: The tensor that each pass computes.
        image: Any one image that the network can run on.
        layers: The number of layers to mask. By default it is a quarter of them, and at least two.
        head: Whether one more layer, outside the graph, reads `target`.

    Raises:
        ModelError: If there is no layer to mask, or a node after a mask cannot be repeated.
    """
    network = _Network(cut(model, [target]), image)
    channel_axes = network.maskable_tensors()
    if head:
        channel_axes[target] = 1
    if not channel_axes:
        raise ModelError(
            "MC dropout needs a network of at least two layers with fixed weights: give one that "
            "has a hidden layer."
        )

    if not layers:
        share = math.ceil(_DEFAULT_SHARE_OF_LAYERS * len(channel_axes))
        layers = max(_FEWEST_DEFAULT_LAYERS, share)
    last_tensors = list(channel_axes)[-layers:]
    builder = _PassBuilder(network, {name: channel_axes[name] for name in last_tensors})
    return builder.build(target)


class _Network:
    """A network, with the shape and the batch axis of each tensor that depends on the image."""

    def __init__(self, model: ModelProto, image: NDArray[np.uint8]) -> None:
        self.nodes = model.graph.node
        self.producers = producers_of(model)
        self.varying = varying_tensors(model)
        self.fixed_batch = network_input(model).batch
        self.batch_size = self.fixed_batch or 2
        """The number of images that `shapes` were measured with."""

        names = sorted(self.varying)
        self.shapes = shapes_of(model, names, np.array([image] * self.batch_size))
        larger_batch = np.array([image] * (self.fixed_batch or self.batch_size + 1))
        larger_shapes = shapes_of(model, names, larger_batch)
        self.batch_axes = {
            name: _batch_axis(self.shapes[name], larger_shapes[name]) for name in names
        }

    def is_layer(self, node: NodeProto) -> bool:
        """Return whether the node applies fixed weights to the channels of its first input."""
        return (
            node.op_type in _CHANNEL_AXES
            and node.input[0] in self.varying
            and self.varying.isdisjoint(node.input[1:])
            and not attributes_of(node).get("transA")
        )

    def maskable_tensors(self) -> dict[str, int]:
        """Return each hidden tensor that a layer reads, in order, with its channel axis."""
        hidden: set[str] = set()
        channel_axes = {}
        for node in self.nodes:
            is_layer = self.is_layer(node)
            if is_layer and node.input[0] in hidden:
                source = node.input[0]
                shape = self.shapes[source]
                batch_axis = self.batch_axes[source]
                channel_axis = _CHANNEL_AXES[node.op_type] % len(shape)
                # Where the batch is folded into another axis, a row belongs to no one pass.
                if shape[batch_axis] == self.batch_size and batch_axis != channel_axis:
                    channel_axes[source] = channel_axis
            if is_layer or not hidden.isdisjoint(node.input):
                hidden.update(self.varying.intersection(node.output))
        return channel_axes


def _batch_axis(shape: tuple[int, ...], larger_shape: tuple[int, ...]) -> int:
    """Return the first axis that grows with the batch, or 0 if none does."""
    for axis, length in enumerate(shape):
        if length != larger_shape[axis]:
            return axis
    return 0


class _PassBuilder:
    """Copies the nodes that the masks affect, so that they compute every pass."""

    def __init__(self, network: _Network, channel_axes: dict[str, int]) -> None:
        self._network = network
        self._channel_axes = channel_axes
        self._nodes = Nodes("dropout")
        self._masks = Symbol(MASKS, self._nodes)
        self._mask_width = 0
        self._per_pass_names: dict[str, str] = {}
        self._masked_names: dict[str, str] = {}

    def build(self, target: str) -> DropoutAddition:
        """Return the addition whose output is `target` for every pass."""
        affected = self._repeat_affected_nodes()
        target_is_masked = target in self._channel_axes
        passes = self._add_mask(target) if target_is_masked else self._per_pass(target)
        self._nodes.add("Cast", passes, to=TensorProto.FLOAT, output=PASSES)

        masks = helper.make_tensor_value_info(MASKS, TensorProto.FLOAT, ["rows", self._mask_width])
        repeated = affected | self._channel_axes.keys()
        largest = max(math.prod(self._network.shapes[name]) for name in repeated)
        return DropoutAddition(
            addition=addition(self._nodes.made, [masks], [PASSES]),
            layers=len(self._channel_axes),
            channels=self._mask_width,
            largest=largest // self._network.batch_size,
        )

    def _repeat_affected_nodes(self) -> set[str]:
        """Copy each masked layer and all that follows from one, and return their outputs."""
        network = self._network
        affected: set[str] = set()
        for node in network.nodes:
            is_masked = network.is_layer(node) and node.input[0] in self._channel_axes
            varies = node.output[0] in network.varying
            follows_a_mask = varies and not affected.isdisjoint(inputs_of(node))
            if not (is_masked or follows_a_mask):
                continue
            inputs = [self._per_pass(name) for name in node.input]
            if is_masked:
                inputs[0] = self._masked(node.input[0])
            self._repeat(node, inputs)
            affected.update(node.output)
        return affected

    def _masked(self, name: str) -> str:
        """Return the tensor after dropout. Layers that read the same tensor share its mask."""
        if name not in self._masked_names:
            self._masked_names[name] = self._add_mask(name)
        return self._masked_names[name]

    def _add_mask(self, name: str) -> str:
        """Multiply the tensor's channels by the next columns of the masks."""
        shape = self._network.shapes[name]
        channel_axis = self._channel_axes[name]
        channels = shape[channel_axis]
        start = self._mask_width
        self._mask_width += channels

        mask_shape = [1] * len(shape)
        mask_shape[self._network.batch_axes[name]] = -1
        mask_shape[channel_axis] = channels
        columns = self._masks.apply("Slice", [start], [start + channels], [1])
        mask = columns.apply("Reshape", mask_shape)

        tensor = Symbol(self._per_pass(name), self._nodes)
        masked = tensor * mask.apply("CastLike", tensor)
        return masked.name

    def _per_pass(self, name: str) -> str:
        """Return the form of a tensor that serves every pass, adding nodes for it if need be."""
        if name in self._per_pass_names:
            return self._per_pass_names[name]

        if name in self._network.varying:
            # A fixed batch has no room for several passes, so they run one at a time.
            if not self._network.fixed_batch:
                self._per_pass_names[name] = self._tiled(name)
        elif name in self._network.producers:
            # What is worked out from shapes, such as a Reshape's target, must count the passes.
            node = self._network.producers[name]
            inputs = [self._per_pass(source) for source in node.input]
            if inputs != list(node.input):
                self._repeat(node, inputs)
        return self._per_pass_names.setdefault(name, name)

    def _tiled(self, name: str) -> str:
        """Repeat the tensor along its batch axis, once for each pass."""
        images = Symbol(PIXELS, self._nodes).apply("Shape", end=1)
        passes = self._masks.apply("Shape", end=1) / images
        batch_axis_only = [0] * len(self._network.shapes[name])
        batch_axis_only[self._network.batch_axes[name]] = 1
        repeats = (passes - [1]) * batch_axis_only + [1]
        return Symbol(name, self._nodes).apply("Tile", repeats).name

    def _repeat(self, node: NodeProto, inputs: list[str]) -> None:
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        if has_subgraph:
            raise ModelError(
                f"MC dropout cannot repeat the {node_title(node)}. Keep to the layers after it "
                f"with a smaller {option('dropout_layers')}, or export the network without it."
            )
        outputs = self._nodes.repeat(node, inputs)
        self._per_pass_names.update(zip(node.output, outputs, strict=True))
        # Messages call the copy by its original's name.
        self._nodes.made[-1].doc_string = node.name or node.output[0]
