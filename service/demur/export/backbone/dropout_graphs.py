"""Build the graphs for MC dropout and ADF, as additions to a feature graph."""

import logging
from dataclasses import dataclass

import numpy as np
import onnx
import torch

from demur.export.backbone.feature_graph import HEAD_INPUT, FeatureGraph, check_equal
from demur.graph.adf.conversion import adf_addition
from demur.graph.dropout import dropout_addition
from demur.graph.editing import probe
from demur.graph.inputs import network_input
from demur.runtime.mc_dropout import MEAN, PASSES, DropoutGraphs, DropoutSettings, MCDropout
from demur.runtime.session import Session

log = logging.getLogger("demur")


@dataclass(frozen=True)
class DropoutConfig:
    """What the user asks of MC dropout."""

    adf: bool
    layers: int | None = None
    """How many of the last layers have their input dropped, if not the usual number."""
    centred: bool = False
    """As in `MCDropout`."""


def add_dropout(
    backbone: FeatureGraph, target: str, config: DropoutConfig, device: torch.device
) -> MCDropout:
    """Return a graph with dropout on the way to one of its tensors, at a rate yet to be fitted.

    With no dropout and no noise, each form is shown to give what that tensor holds.

    Raises:
        ModelError: An operator on the way has no rule.
    """
    log.info("Adding MC dropout%s to the network", " and ADF" if config.adf else "")
    model = onnx.load_from_string(backbone.graph)
    fixed_batch = network_input(model).batch
    shape = (fixed_batch or 2, *backbone.preprocessing.shape)
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    dropout = dropout_addition(model, target, images[0], config.layers, target == HEAD_INPUT)

    passes = 1 if fixed_batch else 3
    keep_all = np.ones((passes * len(images), dropout.channels), np.float32)
    (one_pass,) = probe(model, [target], images)
    expected = np.concatenate([one_pass] * passes)
    dropout_graph = dropout.addition.SerializeToString()
    outputs = Session(backbone.graph + dropout_graph).run(images, keep_all)
    check_equal(outputs[PASSES], expected, "its form with several passes")

    adf_graph = None
    if config.adf:
        adf_graph = adf_addition(model, dropout.addition, images, keep_all).SerializeToString()
        no_noise = np.zeros(len(images), np.float32)
        outputs = Session(backbone.graph + adf_graph).run(images, keep_all, no_noise)
        check_equal(outputs[MEAN], expected, "its ADF form")

    settings = DropoutSettings(
        adf=config.adf, layers=dropout.layers, channels=dropout.channels, largest=dropout.largest
    )
    additions = DropoutGraphs(dropout_graph, adf_graph)
    return MCDropout(backbone.graph, additions, backbone.layout, settings, config.centred, device)
