"""The messages of the Open Inference Protocol, with the binary and classification extensions."""

import difflib
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

import numpy as np
import pydantic
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, ValidationError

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
_MAX_PARAMETERS = 64
_LONGEST_OPTION = 16
_MISSPELLING_SIMILARITY = 0.8


class InputParameters(BaseModel):
    binary_data_size: int | None = None


class RequestInput(BaseModel):
    """A tensor of image files, shaped (answers) or (answers, frames)."""

    name: Literal["image"]
    datatype: Literal["BYTES"]
    shape: list[int] = pydantic.Field(max_length=2)
    parameters: InputParameters | None = None
    data: list[str | list[str]] = []


class OutputParameters(BaseModel):
    binary_data: bool | None = None
    classification: int = pydantic.Field(
        default=0, ge=0, validation_alias=AliasChoices("classification", "class_count")
    )
    """The protocol's name for what tritonclient calls `class_count`."""


class RequestOutput(BaseModel):
    name: str
    parameters: OutputParameters | None = None


@dataclass(frozen=True)
class WantedOutput:
    """A field of the answers, and the form in which it is to be given."""

    name: str
    field: Field
    is_binary: bool
    class_count: int = 0
    """If not zero, only this many of the highest values are given, as `VALUE:INDEX:LABEL`."""


class InferenceRequest(BaseModel):
    """The JSON of a request."""

    id: str | None = None
    inputs: tuple[RequestInput]
    outputs: list[RequestOutput] | None = None
    parameters: dict[str, Any] | None = pydantic.Field(default=None, max_length=_MAX_PARAMETERS)

    @property
    def frames(self) -> int:
        """The number of images for each answer."""
        return math.prod(self.inputs[0].shape[1:])

    def options(self) -> Options:
        """Return the options among the parameters, or raise UnprocessableError."""
        given = self.parameters or {}
        own = {name: value for name, value in given.items() if _is_meant_as_option(name)}
        return Options.parse(own)

    def wanted_outputs(self, offered: Mapping[str, Field]) -> list[WantedOutput]:
        """Return the outputs to give.

        Raises:
            UnprocessableError: An output is not offered, or has no classes to count.
        """
        parameters = self.parameters or {}
        binary_by_default = bool(parameters.get("binary_data_output"))
        if not self.outputs:
            return [WantedOutput(name, field, binary_by_default) for name, field in offered.items()]

        # An output that is named twice is given once.
        forms = {output.name: output.parameters or OutputParameters() for output in self.outputs}
        wanted = []
        for name, form in forms.items():
            if name not in offered:
                raise _bad_request(f"There is no output {name!r}: use {', '.join(offered)}.")
            field = offered[name]
            if form.classification and field.labels is None:
                raise _bad_request(
                    f"The output {name!r} is not a probability for each class: ask for it without "
                    "`classification` or `class_count`."
                )
            is_binary = binary_by_default if form.binary_data is None else form.binary_data
            wanted.append(WantedOutput(name, field, is_binary, form.classification))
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


def encode_output(output: WantedOutput, answers: list[Answer]) -> EncodedOutput:
    """Return one field of all the answers as a tensor."""
    field = output.field
    datatype = field.datatype
    rows = [_field_value(answer, output.name, field) for answer in answers]
    if output.class_count:
        assert field.labels is not None
        datatype = "BYTES"
        rows = [_highest_classes(row, field.labels, output.class_count) for row in rows]
    elif field.shape == [-1]:
        rows = _padded(rows)

    values: NDArray[Any] = np.array(rows, _DTYPES[datatype])
    description: dict[str, Any] = {"name": output.name, "datatype": datatype, "shape": values.shape}
    if not output.is_binary:
        description["data"] = values.ravel().tolist()
        return EncodedOutput(description)

    if datatype == "BYTES":
        elements = [text.encode() for text in values.flat]
        binary_data = b"".join(_LENGTH.pack(len(element)) + element for element in elements)
    else:
        binary_data = values.tobytes()
    description["parameters"] = {"binary_data_size": len(binary_data)}
    return EncodedOutput(description, binary_data)


def _is_meant_as_option(name: str) -> bool:
    """Return whether a parameter is an option, or so like one that it must be a misspelling.

    Clients, gateways and tracers add parameters of their own, which are passed over.
    """
    return len(name) <= _LONGEST_OPTION and _resembles_an_option(name.lower())


@lru_cache(maxsize=256)
def _resembles_an_option(name: str) -> bool:
    return bool(difflib.get_close_matches(name, Options.model_fields, 1, _MISSPELLING_SIMILARITY))


def _validate(document: Any) -> InferenceRequest:
    try:
        return InferenceRequest.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        location = ".".join(map(str, fault["loc"])) or "its top"
        message = f"The request is wrong at {location} ({fault['msg']})."
        if not location.startswith(("outputs", "parameters")):
            message += (
                f" Send one input, named {INPUT_NAME!r}, of type BYTES, with an image file in each "
                "element."
            )
        raise _bad_request(message) from error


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
        # A list of objects, such as `top`, gives the value of each.
        value = [item[key] for item in value] if isinstance(value, list) else value[key]
    if field.convert is None:
        return value
    return field.convert(value)


def _highest_classes(values: Sequence[float], labels: Sequence[str], count: int) -> list[str]:
    indices = np.argsort(np.negative(values), kind="stable")[:count]
    return [f"{values[index]:f}:{index}:{labels[index]}" for index in indices]


def _padded(rows: list[list[str]]) -> list[list[str]]:
    """Return lists of names, each filled up with empty ones to the length of the longest."""
    width = max(len(row) for row in rows)
    return [row + [""] * (width - len(row)) for row in rows]


def _bad_request(message: str) -> DemurError:
    return UnprocessableError(message, "bad_inference_request")
