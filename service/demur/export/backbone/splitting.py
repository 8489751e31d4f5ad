"""Split a network into a feature graph and a last layer, and prove that nothing changed."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from demur.datasets.example import Example
from demur.errors import ModelError
from demur.export.backbone.preprocessing import (
    as_onnx,
    check_understood,
    for_new_head,
    resolve_preprocessing,
    stated_fields,
    trial_pictures,
)
from demur.export.sources.opening import Source
from demur.graph.editing import Nodes, cut, node_title, probe
from demur.graph.head import Head, find_head, sigmoid_after
from demur.graph.inputs import (
    network_input,
    quantises_dynamically,
    with_batches_of_one,
    with_frames_stacked,
    with_free_batch,
    with_pixel_input,
)
from demur.graph.last_layers import without_last_layers
from demur.graph.layers import InnerLayer, find_inner_layers
from demur.graph.taps import Tap, find_taps
from demur.graph.versions import OLDEST_FOR_PASSES, at_least
from demur.images.preprocessing import Pixels, Preprocessing
from demur.runtime.screening import Geometry
from demur.runtime.session import Outputs, Session

HEAD_INPUT = "demur/head_input"
_TOLERANCE = 0.01
"""The largest difference of two logits that counts as rounding, over the logits' range."""

log = logging.getLogger("demur")


@dataclass(frozen=True)
class SplitNetwork:
    graph: bytes
    preprocessing: Preprocessing
    hidden_widths: list[int]
    width: int
    """Of the features."""
    weights: list[NDArray[np.float32]]
    """Of the uncertain layers, from the last back; none where a new head is to be fitted."""
    stated: frozenset[str] = frozenset()
    """The fields of `preprocessing` that whoever trained the weights gave."""

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.preprocessing, [*self.hidden_widths, self.width])


@dataclass(frozen=True)
class PreparedNetwork:
    """A network with its pixel input, and a few images to try it on."""

    model: onnx.ModelProto
    preprocessing: Preprocessing
    batch: Pixels
    stated: frozenset[str]


def prepare_network(
    source: Source, examples: list[Example], options: dict[str, Any], passes: bool
) -> PreparedNetwork:
    """`options` are `PREPROCESSING_OPTIONS`. `passes` makes it ready for MC dropout and ADF."""
    check_understood(source, options)
    chosen = stated_fields(source.preprocessing, options)
    pictures = trial_pictures(examples, chosen.get("background", Preprocessing.background))
    original, module = as_onnx(source, chosen, pictures)
    if passes:
        original = at_least(original, OLDEST_FOR_PASSES)
    if chosen.get("frames") == 2:
        original = with_frames_stacked(original)
    preprocessing = resolve_preprocessing(original, chosen, pictures)
    batch = np.array(
        [preprocessing.pixels([picture] * preprocessing.frames) for picture in pictures]
    )
    bgr = preprocessing.colour == "bgr"
    model = with_pixel_input(original, preprocessing.shape, *preprocessing.affine, bgr)
    if quantises_dynamically(model) and network_input(model).batch is None:
        model = with_batches_of_one(model)
    if module is not None:
        names = [model.graph.output[0].name, network_input(original).name]
        outputs, inputs = probe(model, names, batch)
        with torch.no_grad():
            expected = module(torch.from_numpy(inputs))
        while not isinstance(expected, torch.Tensor):  # The first of several outputs.
            expected = next(iter(expected.values() if isinstance(expected, dict) else expected))
        check_equal(outputs, expected.numpy(), "its ONNX form")
    stated = frozenset(stated_fields({}, options) if source.retrained else chosen)
    return PreparedNetwork(model, preprocessing, batch, stated)


def split_network(
    source: Source,
    examples: list[Example],
    options: dict[str, Any],
    layers: int = 1,
    passes: bool = False,
) -> SplitNetwork:
    """With no `layers`, the network needs no head."""
    if not layers:
        network = prepare_network(for_new_head(source, options), examples, options, passes)
        return _backbone(network, len(source.names) if source.names else None)
    network = prepare_network(source, examples, options, passes)
    model, batch = network.model, network.batch
    head = find_head(model, batch)
    _check_one_class_an_image(source, model, head)
    (logits,) = probe(model, [head.logits], batch)
    pixels, *hidden = find_taps(model, head.source, batch)
    inner = find_inner_layers(model, head.source, layers - 1, batch)
    slopes, bias = np.split(head.weights, [-1], axis=1)

    def check(outputs: Outputs) -> None:
        rebuilt = outputs[1][:, -slopes.shape[1] :] @ slopes.T + bias.T
        check_equal(rebuilt, logits, "its features and last layer")

    nodes = Nodes("outputs")
    graph = feature_graph(
        network, feature_outputs(nodes, head, pixels, hidden, inner), nodes, check
    )
    weights = [_per_class(head), *(layer.weights for layer in inner)]
    widths = [tap.width for tap in hidden]
    return SplitNetwork(
        graph, network.preprocessing, widths, slopes.shape[1], weights, network.stated
    )


def _backbone(network: PreparedNetwork, classes: int | None) -> SplitNetwork:
    """The network without its last layers, for a new head."""
    model, features = without_last_layers(network.model, network.batch, classes)
    (expected,) = probe(model, [features], network.batch)
    width = expected.shape[1]
    pixels, *hidden = find_taps(model, features, network.batch)

    def check(outputs: Outputs) -> None:
        check_equal(outputs[1][:, -width:], expected, "its graph with features")

    nodes = Nodes("outputs")
    no_head = Head(features, False, features, np.zeros((0, width + 1), np.float32))
    names = feature_outputs(nodes, no_head, pixels, hidden, [])
    graph = feature_graph(replace(network, model=model), names, nodes, check)
    widths = [tap.width for tap in hidden]
    return SplitNetwork(graph, network.preprocessing, widths, width, [], network.stated)


def _check_one_class_an_image(source: Source, model: onnx.ModelProto, head: Head) -> None:
    """A softmax would make a sure answer of outputs that all say no, or that are measurements."""
    if source.problem_type == "regression":
        raise ModelError(
            "The network's problem_type is regression, so its outputs are not class scores. Export "
            "it with --task regression, or use it as a backbone with --new-head."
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
        "Use it as a backbone with --new-head, on images that have one class each."
    )


def feature_outputs(
    nodes: Nodes, head: Head, pixels: Tap, hidden: list[Tap], inner: list[InnerLayer]
) -> list[str]:
    """Add the nodes that compute what `classifier.activations` expects."""
    by_channel = nodes.constant([0, pixels.shape[0], -1], np.int64)
    thumbnail = nodes.add("Reshape", pixels.pooled(nodes), by_channel, output="demur/thumbnail")
    rest = [name for layer in inner for name in layer.input_and_slopes(nodes)]
    features = nodes.add("Cast", head.features(nodes), to=onnx.TensorProto.FLOAT, output=HEAD_INPUT)
    taps = [tap.pooled(nodes) for tap in hidden]
    layers = nodes.add("Concat", *taps, features, axis=1, output="demur/features")
    return [thumbnail, layers, *rest]


def feature_graph(
    network: PreparedNetwork, names: list[str], nodes: Nodes, check: Callable[[Outputs], None]
) -> bytes:
    """With a free batch size if it can be. `check` raises if the outputs are not the network's."""
    model, batch = network.model, network.batch

    def checked(candidate: onnx.ModelProto) -> bytes:
        graph: bytes = cut(candidate, names, nodes.made).SerializeToString()
        together, alone = map(Session(graph).run, (batch, batch[:1]))
        check(together)
        check_equal(alone[1], together[1][:1], "the same with another batch size")
        return graph

    if quantises_dynamically(model):
        log.warning("The network is quantised dynamically, so batching will not speed it up.")
    elif network_input(model).batch is not None:
        with suppress(ModelError):
            return checked(with_free_batch(model))
        log.warning("The network's batch size is fixed, so batching will not speed it up.")
    return checked(model)


def _per_class(head: Head) -> NDArray[np.float32]:
    """A single logit z stands for two classes, whose logits −z/2 and z/2 give the same odds."""
    weights = head.weights
    return weights if len(weights) > 1 else np.concatenate([-weights / 2, weights / 2])


def check_equal(found: NDArray[Any], expected: NDArray[Any], what: str) -> None:
    if not np.isfinite(expected).all():
        raise ModelError("The network's output is not a number: check --scale, --mean and --std.")
    gap = np.abs(found.ravel() - expected.ravel()).max() if found.size == expected.size else np.inf
    if not gap <= _TOLERANCE * np.ptp(expected) + 1e-5:
        raise ModelError(
            f"The network and {what} disagree, by {gap:.3g}. Export it in evaluation mode, "
            "with one row of outputs an image."
        )
