"""Split a network into a feature graph and a last layer, and prove that nothing changed."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from demur.errors import DataError, DemurError, ModelError
from demur.export.conversion import convert_module, convert_program
from demur.export.sources import Source
from demur.graph.editing import Nodes, cut, probe
from demur.graph.head import Head, find_head
from demur.graph.inputs import network_input, with_free_batch, with_pixel_input
from demur.graph.runner import Runner
from demur.graph.taps import Tap, find_taps
from demur.images.example import Example
from demur.images.preprocessing import Pixels, Preprocessing

_OUTPUTS = ("demur/thumbnail", "demur/features")
_TRIAL_IMAGES = 5
_TOLERANCE = 0.01
"""The largest difference of two logits that counts as rounding, over the logits' range."""

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Extractor:
    graph: bytes
    preprocessing: Preprocessing
    hidden_widths: list[int]
    width: int
    """Of the features."""
    weights: NDArray[np.float32] | None
    """[classes, features + 1], or None where a new head is to be fitted."""


def make_extractor(
    source: Source, examples: list[Example], options: dict[str, Any], new_head: bool = False
) -> Extractor:
    """`options` may hold `size`, and any field of `Preprocessing`."""
    chosen = _fields(source.preprocessing, options)
    pictures = _trial_pictures(examples, chosen.get("background", Preprocessing.background))
    original, module = _as_onnx(source, chosen, pictures)
    preprocessing = _preprocessing(original, chosen, pictures)
    batch = np.array([preprocessing.pixels(picture) for picture in pictures])
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
    gain, offset, bgr = preprocessing.scale / std, -mean / std, preprocessing.colour == "bgr"
    model = with_pixel_input(original, preprocessing.shape, gain, offset, bgr)
    head = _head(model, batch, new_head)
    names = [head.logits, model.graph.output[0].name, network_input(original).name]
    logits, outputs, inputs = probe(model, names, batch)
    if module is not None:
        with torch.no_grad():
            _check_equal(outputs, np.asarray(module(torch.from_numpy(inputs))), "its ONNX form")
    pixels, *hidden = find_taps(model, head.source, batch)
    graph = _feature_graph(model, head, pixels, hidden, batch, logits)
    widths, width = [tap.width for tap in hidden], head.weights.shape[1] - 1
    return Extractor(graph, preprocessing, widths, width, None if new_head else _per_class(head))


def _head(model: onnx.ModelProto, batch: Pixels, optional: bool) -> Head:
    try:
        return find_head(model, batch)
    except ModelError:
        if not optional:
            raise
    # A backbone's output is its features: take it as the input of an identity layer.
    output = model.graph.output[0].name
    (values,) = probe(model, [output], batch)
    if values[0].size != values.shape[1]:
        raise ModelError(f"The backbone must end in pooled features, not in {values.shape[1:]}.")
    width = values.shape[1]
    return Head(output, False, output, np.eye(width, width + 1, dtype=np.float32))


def _fields(published: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    # The author's resize was meant for the author's size and fit.
    stale = {"resize"} if options.keys() & {"size", "fit"} else set()
    fields = {name: value for name, value in published.items() if name not in stale} | options
    if "size" in fields:
        fields["height"], fields["width"] = np.broadcast_to(fields.pop("size"), 2).tolist()
    for name in fields.keys() & {"mean", "std"}:
        fields[name] = tuple(np.ravel(fields[name]).astype(float).tolist())
    if "resize" in fields:
        fields.setdefault("fit", "crop")
    return fields


def _trial_pictures(examples: list[Example], background: int) -> list[Image.Image]:
    reader, pictures, fault = Preprocessing(1, 1, background=background), [], ""
    stride = max(1, len(examples) // _TRIAL_IMAGES)
    for example in islice([*examples[::stride], *examples], 100):
        try:
            pictures.append(reader.picture(example.source))
        except DemurError as error:
            fault = fault or f"{example.name}: {error}"
        if len(pictures) == _TRIAL_IMAGES:
            break
    if not pictures:
        raise DataError(f"None of the images tried could be read. {fault}")
    return pictures


def _as_onnx(
    source: Source, chosen: dict[str, Any], pictures: list[Image.Image]
) -> tuple[onnx.ModelProto, nn.Module | None]:
    if isinstance(source.network, onnx.ModelProto):
        return source.network, None
    log.info("Converting the network to ONNX")
    if isinstance(source.network, nn.Module):
        channels = _channels(chosen, pictures)
        return convert_module(source.network, _size(chosen, pictures), (channels, 4 - channels))
    return convert_program(source.network), None


def _size(chosen: dict[str, Any], pictures: list[Image.Image]) -> tuple[int, int]:
    if "height" in chosen:
        return chosen["height"], chosen["width"]
    sizes = {(picture.height, picture.width) for picture in pictures}
    if len(sizes) > 1:
        raise ModelError(
            "The network does not state its input size, and the images differ in theirs: "
            "give the size that it was trained at with --size."
        )
    return sizes.pop()


def _channels(chosen: dict[str, Any], pictures: list[Image.Image]) -> int:
    if "colour" in chosen:
        return 1 if chosen["colour"] == "grey" else 3
    return 1 if all(picture.mode == "L" for picture in pictures) else 3


def _preprocessing(
    model: onnx.ModelProto, chosen: dict[str, Any], pictures: list[Image.Image]
) -> Preprocessing:
    declared = network_input(model)
    height, width = declared.size or _size(chosen, pictures)
    channels = declared.channels or _channels(chosen, pictures)
    implied = Preprocessing(height, width, "grey" if channels == 1 else "rgb")
    if declared.element_type == onnx.TensorProto.UINT8:
        implied = replace(implied, scale=1.0)
    result = replace(implied, **chosen)
    # A flat input's shape is only a guess, which the user may overrule.
    if result.shape != implied.shape and declared.layout != "flat":
        raise ModelError(
            f"The network takes {implied.shape} (height, width, channels), but the options ask "
            f"for {result.shape}."
        )
    return result


def _feature_graph(
    model: onnx.ModelProto,
    head: Head,
    pixels: Tap,
    hidden: list[Tap],
    batch: Pixels,
    logits: NDArray[Any],
) -> bytes:
    nodes = Nodes("outputs")
    by_channel = nodes.constant([0, pixels.shape[0], -1], np.int64)
    nodes.add("Reshape", pixels.pooled(nodes), by_channel, output=_OUTPUTS[0])
    features = nodes.add("Cast", head.features(nodes), to=onnx.TensorProto.FLOAT)
    taps = [tap.pooled(nodes) for tap in hidden]
    nodes.add("Concat", *taps, features, axis=1, output=_OUTPUTS[1])

    def checked(candidate: onnx.ModelProto) -> bytes:
        graph: bytes = cut(candidate, _OUTPUTS, nodes.made).SerializeToString()
        runner, start = Runner(graph), sum(tap.width for tap in hidden)
        features = runner.run(batch)[1][:, start:]
        if features.shape != (len(batch), head.weights.shape[1] - 1):
            raise ModelError(
                f"The last layer reads {head.source!r}, which is not one row of features an image."
            )
        rebuilt = features @ head.weights[:, :-1].T + head.weights[:, -1]
        _check_equal(rebuilt, logits, "its features and last layer")
        _check_equal(
            runner.run(batch[:1])[1][:, start:], features[:1], "the same with another batch size"
        )
        return graph

    if network_input(model).batch is not None:
        with suppress(ModelError):
            return checked(with_free_batch(model))
        log.warning("The network's batch size is fixed, so batching will not speed it up.")
    return checked(model)


def _per_class(head: Head) -> NDArray[np.float32]:
    """A single logit z stands for two classes, whose logits −z/2 and z/2 give the same odds."""
    weights = head.weights
    return weights if len(weights) > 1 else np.concatenate([-weights / 2, weights / 2])


def _check_equal(found: NDArray[Any], expected: NDArray[Any], what: str) -> None:
    if not np.isfinite(expected).all():
        raise ModelError("The network's output is not a number: check --scale, --mean and --std.")
    gap = np.abs(found.ravel() - expected.ravel()).max() if found.size == expected.size else np.inf
    if not gap <= _TOLERANCE * np.ptp(expected) + 1e-5:
        raise ModelError(
            f"The network and {what} disagree, by {gap:.3g}. Export it in evaluation mode, "
            "with one row of logits an image."
        )
