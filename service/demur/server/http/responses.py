"""Responses. Every failure has the same shape."""

import io
import logging
from typing import Any

import numpy as np
import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from demur.errors import DemurError, TooSlowError, UnauthorisedError, UnavailableError
from demur.schema import Answer, failure

NPZ_MEDIA_TYPE = "application/x-npz"
_CLIENT_CLOSED_REQUEST = 499  # nginx's status. Only the metrics and the log ever see it.

log = logging.getLogger("demur")


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    """Return content, which may hold NumPy arrays, as JSON."""
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, "application/json")


def npz_response(answer: Answer) -> Response:
    """Return an answer as a NumPy archive. Nested fields have names such as `variance.total`."""
    fields: dict[str, Any] = {}
    for name, value in answer.items():
        if isinstance(value, dict):
            for inner_name, inner_value in value.items():
                fields[f"{name}.{inner_name}"] = inner_value
        else:
            fields[name] = value

    arrays: dict[str, Any] = {}
    for name, value in fields.items():
        array = np.asarray(value)
        if not array.dtype.hasobject:  # A null or a list of objects would need a pickle.
            arrays[name] = array
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **arrays)
    return Response(archive.getvalue(), media_type=NPZ_MEDIA_TYPE)


def error_response(request: Request, error: Exception) -> Response:
    """Return the response for any exception. One that was not foreseen is logged, not shown."""
    if isinstance(error, DemurError):
        return json_response(failure(error), error.status, _headers_for(error))
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
    if isinstance(error, HTTPException):
        docs = request.scope.get("root_path", "") + "/docs"
        message = f"{error.detail}: {request.method} {request.scope['path']}. See {docs}."
        code = error.detail.lower().replace(" ", "_")
        headers = dict(error.headers or {})
        return json_response(failure(DemurError(message, code)), error.status_code, headers)

    request_id = request.scope["request_id"]
    fields = {"request_id": request_id}
    log.error("Request %s failed.", request_id, exc_info=error, extra={"fields": fields})
    internal = DemurError("The server failed: see its log.", "internal")
    return json_response(failure(internal), 500)


def _headers_for(error: DemurError) -> dict[str, str]:
    if isinstance(error, UnavailableError):
        return {"Retry-After": "1"}
    if isinstance(error, UnauthorisedError):
        return {"WWW-Authenticate": "Bearer"}
    if isinstance(error, TooSlowError):
        return {"Connection": "close"}
    return {}
