"""The usual ways to preprocess images, which a network may have been trained with."""

from dataclasses import replace
from typing import Any

from demur.images.preprocessing import Preprocessing
from demur.system.spelling import on_command_line, options

Change = dict[str, Any]
"""New values for some fields of a `Preprocessing`."""

_UNSCALED: Change = {"scale": 1 / 255, "mean": (0.0,), "std": (1.0,)}
_IMAGENET: Change = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_SCALINGS_FOR_ANY: list[Change] = [{}, {"mean": (0.5,), "std": (0.5,)}, {"scale": 1.0}]
_SCALINGS_FOR_GREY: list[Change] = [
    {"mean": (0.1307,), "std": (0.3081,)},  # MNIST's.
    {"mean": (0.449,), "std": (0.226,)},  # ImageNet's, averaged.
]
_SCALINGS_FOR_COLOUR: list[Change] = [
    _IMAGENET,
    {"mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.243, 0.261)},  # CIFAR's.
    {"colour": "bgr"},
    {"colour": "bgr", "scale": 1.0},
    {"colour": "bgr", "scale": 1.0, "mean": (103.939, 116.779, 123.68)},  # Caffe's.
    {"colour": "bgr", **_IMAGENET},
]
_IMAGENET_CROP_SHARE = 0.875


def usual_scalings(default: Preprocessing) -> list[Change]:
    """Return the usual pixel values and channel orders. Each replaces all of the default's."""
    particular = _SCALINGS_FOR_GREY if default.colour == "grey" else _SCALINGS_FOR_COLOUR
    plain = _UNSCALED | {"colour": default.colour}
    return [plain | scaling for scaling in _SCALINGS_FOR_ANY + particular]


def usual_geometries(default: Preprocessing) -> list[Change]:
    """Return the usual ways to fit a picture to the input. Each replaces all of the default's."""
    with_margin = round(max(default.height, default.width) / _IMAGENET_CROP_SHARE)
    geometries: list[Change] = [
        {"fit": "stretch"},
        {"fit": "crop"},
        {"fit": "pad", "background": 0},
        {"fit": "crop", "resize": with_margin},
    ]
    plain = {"resize": None, "resize_box": None, "padding": None, "background": default.background}
    return [plain | geometry for geometry in geometries]


def changed(preprocessing: Preprocessing, change: Change) -> Preprocessing:
    """Return the preprocessing that export would settle on after a change."""
    return replace(preprocessing, **change).with_covering_crop()


def options_for(wanted: Preprocessing, default: Preprocessing) -> str:
    """Spell the options of export that give `wanted` in place of the default."""
    values = {}
    for name, value in vars(wanted).items():
        # These two have no option, and follow from the fit and the size.
        if name not in ("padding", "resize_box") and value != getattr(default, name):
            values[name] = value

    lost_box = default.resize_box is not None and wanted.resize_box != default.resize_box
    if wanted.resize is None and (default.resize is not None or lost_box):
        # A published resize is dropped by giving the size again.
        values.pop("resize", None)
        values["fit"] = wanted.fit
        if on_command_line():
            values["size"] = f"{wanted.height}x{wanted.width}"
        else:
            values["size"] = (wanted.height, wanted.width)
    return options(**values)
