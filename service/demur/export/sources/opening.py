"""Open a network in whichever form it is kept."""

import ast
import importlib
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError
from torch import nn

from demur.errors import ModelError
from demur.export.sources.checkpoints import load_weights, pickled_classes
from demur.export.sources.hubs import HUBS
from demur.export.sources.source import Source
from demur.graph.versions import OLDEST_THAT_RUNS, at_least

__all__ = ["Model", "Source", "open_model"]

_NAME_KEYS = ("names", "labels", "classes", "class_names", "id2label")
_SIZE_KEYS = ("imgsz", "image_size", "size")
# The values of ONNX's Image.BitmapPixelFormat and Image.NominalPixelRange.
_PIXEL_FORMATS = {"gray8": "grey", "rgb8": "rgb", "bgr8": "bgr"}
_PIXEL_RANGES: dict[str, dict[str, Any]] = {
    "nominalrange_0_255": {"scale": 1.0},
    "normalized_0_1": {"scale": 1 / 255},
    "normalized_1_1": {"scale": 1 / 255, "mean": 0.5, "std": 0.5},
    "nominalrange_16_235": {"scale": 219 / 255, "mean": -16.0},
}

Model = str | PathLike[str] | nn.Module


def open_model(model: Model, weights: str | PathLike[str] | None = None) -> Source:
    source = Source(model) if isinstance(model, nn.Module) else _open(str(model), weights is None)
    if weights is not None:
        if not isinstance(source.network, nn.Module):
            raise ModelError(f"{model} holds its own weights: leave out --weights.")
        load_weights(source.network, Path(weights))
    return replace(source, retrained=weights is not None)


def _open(model: str, pretrained: bool) -> Source:
    path, (hub, colon, name) = Path(model), model.partition(":")
    if colon and hub in HUBS:
        return HUBS[hub](name, pretrained)
    if colon and not path.exists():
        return Source(_call(model))
    if not path.exists():
        raise ModelError(f"The model {model} does not exist.")
    if path.suffix.lower() == ".onnx":
        return _open_onnx(path)
    if path.suffix.lower() == ".pt2":
        try:
            with warnings.catch_warnings(action="ignore"):
                return Source(torch.export.load(path))
        except Exception as error:
            raise ModelError(f"{path} was not written by torch.export.save: {error}") from None
    raise ModelError(_way_out(path))


def _way_out(path: Path) -> str:
    if path.is_dir():
        return f"{path} is a folder: name the library that saved it, as in hf:{path} or timm:{path}"
    if path.suffix.lower() in (".keras", ".h5"):
        script = (
            f"import keras; m = keras.saving.load_model({str(path)!r}); "
            "m(keras.ops.zeros((1, *m.input_shape[1:]))); "  # It must have run once.
            f"m.export({str(path.with_suffix('.onnx'))!r}, format='onnx')"
        )
        return (
            f'Convert the Keras model to ONNX first, with tf2onnx installed: python -c "{script}"'
        )
    if any(name.startswith("ultralytics.") for name in pickled_classes(path)):
        return f"Convert the YOLO model to ONNX first: yolo export model={path} format=onnx"
    return (
        f"{path} is neither an .onnx nor a .pt2 file. For PyTorch weights, name the network: "
        f"demur export timm:NAME, torchvision:NAME or module:callable --weights {path}"
    )


def _open_onnx(path: Path) -> Source:
    try:
        network = onnx.load(path)
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"{path} is not a readable ONNX file: {error}") from None
    if network.functions:  # They would hide their layers.
        network = onnx.inliner.inline_local_functions(network)
    network = at_least(network, OLDEST_THAT_RUNS)
    metadata = {entry.key: _literal(entry.value) for entry in network.metadata_props}
    names = next((metadata[key] for key in _NAME_KEYS if key in metadata), None)
    if isinstance(names, str | tuple):
        names = [name.strip() for name in names.split(",")] if isinstance(names, str) else [*names]
    elif isinstance(names, dict):
        names = (
            [names[key] for key in sorted(names, key=int)]
            if all(str(k).isdecimal() for k in names)
            else None
        )
    preprocessing = _image_metadata(network)
    match next((metadata[key] for key in _SIZE_KEYS if key in metadata), None):
        case int() | [int(), int()] as size:
            preprocessing["size"] = size
    if metadata.get("author") == "Ultralytics":
        # Its classify_transforms crops to a square, but stretches to any other shape.
        sides = np.ravel(preprocessing.get("size", 0))
        preprocessing |= {"fit": "crop" if sides[0] == sides[-1] else "stretch", "scale": 1 / 255}
    return Source(
        network, preprocessing, list(map(str, names)) if isinstance(names, list) else None
    )


def _image_metadata(network: onnx.ModelProto) -> dict[str, Any]:
    """The fields of `Preprocessing` in ONNX's standard metadata, where case does not matter."""
    metadata = {entry.key.lower(): entry.value.lower() for entry in network.metadata_props}
    fields = dict(_PIXEL_RANGES.get(metadata.get("image.nominalpixelrange", ""), {}))
    pixel_format = metadata.get("image.bitmappixelformat")
    if pixel_format in _PIXEL_FORMATS:
        fields["colour"] = _PIXEL_FORMATS[pixel_format]
    return fields


def _literal(text: str) -> Any:
    """Exporters write lists and dicts into metadata as Python or JSON."""
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def _call(reference: str) -> nn.Module:
    """Build a network from `module:callable`, looking in the working folder first."""
    module, _, name = reference.rpartition(":")
    file = Path(module)
    folder, module = (file.parent, file.stem) if file.suffix == ".py" else (Path(), module)
    sys.path.insert(0, first := str(folder.resolve()))
    try:
        factory = getattr(importlib.import_module(module), name)
        network = factory if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise ModelError(f"Cannot build {reference}: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(first)
    if not isinstance(network, nn.Module):
        raise ModelError(f"{reference} gave a {type(network).__name__}, not a torch.nn.Module.")
    return network
