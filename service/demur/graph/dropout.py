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
from demur.graph.editing import (
    Nodes,
    addition,
    attributes_of,
    cut,
    inputs_of,
    node_title,
    shapes_of,
    varying_tensors,
)
from demur.graph.inputs import PIXELS, network_input
from demur.graph.symbols import Symbol

MASKS, PASSES = "demur/masks", "demur/passes"
_CHANNEL_AXES = {"Conv": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": -1}
_DEFAULT_SHARE, _FEWEST_LAYERS = 0.25, 2


@dataclass(frozen=True)
class Dropout:
    addition: ModelProto
    layers: int
    channels: int
    """The width of the masks."""
    largest: int
    """The most values that one pass of one image has in any tensor."""


def with_dropout(
    model: ModelProto, target: str, image: NDArray[np.uint8], layers: int | None, head: bool
) -> Dropout:
    """Mask the inputs of the last `layers` layers. With `head`, one more layer reads `target`."""
    network = cut(model, [target])
    builder = _Builder(network, image)
    sites = builder.sites() | ({target: 1} if head else {})
    if not sites:
        raise ModelError("MC dropout needs a network of at least two layers with fixed weights.")
    count = layers or max(_FEWEST_LAYERS, math.ceil(_DEFAULT_SHARE * len(sites)))
    return builder.build(dict(list(sites.items())[-count:]), target)


class _Builder:
    def __init__(self, network: ModelProto, image: NDArray[np.uint8]) -> None:
        self._network = network
        self._varying = varying_tensors(network)
        self._producers = {name: node for node in network.graph.node for name in node.output}
        self._fixed = network_input(network).batch
        self._batch = self._fixed or 2
        names = sorted(self._varying)
        self._shapes, larger = (
            shapes_of(network, names, np.array([image] * (self._fixed or size))) for size in (2, 3)
        )
        self._batch_axes = {
            name: int(np.argmax([*np.not_equal(shape, larger[name]), False]))
            for name, shape in self._shapes.items()
        }
        self._nodes = Nodes("dropout")
        self._masks = Symbol(MASKS, self._nodes)
        self._channels = 0
        self._per_pass: dict[str, str] = {}

    def sites(self) -> dict[str, int]:
        """Each tensor that a layer with fixed weights reads, in order, and its channel axis."""
        hidden: set[str] = set()
        sites = {}
        for node in self._network.graph.node:
            if self._is_layer(node) and (source := node.input[0]) in hidden:
                shape, axis = self._shapes[source], self._batch_axes[source]
                channel = _CHANNEL_AXES[node.op_type] % len(shape)
                # Where the batch is folded into another axis, a row has no one pass.
                if shape[axis] == self._batch and axis != channel:
                    sites[source] = channel
            if self._is_layer(node) or not hidden.isdisjoint(node.input):
                hidden.update(self._varying.intersection(node.output))
        return sites

    def build(self, sites: dict[str, int], target: str) -> Dropout:
        masked: dict[str, str] = {}
        affected: set[str] = set()
        for node in self._network.graph.node:
            dropped = self._is_layer(node) and node.input[0] in sites
            if dropped or (node.output[0] in self._varying and affected & set(inputs_of(node))):
                inputs = list(map(self._for_each_pass, node.input))
                if dropped:
                    source = node.input[0]
                    inputs[0] = masked[source] = masked.get(source) or self._masked(source, sites)
                self._repeat(node, inputs)
                affected.update(node.output)
        last = self._masked(target, sites) if target in sites else self._for_each_pass(target)
        self._nodes.add("Cast", last, to=TensorProto.FLOAT, output=PASSES)
        masks = helper.make_tensor_value_info(MASKS, TensorProto.FLOAT, ["rows", self._channels])
        largest = max(math.prod(self._shapes[name]) for name in affected | sites.keys())
        return Dropout(
            addition(self._nodes.made, [masks], [PASSES]),
            len(sites),
            self._channels,
            largest // self._batch,
        )

    def _is_layer(self, node: NodeProto) -> bool:
        return (
            node.op_type in _CHANNEL_AXES
            and node.input[0] in self._varying
            and self._varying.isdisjoint(node.input[1:])
            and not attributes_of(node).get("transA")
        )

    def _masked(self, name: str, sites: dict[str, int]) -> str:
        shape, start = self._shapes[name], self._channels
        self._channels += shape[sites[name]]
        layout = [1] * len(shape)
        layout[self._batch_axes[name]], layout[sites[name]] = -1, shape[sites[name]]
        mask = self._masks.apply("Slice", [start], [self._channels], [1]).apply("Reshape", layout)
        tensor = Symbol(self._for_each_pass(name), self._nodes)
        return (tensor * mask.apply("CastLike", tensor)).name

    def _for_each_pass(self, name: str) -> str:
        if name in self._per_pass:
            return self._per_pass[name]
        if name in self._varying:
            self._per_pass[name] = name if self._fixed else self._tiled(name)
        elif node := self._producers.get(name):
            # What is worked out from shapes, such as a Reshape's target, must count the passes.
            inputs = list(map(self._for_each_pass, node.input))
            if inputs != list(node.input):
                self._repeat(node, inputs)
        return self._per_pass.setdefault(name, name)

    def _tiled(self, name: str) -> str:
        images = Symbol(PIXELS, self._nodes).apply("Shape", end=1)
        passes = self._masks.apply("Shape", end=1) / images
        along = [int(axis == self._batch_axes[name]) for axis in range(len(self._shapes[name]))]
        return Symbol(name, self._nodes).apply("Tile", (passes - [1]) * along + [1]).name

    def _repeat(self, node: NodeProto, inputs: list[str]) -> None:
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise ModelError(f"MC dropout cannot repeat the {node_title(node)}.")
        self._per_pass.update(zip(node.output, self._nodes.repeat(node, inputs), strict=True))
        self._nodes.made[-1].doc_string = node.name or node.output[0]  # For messages.
