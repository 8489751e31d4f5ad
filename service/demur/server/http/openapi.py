"""Describe the prediction routes, which read their own requests and so cannot be introspected."""

import re
from collections.abc import Iterable
from typing import Any

from starlette.responses import Response
from typing_extensions import TypedDict

from demur.images.decoding import FORMATS, MAX_PIXELS
from demur.schema import MAX_BODY_BYTES, Answer, Failure, Fused, Options
from demur.server.http.keys import OPEN_PATHS
from demur.server.http.multipart import FIELD, MAX_FILES
from demur.server.http.responses import NPZ

V2 = "Open Inference Protocol"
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
    415: f"The file is none of {', '.join(FORMATS)}.",
    422: "The image is damaged, or a form field or an option is wrong.",
    503: "The service is overloaded or stopping.",
}


class Batch(TypedDict):
    """A result for each file, in order."""

    results: list[Answer | Failure]


_KINDS: dict[str, tuple[str, Any]] = {
    "": ("Classify an image", Answer),
    "batch": ("Classify several images", Batch),
    "fused": ("Classify one object from several views", Fused),
}


def failures(statuses: Iterable[int]) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Failure, "description": _FAILURES[status]} for status in statuses}


def prediction_route(path: str) -> dict[str, Any]:
    """Arguments for FastAPI's `add_api_route`."""
    kind, named = path.partition("/predict")[2].lstrip("/"), "{name}" in path
    summary, reply = _KINDS[kind]
    options, responses = Options.model_json_schema()["properties"], failures(_FAILURES)
    if kind == "fused":
        options = {"gamma": options["gamma"], "also": _ALSO}
    elif not kind:
        options["format"], responses[200] = _FORMAT, {"content": {NPZ: {"schema": _FILE}}}
    return {
        "methods": ["POST"],
        "tags": ["Predictions"],
        "summary": summary + " with a named model" * named,
        "operation_id": f"predict_{kind}".rstrip("_") + "_with_model" * named,
        "response_model": reply,
        "responses": responses,
        "openapi_extra": {
            "parameters": _in_path(path) + [_query(*option) for option in options.items()],
            "requestBody": _body(several=bool(kind)),
        },
    }


def input_route(path: str) -> dict[str, Any]:
    return {
        "methods": ["POST"],
        "tags": ["Models"],
        "response_class": Response,
        "responses": {
            200: {"content": {"image/png": {"schema": _FILE}}},
            **{
                status: {"description": text, "content": {"application/json": {}}}
                for status, text in _FAILURES.items()
            },
        },
        "openapi_extra": {"parameters": _in_path(path), "requestBody": _body(several=False)},
    }


def protocol_route(path: str) -> dict[str, Any]:
    extra: dict[str, Any] = {"parameters": _in_path(path)}
    if posted := path.endswith("/infer"):
        tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": ["BASE64"]}
        body = {"schema": {"type": "object"}, "example": {"inputs": [tensor]}}
        extra["requestBody"] = {"required": True, "content": {"application/json": body}}
    return {
        "methods": ["POST" if posted else "GET"],
        "tags": [V2],
        "responses": failures(_FAILURES if posted else [404]),
        "openapi_extra": extra,
    }


def require_key(document: dict[str, Any]) -> None:
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    failure = {"application/json": {"schema": {"$ref": "#/components/schemas/Failure"}}}
    for path in document["paths"].keys() - OPEN_PATHS:
        for operation in document["paths"][path].values():
            operation["security"] = [{"key": []}]
            operation["responses"]["401"] = {"description": "No valid key.", "content": failure}


def _body(several: bool) -> dict[str, Any]:
    bodies: dict[str, Any] = {}
    for kind, file in {"multipart/form-data": _FILE, "application/json": _TEXT}.items():
        field = {"type": "array", "items": file, "minItems": 1} if several else file
        bodies[kind] = {
            "schema": {"type": "object", "properties": {FIELD: field}, "required": [FIELD]}
        }
    if not several:
        bodies["application/octet-stream"] = {"schema": _FILE}
    return {"required": True, "content": bodies}


def _in_path(path: str) -> list[dict[str, Any]]:
    names = re.findall(r"{(\w+)}", path)
    return [
        {"name": n, "in": "path", "required": True, "schema": {"type": "string"}} for n in names
    ]


def _query(name: str, field: dict[str, Any]) -> dict[str, Any]:
    # A query string cannot say null, so an optional value is just its own type.
    schema = field["anyOf"][0] if "anyOf" in field else field
    return {"name": name, "in": "query", "description": field["description"], "schema": schema}
