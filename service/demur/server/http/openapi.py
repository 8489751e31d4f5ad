"""Describe the routes that read their own requests, which FastAPI cannot introspect.

Each `…_route` function returns keyword arguments for FastAPI's `add_api_route`.
"""

import re
from collections.abc import Iterable
from typing import Any

from starlette.responses import Response
from typing_extensions import TypedDict

from demur.images.decoding import FORMATS, MAX_PIXELS
from demur.schema import MAX_BODY_BYTES, Answer, Failure, Fused, Options
from demur.server.http.keys import OPEN_PATHS
from demur.server.http.multipart import FILE_FIELD, MAX_FILES
from demur.server.http.responses import NPZ_MEDIA_TYPE

V2_TAG = "Open Inference Protocol"

_FILE = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
_TEXT = {"type": "string", "description": "The file in base64, or as a data URL."}
_FORMAT = {"type": "string", "enum": ["json", "npz"], "description": "`npz` suits dense outputs."}
_ALSO = {"type": "array", "items": {"type": "string"}, "description": "Further models to fuse."}
_FAILURES = {
    400: "The body is empty or malformed.",
    404: "There is no such model.",
    408: "The body came too slowly.",
    413: f"The body is over {MAX_BODY_BYTES // 2**20} MiB or {MAX_FILES} files, or the image is "
    f"over {MAX_PIXELS:,} pixels.",
    415: f"The file is none of {', '.join(FORMATS)}, or the compression is not gzip or deflate.",
    422: "The image is damaged, or a form field or an option is wrong.",
    503: "The service is overloaded or stopping.",
}


class Batch(TypedDict):
    """A result for each file, in order."""

    results: list[Answer | Failure]


def failures(statuses: Iterable[int]) -> dict[int | str, dict[str, Any]]:
    """Return the descriptions of the error responses with these statuses."""
    return {status: {"model": Failure, "description": _FAILURES[status]} for status in statuses}


def prediction_route(path: str) -> dict[str, Any]:
    """Describe a route that ends in /predict, /predict/batch or /predict/fused."""
    options = Options.model_json_schema()["properties"]
    responses = failures(_FAILURES)
    response_model: Any
    if path.endswith("/batch"):
        summary = "Classify several images"
        operation_id = "predict_batch"
        response_model = Batch
        body = _several_files_body()
    elif path.endswith("/fused"):
        summary = "Classify one object from several views"
        operation_id = "predict_fused"
        response_model = Fused
        body = _several_files_body()
        options = {"gamma": options["gamma"], "also": _ALSO}
    else:
        summary = "Classify an image"
        operation_id = "predict"
        response_model = Answer
        body = _one_file_body()
        options["format"] = _FORMAT
        responses[200] = {"content": {NPZ_MEDIA_TYPE: {"schema": _FILE}}}

    if "{name}" in path:
        summary += " with a named model"
        operation_id += "_with_model"
    parameters = _path_parameters(path)
    parameters += [_query_parameter(name, field) for name, field in options.items()]
    return {
        "methods": ["POST"],
        "tags": ["Predictions"],
        "summary": summary,
        "operation_id": operation_id,
        "response_model": response_model,
        "responses": responses,
        "openapi_extra": {"parameters": parameters, "requestBody": body},
    }


def input_route(path: str) -> dict[str, Any]:
    """Describe the route that returns an image as the network gets it."""
    responses: dict[int, Any] = {200: {"content": {"image/png": {"schema": _FILE}}}}
    for status, description in _FAILURES.items():
        responses[status] = {"description": description, "content": {"application/json": {}}}
    return {
        "methods": ["POST"],
        "tags": ["Models"],
        "response_class": Response,
        "responses": responses,
        "openapi_extra": {"parameters": _path_parameters(path), "requestBody": _one_file_body()},
    }


def v2_model_route(model_path: str) -> dict[str, Any]:
    """Describe a route of the Open Inference Protocol that tells about a model."""
    return {
        "methods": ["GET"],
        "tags": [V2_TAG],
        "responses": failures([404]),
        "openapi_extra": {"parameters": _path_parameters(model_path)},
    }


def v2_infer_route(model_path: str) -> dict[str, Any]:
    """Describe the inference route of the Open Inference Protocol."""
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": ["BASE64"]}
    content = {"schema": {"type": "object"}, "example": {"inputs": [tensor]}}
    body = {"required": True, "content": {"application/json": content}}
    return {
        "methods": ["POST"],
        "tags": [V2_TAG],
        "responses": failures(_FAILURES),
        "openapi_extra": {"parameters": _path_parameters(model_path), "requestBody": body},
    }


def require_key(document: dict[str, Any]) -> None:
    """Edit an OpenAPI document to say that every route but the open ones needs an API key."""
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    failure = {"application/json": {"schema": {"$ref": "#/components/schemas/Failure"}}}
    for path in document["paths"].keys() - OPEN_PATHS:
        for operation in document["paths"][path].values():
            operation["security"] = [{"key": []}]
            operation["responses"]["401"] = {"description": "No valid key.", "content": failure}


def _one_file_body() -> dict[str, Any]:
    content = {
        "multipart/form-data": _with_file_field(_FILE),
        "application/json": _with_file_field(_TEXT),
        "application/octet-stream": {"schema": _FILE},
    }
    return {"required": True, "content": content}


def _several_files_body() -> dict[str, Any]:
    content = {
        "multipart/form-data": _with_file_field({"type": "array", "items": _FILE, "minItems": 1}),
        "application/json": _with_file_field({"type": "array", "items": _TEXT, "minItems": 1}),
    }
    return {"required": True, "content": content}


def _with_file_field(field: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "properties": {FILE_FIELD: field}, "required": [FILE_FIELD]}
    return {"schema": schema}


def _path_parameters(path: str) -> list[dict[str, Any]]:
    return [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]


def _query_parameter(name: str, field: dict[str, Any]) -> dict[str, Any]:
    # A query string cannot say null, so an optional value is just its own type.
    schema = field["anyOf"][0] if "anyOf" in field else field
    return {"name": name, "in": "query", "description": field["description"], "schema": schema}
