"""Work out what a network must be fed, from the options, its own declaration and the images."""

import logging
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import onnx
from PIL import Image
from torch import nn

from demur.datasets.example import Example
from demur.errors import DataError, DemurError, ModelError
from demur.export.sources.conversion import convert_module, convert_program
from demur.export.sources.source import Source
from demur.graph.inputs import network_input
from demur.images.preprocessing import Preprocessing
from demur.images.sources import frames_of
from demur.system.spelling import option

_GEOMETRY = frozenset({"fit", "resize", "resize_box", "padding"})
_TRIAL_IMAGES = 5
_MOST_ATTEMPTS = 100

log = logging.getLogger("demur")


class Converted(NamedTuple):
    """A network as an ONNX model."""

    model: onnx.ModelProto
    module: nn.Module | None
    """The torch module that it must agree with, if it was made from one."""


def stated_fields(published: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `Preprocessing` that the author or the user has settled.

    Args:
        published: What the network's author states.
        options: What the user gave, which takes precedence.
    """
    fields = _without_stale_fields(published, options) | options
    if "size" in fields:
        fields["height"], fields["width"] = _height_and_width(fields.pop("size"))
    for name in ("mean", "std"):
        if name in fields:
            fields[name] = tuple(float(value) for value in np.ravel(fields[name]))
    if "resize" in fields:
        fields.setdefault("fit", "crop")
    return fields


def _without_stale_fields(published: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Return what the author states, except what was meant for a setting that the user changes."""
    changes_fit = "fit" in options and options["fit"] != published.get("fit")
    changes_size = any(name in options for name in ("size", "resize", "resize_box"))

    fields = dict(published)
    if changes_fit or changes_size:
        fields.pop("resize", None)
        fields.pop("resize_box", None)
    if changes_fit or "background" in options:
        fields.pop("padding", None)

    still_pads = published.get("fit") == "pad" and not changes_fit
    if still_pads and "size" in options:
        # Only a picture that is fitted to a box is padded in the author's colour.
        fields["resize_box"] = _height_and_width(options["size"])
    return fields


def for_new_head(source: Source, options: dict[str, Any]) -> Source:
    """Return the source without its author's crop, unless the options ask for one.

    The crop suited the author's photos, whose subject is in the middle. A new head's subject may
    be anywhere, such as a defect at the edge of a part.
    """
    asks_for_crop = options.get("fit") == "crop"
    if asks_for_crop and source.preprocessing.get("fit") == "stretch":
        # An author who stretches before cropping has a margin too, which stays.
        return replace(source, preprocessing=source.preprocessing | {"fit": "crop"})
    if asks_for_crop or "resize" in options:
        return source
    kept = {name: value for name, value in source.preprocessing.items() if name not in _GEOMETRY}
    return replace(source, preprocessing=kept, geometry_known=True, geometry_exact=True)


def check_understood(source: Source, options: dict[str, Any]) -> None:
    """Raise ModelError if the network's own transform is neither understood nor replaced."""
    if not source.scaling_known and options.keys().isdisjoint({"scale", "mean", "std"}):
        raise ModelError(
            "The network's own image processor scales pixel values in a way that demur cannot "
            f"reproduce. Give the nearest scaling with {option('scale')}, {option('mean')} and "
            f"{option('std')}."
        )
    if not source.geometry_known and options.keys().isdisjoint({"fit", "resize"}):
        raise ModelError(
            "The network's own image processor resizes pictures in a way that demur cannot "
            f"reproduce. Choose the nearest way with {option('fit')} stretch, crop or pad (and "
            f"{option('size')} or {option('resize')} if need be), and check the accuracy that the "
            "export reports."
        )
    if not source.geometry_exact and options.keys().isdisjoint({"fit", "resize"}):
        log.warning(
            "The network's own image processor rounds sizes otherwise than demur, which moves a "
            "picture by up to half a pixel. Probabilities may differ a little from its library's."
        )


def trial_pictures(examples: list[Example], background: int) -> list[Image.Image]:
    """Return a few pictures from across a set, at their own sizes.

    Args:
        examples: The set.
        background: The grey level behind transparency.

    Raises:
        DataError: None of those tried can be read.
    """
    reader = Preprocessing(1, 1, background=background)
    stride = max(1, len(examples) // _TRIAL_IMAGES)
    spread_out = examples[::stride]
    pictures = []
    faults = []
    for example in islice(chain(spread_out, examples), _MOST_ATTEMPTS):
        try:
            first_frame = frames_of(example.source)[0]
            pictures.append(reader.picture(first_frame))
        except DemurError as error:
            faults.append(f"{example.name}: {error}")
        if len(pictures) == _TRIAL_IMAGES:
            break
    if not pictures:
        raise DataError(" ".join(["None of the images tried could be read.", *faults[:1]]))
    return pictures


def as_onnx(source: Source, stated: dict[str, Any], pictures: list[Image.Image]) -> Converted:
    """Convert a network, unless it is in ONNX already.

    Args:
        source: The network as it was opened.
        stated: What `stated_fields` returned.
        pictures: They suggest the input's size and channels, where those are not stated.

    Raises:
        ModelError: It cannot be converted, or its input size is unknown.
    """
    network = source.network
    if isinstance(network, onnx.ModelProto):
        return Converted(network, None)
    log.info("Converting the network to ONNX")
    if not isinstance(network, nn.Module):
        return Converted(convert_program(network), None)
    channels_to_try = (1, 3) if _channels(stated, pictures) == 1 else (3, 1)
    size = _size(stated, pictures)
    return Converted(*convert_module(network, size, channels_to_try, stated.get("frames", 1)))


def resolve_preprocessing(
    model: onnx.ModelProto, stated: dict[str, Any], pictures: list[Image.Image]
) -> Preprocessing:
    """Complete the stated fields from the network's declared input, and then from the pictures.

    Args:
        model: The network.
        stated: What `stated_fields` returned.
        pictures: A few of the user's.

    Raises:
        ModelError: The fields contradict the network, or its input size is unknown.
    """
    declared = network_input(model)
    height, width = declared.size or _size(stated, pictures)
    frames = stated.get("frames", 1)
    if declared.channels:
        _check_frames(declared.channels, frames)
        channels = declared.channels // frames
    else:
        channels = _channels(stated, pictures)
    implied = Preprocessing(height, width, "grey" if channels == 1 else "rgb", frames=frames)
    if declared.element_type == onnx.TensorProto.UINT8:
        implied = replace(implied, scale=1.0)

    resolved = replace(implied, **stated)
    # A flat input's shape is only a guess, which the user may overrule.
    if resolved.shape != implied.shape and declared.layout != "flat":
        raise ModelError(
            f"The network takes {implied.shape} (height, width, channels), but the options ask "
            f"for {resolved.shape}. Leave out {option('size')} and {option('colour')}, or in a "
            "cascade, choose two networks that take the same."
        )
    return resolved.with_covering_crop()


def _check_frames(channels: int, frames: int) -> None:
    takes_two_frames = channels in (2, 6)
    if takes_two_frames != (frames == 2):
        raise ModelError(
            f"The network takes {channels} channels, but each example has {frames} frame(s). For "
            f"two frames use {option('task', 'regression')}, and a table with `path` and `path2`."
        )


def _height_and_width(size: int | tuple[int, int]) -> tuple[int, int]:
    height, width = np.broadcast_to(size, 2).tolist()
    return height, width


def _size(stated: dict[str, Any], pictures: list[Image.Image]) -> tuple[int, int]:
    if "height" in stated:
        return stated["height"], stated["width"]
    sizes = {(picture.height, picture.width) for picture in pictures}
    if len(sizes) > 1:
        raise ModelError(
            "The network does not state its input size, and the images differ in theirs: "
            f"give the size that it was trained at with {option('size')}."
        )
    return sizes.pop()


def _channels(stated: dict[str, Any], pictures: list[Image.Image]) -> int:
    if "colour" in stated:
        return 1 if stated["colour"] == "grey" else 3
    return 1 if all(picture.mode == "L" for picture in pictures) else 3
