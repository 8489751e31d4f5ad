"""A regression network's graph: its whole output, and features that say what is familiar."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from demur.errors import ModelError
from demur.export.backbone.feature_graph import (
    FeatureGraph,
    add_backbone_outputs,
    check_equal,
    checked_graph,
)
from demur.export.backbone.preparation import PreparedNetwork
from demur.graph.affine import Features
from demur.graph.editing import Nodes, cut, probe, shapes_of
from demur.graph.head import Head, find_head
from demur.graph.operators import LINEAR_OPERATORS
from demur.graph.wiring import varying_tensors
from demur.images.sources import Pixels
from demur.runtime.backbone import OUTPUT
from demur.runtime.session import Outputs
from demur.system.spelling import option

_MAX_CHANNELS_LAST = 4

log = logging.getLogger("demur")


@dataclass(frozen=True)
class RegressionNetwork:
    """A whole network, whose graph gives `OUTPUT` beside a backbone's outputs."""

    backbone: FeatureGraph
    shape: list[int]
    """[outputs], or [channels, height, width]."""
    prior_precision: float | None
    """Of the last layer's weights, if a scalar or a vector comes straight from a linear one."""


def regression_network(network: PreparedNetwork) -> RegressionNetwork:
    """Add to a network the outputs that say what is familiar, and give its own a usual shape.

    Raises:
        ModelError: Its output is neither a vector nor a map for each image.
    """
    batch = network.batch
    answer, *others = [output.name for output in network.model.graph.output]
    if others:
        log.warning("Of the outputs %s, %r is taken as the answer.", [answer, *others], answer)
    model = cut(network.model, [answer])
    (expected,) = probe(model, [answer], batch)
    if not isinstance(expected, np.ndarray) or not np.issubdtype(expected.dtype, np.number):
        raise ModelError(
            f"The output {answer!r} holds labels, not numbers, so the network is a classifier: "
            f"leave out {option('task')}."
        )

    nodes = Nodes("outputs")
    if expected.ndim == 4 and expected.shape[3] <= _MAX_CHANNELS_LAST < expected.shape[1]:
        answer = nodes.add("Transpose", answer, perm=[0, 3, 1, 2])
        expected = expected.transpose(0, 3, 1, 2)
    shape = _output_shape(expected.shape, len(batch))
    shaped = nodes.add("Reshape", answer, nodes.constant([-1, *shape], np.int64))
    nodes.add("Cast", shaped, to=onnx.TensorProto.FLOAT, output=OUTPUT)

    last_layer = _linear_last_layer(model, batch, expected) if len(shape) == 1 else None
    layout = add_backbone_outputs(nodes, model, batch, last_layer or _bottleneck(model, batch), [])

    def check(outputs: Outputs) -> None:
        check_equal(outputs[OUTPUT], expected, "its graph with features")

    graph = checked_graph(network.model, batch, [*layout.output_names, OUTPUT], nodes, check)
    prior_precision = None
    if last_layer is not None:
        # A prior as wide as the trained weights are, since outputs may be in any unit.
        prior_precision = 1 / max(1e-20, float(np.mean(last_layer.weights**2)))
    backbone = FeatureGraph(graph, network.preprocessing, layout)
    return RegressionNetwork(backbone, shape, prior_precision)


def features_alone(backbone: FeatureGraph) -> FeatureGraph:
    """Return a regression's graph without the output itself, which may be costly."""
    model = cut(onnx.load_from_string(backbone.graph), backbone.layout.output_names)
    return replace(backbone, graph=model.SerializeToString())


def _output_shape(batch_shape: tuple[int, ...], images: int) -> list[int]:
    lengths = [length for length in batch_shape[1:] if length > 1]
    if batch_shape[0] != images or len(lengths) > 3:
        raise ModelError(
            f"The output is shaped {batch_shape}: not a vector or a map an image. Export the "
            "network with one row of outputs an image."
        )
    has_one_channel = len(lengths) in (0, 2)
    return [1, *lengths] if has_one_channel else lengths


def _linear_last_layer(model: onnx.ModelProto, batch: Pixels, outputs: NDArray[Any]) -> Head | None:
    try:
        head = find_head(model, batch)
    except ModelError:
        return None
    (logits,) = probe(model, [head.logits], batch)
    if logits.size == outputs.size and np.allclose(logits.ravel(), outputs.ravel(), atol=1e-6):
        return head
    return None


def _bottleneck(model: onnx.ModelProto, batch: Pixels) -> Head:
    """Return the last of the layers' inputs that has the fewest places: an encoder's end."""
    varying = varying_tensors(model)
    operators = {*LINEAR_OPERATORS, "ConvTranspose"}
    inputs = [node.input[0] for node in model.graph.node if node.op_type in operators]
    shapes = shapes_of(model, [name for name in inputs if name in varying], batch[:1])
    candidates = [name for name, shape in shapes.items() if len(shape) in (2, 4)]
    if not candidates:
        raise ModelError(
            "The network has no layer that reads a vector or a feature map: give one with "
            "convolutions or fully connected layers."
        )

    source = min(reversed(candidates), key=lambda name: math.prod(shapes[name][2:]))
    _, channels, *places = shapes[source]
    features = Features(source, "map" if places else "none")
    return Head((features,), source, np.zeros((0, channels + 1), np.float32))
