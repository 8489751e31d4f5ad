"""The messages of the Open Inference Protocol, with its extension for binary data."""

import math
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
import pydantic
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from demur.errors import DemurError, UnprocessableError
from demur.images.data_urls import as_data_url
from demur.schema import Answer, Options
from demur.server.http.json import parse_json
from demur.server.http.multipart import MAX_FILES, too_many_files
from demur.tasks.protocol import Field

INPUT_NAME = "image"
_DTYPES: dict[str, type] = {
    "BYTES": np.object_,
    "BOOL": np.bool_,
    "INT64": np.int64,
    "FP32": np.float32,
}
# In binary data, each element of type BYTES is preceded by its length.
_LENGTH = struct.Struct("<I")
# What clients and gateways add for their own purposes.
_FOREIGN_PARAMETERS = ("binary_data_output", "content_type", "headers", "priority", "timeout")


class InputParameters(BaseModel):
    binary_data_size: int | None = None


class RequestInput(BaseModel):
    """A tensor of image files, shaped (answers) or (answers, frames)."""

    name: Literal["image"]
    datatype: Literal["BYTES"]
    shape: list[int] = pydantic.Field(max_length=2)
    parameters: InputParameters | None = None
    data: list[str | list[str]] = []


class RequestOutput(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class InferenceRequest(BaseModel):
    """The JSON of a request."""

    id: str | None = None
    inputs: tuple[RequestInput]
    outputs: list[RequestOutput] | None = None
    parameters: dict[str, Any] | None = None

    @property
    def frames(self) -> int:
        """The number of images for each answer."""
        return math.prod(self.inputs[0].shape[1:])

    def options(self) -> Options:
        """Return the options among the parameters, or raise UnprocessableError."""
        given = self.parameters or {}
        own = {name: value for name, value in given.items() if name not in _FOREIGN_PARAMETERS}
        return Options.parse(own)

    def wanted_outputs(self, offered: Collection[str]) -> dict[str, bool]:
        """Return the names of the outputs to give, and whether each is to be binary.

        Raises:
            UnprocessableError: The request names an output that is not offered.
        """
        parameters = self.parameters or {}
        binary_by_default = bool(parameters.get("binary_data_output"))
        if not self.outputs:
            return dict.fromkeys(offered, binary_by_default)

        wanted = {}
        for output in self.outputs:
            own_parameters = output.parameters or {}
            wanted[output.name] = own_parameters.get("binary_data", binary_by_default)
        unknown = wanted.keys() - set(offered)
        if unknown:
            raise _bad_request(f"There is no output {min(unknown)!r}: use {', '.join(offered)}.")
        return wanted


@dataclass(frozen=True)
class EncodedOutput:
    """An output tensor: its entry in the response's JSON, and any bytes that follow the JSON."""

    description: dict[str, Any]
    binary_data: bytes = b""


def parse_request(body: bytes, json_length: int) -> tuple[InferenceRequest, list[bytes]]:
    """Return a request's JSON, and its images as files or data URLs.

    Raises:
        DemurError: The request is malformed, or holds too many images.
    """
    request = _validate(parse_json(body[:json_length]))
    (tensor,) = request.inputs
    count = math.prod(tensor.shape)
    if count > MAX_FILES:
        raise too_many_files("The input's shape is too large")

    binary_size = tensor.parameters.binary_data_size if tensor.parameters else None
    if binary_size:
        following = len(body) - json_length
        if binary_size != following:
            raise _bad_request(f"binary_data_size is {binary_size}, but {following} bytes follow.")
        # One element too many is enough to show that the shape is wrong.
        uploads = list(islice(_binary_elements(body, json_length), max(count, 0) + 1))
    else:
        uploads = [as_data_url(text) for text in _text_elements(tensor)]

    if not uploads or len(uploads) != count:
        raise _bad_request(
            f"The input is shaped {tensor.shape}, which does not fit the images in it."
        )
    return request, uploads


def encode_output(name: str, field: Field, answers: list[Answer], is_binary: bool) -> EncodedOutput:
    """Return one field of all the answers as a tensor."""
    datatype = field.datatype
    rows = [_field_value(answer, name, field) for answer in answers]
    values: NDArray[Any] = np.array(rows, _DTYPES[datatype])
    description: dict[str, Any] = {"name": name, "datatype": datatype, "shape": values.shape}
    if not is_binary:
        description["data"] = values.ravel().tolist()
        return EncodedOutput(description)

    if datatype == "BYTES":
        elements = [text.encode() for text in values.flat]
        binary_data = b"".join(_LENGTH.pack(len(element)) + element for element in elements)
    else:
        binary_data = values.tobytes()
    description["parameters"] = {"binary_data_size": len(binary_data)}
    return EncodedOutput(description, binary_data)


def _validate(document: Any) -> InferenceRequest:
    try:
        return InferenceRequest.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        location = ".".join(map(str, fault["loc"])) or "its top"
        raise _bad_request(
            f"The request is wrong at {location} ({fault['msg']}). Send one input, named "
            f"{INPUT_NAME!r}, of type BYTES, with an image file in each element."
        ) from error


def _text_elements(tensor: RequestInput) -> Iterator[str]:
    for row in tensor.data:
        if isinstance(row, str):
            yield row
        else:
            yield from row


def _binary_elements(body: bytes, position: int) -> Iterator[bytes]:
    while position < len(body):
        start = position + _LENGTH.size
        end = start + int.from_bytes(body[position:start], "little")
        if end > len(body):
            raise _bad_request(
                "Each element of binary BYTES is a 4-byte length, and that many bytes."
            )
        yield body[start:end]
        position = end


def _field_value(answer: Any, name: str, field: Field) -> Any:
    """Return a field of an answer in a form that a tensor can hold."""
    value = answer
    for key in name.split("."):
        value = value[key]
    if field.convert is None:
        return value
    return field.convert(value)


def _bad_request(message: str) -> DemurError:
    return UnprocessableError(message, "bad_inference_request")
