"""Open a classifier's network, or a cascade's two, and take each apart."""

from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

import onnx
import torch

from demur.datasets.class_names import read_names
from demur.datasets.classes import Classes
from demur.errors import DataError, ModelError
from demur.export.backbone.feature_graph import FeatureGraph
from demur.export.backbone.splitting import headless_network, split_network
from demur.export.checks.classes import new_classes, trained_classes
from demur.export.config import ExportConfig
from demur.export.fitting.classifier import UnfittedClassifier
from demur.export.fitting.posterior import choose_covariance
from demur.export.fitting.sets import Sets
from demur.export.sources.opening import Model, open_model
from demur.export.sources.source import Source
from demur.graph.inputs import network_input
from demur.graph.resizing import with_resized_pixels
from demur.images.preprocessing import Preprocessing

_SMALL_BACKBONE = "timm:mobilenetv3_large_100.ra_in1k"
_LARGE_BACKBONE = "hf:facebook/dinov2-small"
"""What demur tries where no model is named. Both are under the Apache 2.0 licence."""
_OVERSAMPLING = 1.4
"""This lets a 12-megapixel photo be decoded at an eighth of its size, for the usual networks."""


class Networks(NamedTuple):
    """The networks that an export learns."""

    main: UnfittedClassifier
    """The only one, or a cascade's large one."""
    small: UnfittedClassifier | None = None
    names: tuple[str, str] = ("", "")
    """What the user calls a cascade's small network, and its large one."""


def take_networks_apart(config: ExportConfig, sets: Sets) -> Networks:
    """Return the networks that the options name, or else those that demur tries.

    Raises:
        ModelError: One cannot be opened or taken apart, or does not fit the images or the other.
    """
    given_names = None if config.labels is None else read_names(config.labels)
    if config.model is not None and config.then is None:
        source = open_model(config.model, config.weights)
        return Networks(_take_apart(source, _options(source, config), given_names, config, sets))

    first = _SMALL_BACKBONE if config.model is None else config.model
    second = _LARGE_BACKBONE if config.then is None else config.then
    small_source = open_model(first, config.weights)
    large_source = open_model(second, None)
    large = _take_apart(large_source, _options(large_source, config), given_names, config, sets)
    try:
        small = _take_apart_before(large, small_source, config, sets)
    except (DataError, ModelError) as error:
        raise type(error)(
            f"The small network {_name(first)} must suit the same images and options as the large "
            f"one, with the same classes in the same order. {error}"
        ) from error
    return Networks(large, small, (_name(first), _name(second)))


def _options(source: Source, config: ExportConfig) -> dict[str, Any]:
    """Return the user's preprocessing options, with export's own defaults."""
    options = config.preprocessing
    # Nearest neighbours keep the fine grain that reduced decoding averages away.
    smooth = (source.preprocessing | options).get("interpolation") != "nearest"
    options.setdefault("reduced_decoding", smooth)
    options["oversampling"] = _OVERSAMPLING
    if config.fits_head:
        # A new head learns from these very pixels, and has no library's answers to agree with.
        options["unreduced_pixels"] = 0
    return options


def _take_apart(
    source: Source, options: dict[str, Any], names: Classes | None, config: ExportConfig, sets: Sets
) -> UnfittedClassifier:
    weights = None
    if config.fits_head:
        backbone = headless_network(source, sets.data, options, config.asks_for_dropout)
        classes = new_classes(sets, names)
    else:
        network = split_network(source, sets.data, options, config.layers, config.asks_for_dropout)
        backbone = network.backbone
        weights = [torch.from_numpy(matrix) for matrix in network.weights]
        names = names or _own_classes(source, outputs=len(weights[0]))
        check_accuracy = config.expect_accuracy is None
        classes = trained_classes(network, sets, names, check_accuracy)
    covariance = choose_covariance(backbone.layout, len(classes.names), config.covariance)
    return UnfittedClassifier(backbone, classes, covariance, weights)


def _own_classes(source: Source, outputs: int) -> Classes | None:
    if not source.names:
        return None
    # Fine-tuning may have changed the classes that the network's author named.
    if source.retrained and len(source.names) != outputs:
        return None
    return Classes(source.names)


def _take_apart_before(
    large: UnfittedClassifier, source: Source, config: ExportConfig, sets: Sets
) -> UnfittedClassifier:
    """Take apart a cascade's small network, so that it reads the large one's pixels."""
    names = list(large.classes.names)
    own_names = source.names or names
    if not config.fits_head and own_names != names and sorted(own_names) == sorted(names):
        raise ModelError(f"Its own order is {own_names}.")
    shared = large.backbone.preprocessing
    options = _options(source, config)
    own_size = _own_size(source)
    if "size" in options or own_size in (None, (shared.height, shared.width)):
        options |= shared.geometry
    small = _take_apart(source, options, large.classes, config, sets)
    return small._replace(backbone=_reading(shared, small.backbone), classes=large.classes)


def _own_size(source: Source) -> tuple[int, ...] | None:
    if isinstance(source.network, onnx.ModelProto):
        return network_input(source.network).size
    size: tuple[int, ...] | None = source.preprocessing.get("size")
    return size


def _reading(shared: Preprocessing, backbone: FeatureGraph) -> FeatureGraph:
    """Return a backbone that takes another's pixels, and resizes them itself if it must."""
    own = backbone.preprocessing
    if own.channels != shared.channels:
        raise ModelError(
            f"A cascade decodes each image once, but its networks take {own.channels} and "
            f"{shared.channels} channels: choose two that both take colour, or both grey."
        )
    graph = backbone.graph
    if own.shape != shared.shape:
        graph = with_resized_pixels(onnx.load_from_string(graph), shared.shape).SerializeToString()
    return FeatureGraph(graph, replace(own, **shared.geometry), backbone.layout)


def _name(model: Model) -> str:
    return str(model) if isinstance(model, str | PathLike) else type(model).__name__
