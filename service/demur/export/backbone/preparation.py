"""Turn a network from any source into an ONNX graph that takes pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from demur.datasets.example import Example
from demur.export.backbone.feature_graph import check_equal
from demur.export.backbone.preprocessing import (
    as_onnx,
    check_understood,
    resolve_preprocessing,
    stated_fields,
    trial_pictures,
)
from demur.export.sources.source import Source
from demur.graph.attention import without_idle_masks
from demur.graph.editing import probe
from demur.graph.inputs import (
    network_input,
    quantises_dynamically,
    with_batches_of_one,
    with_frames_stacked,
    with_pixel_input,
)
from demur.graph.versions import OLDEST_FOR_PASSES, with_opset_at_least
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels


@dataclass(frozen=True)
class PreparedNetwork:
    """A network with its pixel input, and a few images to try it on."""

    model: onnx.ModelProto
    preprocessing: Preprocessing
    batch: Pixels
    stated: frozenset[str]
    """The fields of `preprocessing` that whoever trained the weights gave."""


def prepare_network(
    source: Source, examples: list[Example], options: dict[str, Any], passes: bool
) -> PreparedNetwork:
    """Convert a network, and put its preprocessing in front of it.

    Args:
        source: The network as it was opened.
        examples: The user's images, a few of which try it.
        options: The preprocessing options that the user gave.
        passes: Whether it must be ready for MC dropout and ADF.

    Raises:
        ModelError: It cannot be converted, or does not fit the options.
    """
    check_understood(source, options)
    chosen = stated_fields(source.preprocessing, options)
    pictures = trial_pictures(examples, chosen.get("background", Preprocessing.background))
    original, module = as_onnx(source, chosen, pictures)
    if passes:
        original = with_opset_at_least(original, OLDEST_FOR_PASSES)
    if chosen.get("frames") == 2:
        original = with_frames_stacked(original)

    preprocessing = resolve_preprocessing(original, chosen, pictures)
    images = [preprocessing.pixels([picture] * preprocessing.frames) for picture in pictures]
    batch = np.array(images)
    bgr = preprocessing.colour == "bgr"
    model = with_pixel_input(original, preprocessing.shape, *preprocessing.affine, bgr)
    if quantises_dynamically(model) and network_input(model).batch is None:
        model = with_batches_of_one(model)
    if module is not None:
        model = without_idle_masks(model, batch)
        _check_conversion(module, model, network_input(original).name, batch)

    # What the author stated may not hold for the user's own weights.
    stated = stated_fields({}, options) if source.retrained else chosen
    return PreparedNetwork(model, preprocessing, batch, frozenset(stated))


def _check_conversion(
    module: nn.Module, model: onnx.ModelProto, module_input: str, batch: Pixels
) -> None:
    outputs, inputs = probe(model, [model.graph.output[0].name, module_input], batch)
    with torch.no_grad():
        expected = module(torch.from_numpy(inputs))
    while not isinstance(expected, torch.Tensor):  # The first of several outputs is the answer.
        members = expected.values() if isinstance(expected, dict) else expected
        expected = next(iter(members))
    check_equal(outputs, expected.numpy(), "its ONNX form")
