"""The messages of the Open Inference Protocol, with its extension for binary data."""

import math
import struct
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from demur.bundle.manifest import Manifest
from demur.errors import DemurError, UnprocessableError
from demur.schema import TOP_CLASSES, Answer, Options
from demur.server.http.json import as_data_url, parse_json
from demur.server.http.multipart import MAX_FILES, too_many_files

INPUT = "image"
_TYPES: dict[str, type] = {
    "BYTES": np.object_,
    "BOOL": np.bool_,
    "INT64": np.int64,
    "FP32": np.float32,
}
# What clients and gateways add for their own purposes.
_FOREIGN_PARAMETERS = ("binary_data_output", "content_type", "headers", "priority", "timeout")


class InputParameters(BaseModel):
    binary_data_size: int | None = None


class Input(BaseModel):
    name: Literal["image"]
    datatype: Literal["BYTES"]
    shape: list[int] = Field(max_length=2)
    parameters: InputParameters | None = None
    data: list[str | list[str]] = []


class Output(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class Inference(BaseModel):
    id: str | None = None
    inputs: tuple[Input]
    outputs: list[Output] | None = None
    parameters: dict[str, Any] | None = None

    @property
    def options(self) -> Options:
        given = (self.parameters or {}).items()
        return Options.parse({name: x for name, x in given if name not in _FOREIGN_PARAMETERS})

    def wanted(self, offered: dict[str, Any]) -> dict[str, bool]:
        """The names of the outputs to give, and whether each is to be binary."""
        binary = bool((self.parameters or {}).get("binary_data_output"))
        chosen = {
            o.name: (o.parameters or {}).get("binary_data", binary) for o in self.outputs or ()
        }
        if unknown := chosen.keys() - offered.keys():
            raise _wrong(f"There is no output {min(unknown)!r}: use {', '.join(offered)}.")
        return chosen or dict.fromkeys(offered, binary)


def read_inference(body: bytes, json_length: int) -> tuple[Inference, list[bytes]]:
    """The request, and its images as files or data URLs."""
    try:
        inference = Inference.model_validate(parse_json(body[:json_length]))
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise _wrong(
            f"The request is wrong at {where or 'its top'} ({fault['msg']}). Send one input, named "
            f"{INPUT!r}, of type BYTES, with an image file in each element."
        ) from None
    (tensor,) = inference.inputs
    if (count := math.prod(tensor.shape)) > MAX_FILES:
        raise too_many_files("The input's shape is too large")
    if size := tensor.parameters and tensor.parameters.binary_data_size:
        if json_length + size != len(body):
            raise _wrong(f"binary_data_size is {size}, but {len(body) - json_length} bytes follow.")
        files = [
            file for _, file in zip(range(count + 1), _elements(body, json_length), strict=False)
        ]
    else:
        rows = ([row] if isinstance(row, str) else row for row in tensor.data)
        files = [as_data_url(text) for row in rows for text in row]
    if not files or len(files) != count:
        raise _wrong(f"The input is shaped {tensor.shape}, which does not fit the images in it.")
    return inference, files


def outputs_of(manifest: Manifest, options: Options) -> dict[str, tuple[str, list[int]]]:
    """Each output's type, and its shape for one image. Names are those of /v1's fields."""
    flag: dict[str, tuple[str, list[int]]] = {
        "outlier": ("BOOL", []),
        "reasons": ("BYTES", []),
        "familiarity": ("FP32", []),
    }
    variances, classes = ["variance.data", "variance.model", "variance.total"], len(manifest.labels)
    if manifest.regression:
        arrays = ["mean", "interval.lower", "interval.upper", *variances]
        arrays += ["variance.residual", "variance.calibrated"]
        arrays += ["variance.last_layer"] * manifest.fitting.layers
        return dict.fromkeys(arrays, ("FP32", manifest.regression.shape)) | flag
    return {
        "class": ("BYTES", []),
        "class_index": ("INT64", []),
        "confidence": ("FP32", []),
        "pmf": ("FP32", [classes]),
        "top": ("BYTES", [min(TOP_CLASSES, classes)]),
        "decision": ("BYTES", []),
        **flag,
        **dict.fromkeys(variances * (options.method in ("adf", "dropout")), ("FP32", [classes])),
    }


def output(
    name: str, datatype: str, answers: list[Answer], binary: bool
) -> tuple[dict[str, Any], bytes]:
    values: NDArray[Any] = np.array([_field(answer, name) for answer in answers], _TYPES[datatype])
    tensor: dict[str, Any] = {"name": name, "datatype": datatype, "shape": values.shape}
    if not binary:
        return tensor | {"data": values.ravel().tolist()}, b""
    if datatype == "BYTES":
        texts = (text.encode() for text in values.flat)
        raw = b"".join(struct.pack("<I", len(text)) + text for text in texts)
    else:
        raw = values.tobytes()
    return tensor | {"parameters": {"binary_data_size": len(raw)}}, raw


def _field(answer: Any, name: str) -> Any:
    match name.split("."):
        case ["reasons"]:
            return ",".join(answer["reasons"])
        case ["decision"]:
            return answer["decision"] or ""  # A tensor cannot hold null.
        case ["top"]:
            return [candidate["class"] for candidate in answer["top"]]
        case [outer, inner]:
            return answer[outer][inner]
    return answer[name]


def _elements(body: bytes, start: int) -> Iterator[bytes]:
    while start < len(body):
        end = start + 4 + int.from_bytes(body[start : start + 4], "little")
        if end > len(body):
            raise _wrong("Each element of binary BYTES is a 4-byte length, and that many bytes.")
        yield body[start + 4 : end]
        start = end


def _wrong(message: str) -> DemurError:
    return UnprocessableError(message, "bad_inference_request")
