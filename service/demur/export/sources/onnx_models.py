"""Open an ONNX file, with the class names and preprocessing that its metadata states."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from demur.errors import ModelError
from demur.export.sources.external_data import load_external_data
from demur.export.sources.source import Source
from demur.graph.decisions import class_names_in
from demur.graph.editing import sort_nodes
from demur.graph.versions import OLDEST_THAT_RUNS, with_opset_at_least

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


def open_onnx(path: Path) -> Source:
    """Open an ONNX file, or raise a ModelError if it cannot be read."""
    try:
        network = onnx.load(path, load_external_data=False)
    except DecodeError as error:
        raise _not_onnx_error(path) from error
    if not network.graph.node or not network.opset_import:  # It may end between two fields.
        raise _not_onnx_error(path)
    load_external_data(network, path)
    sort_nodes(network)
    network = with_opset_at_least(network, OLDEST_THAT_RUNS)

    metadata = {entry.key: _parse_literal(entry.value) for entry in network.metadata_props}
    preprocessing = _standard_preprocessing(network) | _exporters_preprocessing(metadata)
    return Source(network, preprocessing, _class_names(metadata) or class_names_in(network))


def _not_onnx_error(path: Path) -> ModelError:
    return ModelError(
        f"{path} is not a readable ONNX file: it is cut off, damaged, or in another format. "
        "Download or export it again."
    )


def _parse_literal(text: str) -> Any:
    """Return the list, dict or number that an exporter wrote as Python or JSON, or the text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _first_value(metadata: dict[str, Any], keys: Sequence[str]) -> Any:
    for key in keys:
        if key in metadata:
            return metadata[key]
    return None


def _class_names(metadata: dict[str, Any]) -> list[str] | None:
    names = _first_value(metadata, _NAME_KEYS)
    if isinstance(names, str):
        return [name.strip() for name in names.split(",")]
    if isinstance(names, list | tuple):
        return [str(name) for name in names]
    if isinstance(names, dict) and all(str(key).isdecimal() for key in names):
        return [str(names[key]) for key in sorted(names, key=int)]
    return None


def _standard_preprocessing(network: onnx.ModelProto) -> dict[str, Any]:
    """Return the fields of `Preprocessing` in ONNX's standard metadata, which ignores case."""
    metadata = {entry.key.lower(): entry.value.lower() for entry in network.metadata_props}
    fields: dict[str, Any] = {}
    pixel_range = metadata.get("image.nominalpixelrange")
    if pixel_range in _PIXEL_RANGES:
        fields.update(_PIXEL_RANGES[pixel_range])
    pixel_format = metadata.get("image.bitmappixelformat")
    if pixel_format in _PIXEL_FORMATS:
        fields["colour"] = _PIXEL_FORMATS[pixel_format]
    return fields


def _exporters_preprocessing(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `Preprocessing` that exporters state under keys of their own."""
    fields: dict[str, Any] = {}
    size = _first_value(metadata, _SIZE_KEYS)
    match size:
        case int() | [int(), int()]:
            fields["size"] = size
    if metadata.get("author") == "Ultralytics":
        # Its classify_transforms crops to a square, but stretches to any other shape.
        sides = np.ravel(fields.get("size", 0))
        is_square = sides[0] == sides[-1]
        fields["fit"] = "crop" if is_square else "stretch"
        fields["scale"] = 1 / 255
    return fields
