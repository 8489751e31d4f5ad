"""Split a classifier into a backbone and its last layers."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from demur.datasets.example import Example
from demur.errors import ModelError
from demur.export.backbone.feature_graph import (
    FeatureGraph,
    add_backbone_outputs,
    check_equal,
    checked_graph,
)
from demur.export.backbone.preparation import prepare_network
from demur.export.backbone.preprocessing import for_new_head
from demur.export.sources.source import Source
from demur.graph.affine import Features
from demur.graph.decisions import with_scores_as_outputs
from demur.graph.dequantisation import with_float_last_layers
from demur.graph.editing import Nodes, probe
from demur.graph.head import Head, find_head, sigmoid_after
from demur.graph.inner_layers import find_inner_layers
from demur.graph.last_layers import without_last_layers
from demur.graph.wiring import node_title, output_names
from demur.runtime.session import Outputs
from demur.system.spelling import option

log = logging.getLogger("demur")


@dataclass(frozen=True)
class SplitNetwork:
    """A trained classifier in two parts."""

    backbone: FeatureGraph
    weights: list[NDArray[np.float32]]
    """Of the uncertain layers, from the last back."""
    stated: frozenset[str]
    """The fields of the preprocessing that whoever trained the weights gave."""
    has_one_logit: bool
    """Whether its two classes stand for a single logit, which rises with the second."""


def split_network(
    source: Source,
    examples: list[Example],
    options: dict[str, Any],
    layers: int = 1,
    passes: bool = False,
) -> SplitNetwork:
    """Take a classifier's last layers off it, and prove that the two parts give its logits.

    Args:
        source: The network as it was opened.
        examples: The user's images, a few of which try it.
        options: The preprocessing options that the user gave.
        layers: How many of the last layers are uncertain.
        passes: Whether it must be ready for MC dropout and ADF.

    Raises:
        ModelError: It has no such layers, or does not give each image one class.
    """
    if source.output == "features":
        raise ModelError(
            "The network is a backbone: it gives features, and has no layer that gives class "
            f"scores. Fit one to your classes with {option('new_head', True)}."
        )
    network = prepare_network(source, examples, options, passes)
    batch = network.batch
    model = with_float_last_layers(with_scores_as_outputs(network.model), batch)
    head = find_head(model, batch, gives_logits=source.output == "logits")
    _check_one_class_an_image(source, model, head)
    if head.stands_in_for is not None:
        log.warning(
            "The logits come through %s, not straight from a linear layer, so an identity layer on "
            "them stands in for the last one.",
            node_title(head.stands_in_for),
        )
    (logits,) = probe(model, [head.logits], batch)
    inner = find_inner_layers(model, head, layers - 1, batch)
    nodes = Nodes("outputs")
    layout = add_backbone_outputs(nodes, model, batch, head, inner)

    def check(outputs: Outputs) -> None:
        features = layout.read(outputs).features.numpy()
        rebuilt = features @ head.weights[:, :-1].T + head.weights[:, -1]
        check_equal(rebuilt, logits, "its features and last layer")

    graph = checked_graph(model, batch, layout.output_names, nodes, check)
    weights = [_row_for_each_class(head), *(layer.weights for layer in inner)]
    backbone = FeatureGraph(graph, network.preprocessing, layout)
    return SplitNetwork(backbone, weights, network.stated, has_one_logit=len(head.weights) == 1)


def headless_network(
    source: Source, examples: list[Example], options: dict[str, Any], passes: bool = False
) -> FeatureGraph:
    """Return a network without any last layers that it has, for a new head to read.

    The arguments are those of `split_network`.
    """
    network = prepare_network(for_new_head(source, options), examples, options, passes)
    batch = network.batch
    model = with_scores_as_outputs(network.model)
    if source.output == "features":
        features = output_names(model)[0]
    else:
        classes = len(source.names) if source.names else None
        model, features = without_last_layers(model, batch, classes)
    (expected,) = probe(model, [features], batch)
    no_rows = np.zeros((0, expected[0].size + 1), np.float32)
    no_head = Head((Features(features),), features, no_rows)
    nodes = Nodes("outputs")
    layout = add_backbone_outputs(nodes, model, batch, no_head, [])

    def check(outputs: Outputs) -> None:
        check_equal(layout.read(outputs).features.numpy(), expected, "its graph with features")

    graph = checked_graph(model, batch, layout.output_names, nodes, check)
    return FeatureGraph(graph, network.preprocessing, layout)


def _check_one_class_an_image(source: Source, model: onnx.ModelProto, head: Head) -> None:
    """A softmax would make a sure answer of outputs that all say no, or that are measurements."""
    if source.problem_type == "regression":
        raise ModelError(
            "The network's problem_type is regression, so its outputs are not class scores. Export "
            f"it with {option('task', 'regression')}, or use it as a backbone with "
            f"{option('new_head')}."
        )
    if len(head.weights) == 1:
        return
    sigmoid = sigmoid_after(model, head)
    if sigmoid is not None:
        cause = f"its {len(head.weights)} logits go through {node_title(sigmoid)}"
    elif source.problem_type == "multi_label_classification":
        cause = "its problem_type is multi_label_classification"
    else:
        return
    raise ModelError(
        f"The network is multi-label ({cause}), and demur gives each image exactly one class. "
        f"Use it as a backbone with {option('new_head')}, on images that have one class each."
    )


def _row_for_each_class(head: Head) -> NDArray[np.float32]:
    """A single logit z stands for two classes, whose logits −z/2 and z/2 give the same odds."""
    if len(head.weights) > 1:
        return head.weights
    return np.concatenate([-head.weights / 2, head.weights / 2])
