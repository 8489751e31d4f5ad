"""A regression network's graph: its whole output, and features that say what is familiar."""

import logging
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto

from demur.errors import ModelError
from demur.export.backbone.splitting import (
    PreparedNetwork,
    SplitNetwork,
    check_equal,
    feature_graph,
    feature_outputs,
)
from demur.graph.editing import Nodes, cut, probe, shapes_of, varying_tensors
from demur.graph.head import LINEAR_OPERATORS, Head, find_head
from demur.graph.taps import find_taps
from demur.images.preprocessing import Pixels
from demur.runtime.session import Outputs

OUTPUT = "demur/output"
_MOST_CHANNELS_LAST = 4

log = logging.getLogger("demur")


@dataclass(frozen=True)
class RegressionNetwork:
    extractor: SplitNetwork
    """Its graph has `OUTPUT` as a third output."""
    shape: list[int]
    """[outputs], or [channels, height, width]."""
    prior_precision: float | None
    """Of the last layer's weights, if a scalar or a vector comes straight from a linear one."""


def regression_network(network: PreparedNetwork) -> RegressionNetwork:
    model, batch = network.model, network.batch
    names = [output.name for output in model.graph.output]
    if len(names) > 1:
        log.warning("Of the outputs %s, %r is taken as the answer.", names, names[0])
    model = cut(model, names[:1])
    (expected,) = probe(model, names[:1], batch)
    nodes, output = Nodes("outputs"), names[0]
    if expected.ndim == 4 and expected.shape[3] <= _MOST_CHANNELS_LAST < expected.shape[1]:
        output = nodes.add("Transpose", output, perm=[0, 3, 1, 2])
        expected = expected.transpose(0, 3, 1, 2)
    lengths = [length for length in expected.shape[1:] if length > 1]
    if len(expected) != len(batch) or len(lengths) > 3:
        raise ModelError(f"The output is shaped {expected.shape}: not a vector or a map an image.")
    shape = [1, *lengths] if len(lengths) in (0, 2) else lengths
    shaped = nodes.add("Reshape", output, nodes.constant([-1, *shape], np.int64))
    nodes.add("Cast", shaped, to=TensorProto.FLOAT, output=OUTPUT)

    head = _last_layer(model, batch, expected) if len(shape) == 1 else None
    features = head or _narrowest(model, batch)
    pixels, *hidden = find_taps(model, features.source, batch)

    def check(outputs: Outputs) -> None:
        check_equal(outputs[2], expected, "its graph with features")

    ends = [*feature_outputs(nodes, features, pixels, hidden, []), OUTPUT]
    graph = feature_graph(network, ends, nodes, check)
    widths, width = [tap.width for tap in hidden], features.weights.shape[1] - 1
    # A prior as wide as the trained weights are, since outputs may be in any unit.
    prior = 1 / max(1e-20, float(np.mean(head.weights**2))) if head else None
    return RegressionNetwork(
        SplitNetwork(graph, network.preprocessing, widths, width, []), shape, prior
    )


def _last_layer(model: ModelProto, batch: Pixels, outputs: np.ndarray) -> Head | None:
    try:
        head = find_head(model, batch)
    except ModelError:
        return None
    (logits,) = probe(model, [head.logits], batch)
    linear = logits.size == outputs.size and np.allclose(logits.ravel(), outputs.ravel(), atol=1e-6)
    return head if linear else None


def _narrowest(model: ModelProto, batch: Pixels) -> Head:
    """The last of the layers' inputs that has the fewest places: an encoder's end."""
    varying = varying_tensors(model)
    layers = [n for n in model.graph.node if n.op_type in {*LINEAR_OPERATORS, "ConvTranspose"}]
    shapes = shapes_of(model, [n.input[0] for n in layers if n.input[0] in varying], batch[:1])
    maps = {name: shape for name, shape in shapes.items() if len(shape) in (2, 4)}
    if not maps:
        raise ModelError("The network has no layer that reads a vector or a feature map.")
    source = min(reversed(maps), key=lambda name: np.prod(maps[name][2:]))
    width = maps[source][1]
    return Head(source, len(maps[source]) == 4, source, np.zeros((0, width + 1), np.float32))
