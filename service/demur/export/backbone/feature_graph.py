"""Build the graph that a bundle serves, and prove that it computes what the network does."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from demur.bundle.contents import AnyBundle
from demur.errors import ModelError
from demur.graph.editing import Nodes, cut
from demur.graph.head import Head
from demur.graph.inner_layers import InnerLayer
from demur.graph.inputs import network_input, quantises_dynamically, with_free_batch
from demur.graph.taps import find_taps
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels
from demur.runtime.backbone import TAPS, THUMBNAIL, Backbone, InnerOutputs, Layout
from demur.runtime.engine import Engine
from demur.runtime.features import FeatureExtractor
from demur.runtime.session import Outputs, Session
from demur.system.spelling import option

HEAD_INPUT = "demur/head_input"
"""The tensor that holds the features alone."""
_TOLERANCE = 0.01
"""The largest difference of two logits that counts as rounding, over the logits' range."""

log = logging.getLogger("demur")


@dataclass(frozen=True)
class FeatureGraph:
    """A backbone, with how to feed it and how to read it."""

    graph: bytes
    preprocessing: Preprocessing
    layout: Layout

    @classmethod
    def of(cls, bundle: AnyBundle) -> Self:
        """Return a bundle's backbone."""
        return cls(bundle.graph, bundle.manifest.input, bundle.manifest.layout)

    def extractor(self, device: torch.device) -> FeatureExtractor:
        """Load the graph, ready to run over sets of images."""
        backbone = Backbone(self.graph, self.layout, Engine(device))
        return FeatureExtractor(self.preprocessing, backbone)


def add_backbone_outputs(
    nodes: Nodes, model: onnx.ModelProto, batch: Pixels, head: Head, inner: list[InnerLayer]
) -> Layout:
    """Add the nodes that compute a `BackboneOutput`, and return how to read them.

    Args:
        nodes: Where the new nodes go.
        model: A network that takes pixels.
        batch: Any images that it can run on.
        head: Its last layer, which says where the features are.
        inner: The uncertain layers before that one.
    """
    pixels, *hidden = find_taps(model, [part.tensor for part in head.features], batch)
    by_channel = nodes.constant([0, pixels.shape[0], -1], np.int64)
    nodes.add("Reshape", pixels.pooled(nodes), by_channel, output=THUMBNAIL)
    inner_outputs = [InnerOutputs(*layer.input_and_slopes(nodes)) for layer in inner]

    parts = [part.matrix(nodes) for part in head.features]
    features = parts[0] if len(parts) == 1 else nodes.add("Concat", *parts, axis=1)
    nodes.add("Cast", features, to=onnx.TensorProto.FLOAT, output=HEAD_INPUT)
    pooled = [tap.pooled(nodes) for tap in hidden]
    nodes.add("Concat", *pooled, HEAD_INPUT, axis=1, output=TAPS)
    feature_width = head.weights.shape[1] - 1
    return Layout((*(tap.width for tap in hidden), feature_width), tuple(inner_outputs))


def checked_graph(
    model: onnx.ModelProto,
    batch: Pixels,
    outputs: list[str],
    nodes: Nodes,
    check: Callable[[Outputs], None],
) -> bytes:
    """Return the graph that gives some outputs, with a free batch size if it can have one.

    Args:
        model: A network that takes pixels.
        batch: Some images to try it on.
        outputs: The names of the tensors to give.
        nodes: The nodes that were added to compute them.
        check: Raises ModelError if the outputs for `batch` are not the network's.
    """

    def serialised(candidate: onnx.ModelProto) -> bytes:
        graph: bytes = cut(candidate, outputs, nodes.made).SerializeToString()
        session = Session(graph)
        together = session.run(batch)
        check(together)
        alone = session.run(batch[:1])
        check_equal(alone[TAPS], together[TAPS][:1], "the same with another batch size")
        return graph

    if quantises_dynamically(model):
        log.warning("The network is quantised dynamically, so batching will not speed it up.")
    elif network_input(model).batch is not None:
        with suppress(ModelError):
            return serialised(with_free_batch(model))
        log.warning("The network's batch size is fixed, so batching will not speed it up.")
    return serialised(model)


def check_equal(found: NDArray[Any], expected: NDArray[Any], what: str) -> None:
    """Raise ModelError unless an edited network's outputs are the original's, up to rounding."""
    if not np.isfinite(expected).all():
        raise ModelError(
            "The network's output is not a number: "
            f"check {option('scale')}, {option('mean')} and {option('std')}."
        )
    gap = np.inf
    if found.size == expected.size:
        gap = np.abs(found.ravel() - expected.ravel()).max()
    if not gap <= _TOLERANCE * np.ptp(expected) + 1e-5:
        raise ModelError(
            f"The network and {what} disagree, by {gap:.3g}. Export it in evaluation mode, "
            "with one row of outputs an image."
        )
