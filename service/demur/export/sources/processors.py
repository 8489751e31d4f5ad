"""Read a Hugging Face image processor as the fields of `Preprocessing`.

Each family of models gives its own meaning to settings such as `size` and `crop_pct`. So the
scaling is measured, and of the geometries that the settings could mean, the closest is taken.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from demur.export.sources.transforms import Transform, TransformTrial, measured_scaling
from demur.images.preprocessing import Preprocessing

_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
"""By Pillow's numbers."""
_LEVIT_MARGIN = 256 / 224


def read_processor(settings: dict[str, Any], transform: Transform) -> dict[str, Any]:
    """`settings` is the processor's `to_dict()`, and `transform` runs it."""
    _, height, width = np.shape(transform(Image.new("RGB", (256, 256))))
    # A wrapped timm model has timm's settings.
    timm_settings = settings.get("data_config") or {}
    interpolation = _INTERPOLATIONS.get(settings.get("resample", -1), "bilinear")
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0
    fields = {
        "interpolation": timm_settings.get("interpolation", interpolation),
        "crop_rounds_down": not timm_settings,
        **measured_scaling(transform, scale or 1 / 255),
    }
    trial = TransformTrial(transform)
    closest = min(
        _geometries(settings | timm_settings, height, width),
        key=lambda geometry: trial.gap(Preprocessing(height, width, **fields, **geometry)),
    )
    return {"size": (height, width)} | fields | closest


def _geometries(settings: dict[str, Any], height: int, width: int) -> Iterator[dict[str, Any]]:
    """The simplest come first, and so win ties."""
    yield {"fit": "stretch"}
    yield {"fit": "pad", "resize_box": (height, width), "padding": (0, 0, 0)}
    for box in _boxes(settings, height, width):
        for fit in ("crop", "stretch"):
            if box[0] == box[1] >= max(height, width):
                yield {"fit": fit, "resize": box[0]}
            yield {"fit": fit, "resize_box": box, "padding": (0, 0, 0)}


def _boxes(settings: dict[str, Any], height: int, width: int) -> list[tuple[int, int]]:
    """The sizes to which a picture may be resized before its centre is cut out."""
    size = dict(settings.get("size") or {})
    stated = (size.get("height") or height, size.get("width") or width)
    if size.get("shortest_edge"):
        stated = (size["shortest_edge"], size["shortest_edge"])
    share = settings.get("crop_pct") or 1
    boxes = [
        stated,
        (int(stated[0] / share), int(stated[1] / share)),
        (int(_LEVIT_MARGIN * stated[0]), int(_LEVIT_MARGIN * stated[1])),
    ]
    if settings.get("resize_short"):
        boxes.append((settings["resize_short"], settings["resize_short"]))
    return list(dict.fromkeys(boxes))
