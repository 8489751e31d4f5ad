"""Work out what a network must be fed, from the options, its own declaration and the images."""

import logging
from dataclasses import replace
from itertools import islice
from typing import Any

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

_GEOMETRY = frozenset({"fit", "resize", "resize_box", "padding"})
_TRIAL_IMAGES = 5

log = logging.getLogger("demur")


def stated_fields(published: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    # The author's resize was meant for the author's size and fit.
    refitted = options.get("fit", published.get("fit")) != published.get("fit")
    stale = set()
    if refitted or not options.keys().isdisjoint({"size", "resize", "resize_box"}):
        stale |= {"resize", "resize_box"}
    if refitted or "background" in options:
        stale.add("padding")
    if "size" in options and published.get("fit") == "pad" and not refitted:
        # Only a picture that is fitted to a box is padded in the author's colour.
        box = tuple(np.broadcast_to(options["size"], 2).tolist())
        options = {"resize_box": box} | options
    chosen = {name: value for name, value in published.items() if name not in stale} | options
    if "size" in chosen:
        chosen["height"], chosen["width"] = np.broadcast_to(chosen.pop("size"), 2).tolist()
    for name in chosen.keys() & {"mean", "std"}:
        chosen[name] = tuple(np.ravel(chosen[name]).astype(float).tolist())
    if "resize" in chosen:
        chosen.setdefault("fit", "crop")
    return chosen


def for_new_head(source: Source, options: dict[str, Any]) -> Source:
    """The source without its author's crop, unless the options ask for one.

    The crop suited the author's photos, whose subject is in the middle. A new head's subject may
    be anywhere, such as a defect at the edge of a part.
    """
    if options.get("fit") == "crop" and source.preprocessing.get("fit") == "stretch":
        # An author who stretches before cropping has a margin too, which stays.
        return replace(source, preprocessing=source.preprocessing | {"fit": "crop"})
    if options.get("fit") == "crop" or "resize" in options:
        return source
    kept = {name: value for name, value in source.preprocessing.items() if name not in _GEOMETRY}
    return replace(source, preprocessing=kept, geometry_known=True)


def check_understood(source: Source, options: dict[str, Any]) -> None:
    """Refuse a network whose own transform demur cannot follow, unless the options replace it."""
    if not source.scaling_known and options.keys().isdisjoint({"scale", "mean", "std"}):
        raise ModelError(
            "The network's own image processor scales pixel values in a way that demur cannot "
            "reproduce. Give the nearest scaling with --scale, --mean and --std."
        )
    if not source.geometry_known and options.keys().isdisjoint({"fit", "resize"}):
        raise ModelError(
            "The network's own image processor resizes pictures in a way that demur cannot "
            "reproduce. Choose the nearest way with --fit stretch, crop or pad (and --size or "
            "--resize if need be), and check the accuracy that the export reports."
        )


def trial_pictures(examples: list[Example], background: int) -> list[Image.Image]:
    reader, pictures, fault = Preprocessing(1, 1, background=background), [], ""
    stride = max(1, len(examples) // _TRIAL_IMAGES)
    for example in islice([*examples[::stride], *examples], 100):
        try:
            pictures.append(reader.picture(frames_of(example.source)[0]))
        except DemurError as error:
            fault = fault or f"{example.name}: {error}"
        if len(pictures) == _TRIAL_IMAGES:
            break
    if not pictures:
        raise DataError(f"None of the images tried could be read. {fault}")
    return pictures


def as_onnx(
    source: Source, chosen: dict[str, Any], pictures: list[Image.Image]
) -> tuple[onnx.ModelProto, nn.Module | None]:
    if isinstance(source.network, onnx.ModelProto):
        return source.network, None
    log.info("Converting the network to ONNX")
    if isinstance(source.network, nn.Module):
        channels, size = _channels(chosen, pictures), _size(chosen, pictures)
        return convert_module(
            source.network, size, (channels, 4 - channels), chosen.get("frames", 1)
        )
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


def resolve_preprocessing(
    model: onnx.ModelProto, chosen: dict[str, Any], pictures: list[Image.Image]
) -> Preprocessing:
    declared = network_input(model)
    height, width = declared.size or _size(chosen, pictures)
    frames = chosen.get("frames", 1)
    if declared.channels and (declared.channels in (2, 6)) != (frames == 2):
        raise ModelError(
            f"The network takes {declared.channels} channels, but each example has {frames} "
            "frame(s). For two frames use --task regression, and a table with `path` and `path2`."
        )
    channels = declared.channels // frames if declared.channels else _channels(chosen, pictures)
    implied = Preprocessing(height, width, "grey" if channels == 1 else "rgb", frames=frames)
    if declared.element_type == onnx.TensorProto.UINT8:
        implied = replace(implied, scale=1.0)
    result = replace(implied, **chosen)
    # A flat input's shape is only a guess, which the user may overrule.
    if result.shape != implied.shape and declared.layout != "flat":
        raise ModelError(
            f"The network takes {implied.shape} (height, width, channels), but the options ask "
            f"for {result.shape}."
        )
    return result.with_covering_crop()
