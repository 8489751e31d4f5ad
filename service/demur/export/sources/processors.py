"""Read a Hugging Face image processor as the fields of `Preprocessing`.

Each family of models gives its own meaning to settings such as `size` and `crop_pct`. So the
scaling is measured, and of the geometries that the settings could mean, the closest is taken.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from demur.export.sources.transforms import ReferenceTransform, Transform, measure_scaling
from demur.images.preprocessing import Preprocessing

# The keys are the values of Pillow's Resampling.
_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_DEFAULT_SCALE = 1 / 255
_LEVIT_MARGIN = 256 / 224
_BLACK = (0, 0, 0)


def read_processor(settings: dict[str, Any], transform: Transform) -> dict[str, Any]:
    """Return the fields of `Preprocessing` that come closest to an image processor.

    Args:
        settings: The processor's `to_dict()`.
        transform: A function that runs the processor on one picture.
    """
    sample = transform(Image.new("RGB", (256, 256)))
    _, height, width = np.shape(sample)

    # A wrapped timm model has timm's settings.
    timm_settings = settings.get("data_config") or {}
    interpolation = _INTERPOLATIONS.get(settings.get("resample", -1), "bilinear")
    fields = {
        "interpolation": timm_settings.get("interpolation", interpolation),
        "crop_rounds_down": not timm_settings,
        **measure_scaling(transform, _scale(settings)),
    }

    reference = ReferenceTransform(transform)

    def difference(geometry: dict[str, Any]) -> float:
        return reference.difference(Preprocessing(height, width, **fields, **geometry))

    geometries = _geometries(settings | timm_settings, height, width)
    closest = min(geometries, key=difference)
    return {"size": (height, width), **fields, **closest}


def _scale(settings: dict[str, Any]) -> float:
    if not settings.get("do_rescale", True):
        return 1.0
    return settings.get("rescale_factor") or _DEFAULT_SCALE


def _geometries(settings: dict[str, Any], height: int, width: int) -> Iterator[dict[str, Any]]:
    """Yield the geometries that the settings could mean. The simplest come first, to win ties."""
    yield {"fit": "stretch"}
    yield {"fit": "pad", "resize_box": (height, width), "padding": _BLACK}
    for box_height, box_width in _resize_boxes(settings, height, width):
        is_covering_square = box_height == box_width and box_height >= max(height, width)
        for fit in ("crop", "stretch"):
            if is_covering_square:
                yield {"fit": fit, "resize": box_height}
            yield {"fit": fit, "resize_box": (box_height, box_width), "padding": _BLACK}


def _resize_boxes(settings: dict[str, Any], height: int, width: int) -> list[tuple[int, int]]:
    """Return the sizes to which a picture may be resized before its centre is cut out."""
    size = dict(settings.get("size") or {})
    stated_height = size.get("shortest_edge") or size.get("height") or height
    stated_width = size.get("shortest_edge") or size.get("width") or width
    crop_share = settings.get("crop_pct") or 1
    boxes = [
        (stated_height, stated_width),
        (int(stated_height / crop_share), int(stated_width / crop_share)),
        (int(_LEVIT_MARGIN * stated_height), int(_LEVIT_MARGIN * stated_width)),
    ]
    short_side = settings.get("resize_short")
    if short_side:
        boxes.append((short_side, short_side))
    return list(dict.fromkeys(boxes))
