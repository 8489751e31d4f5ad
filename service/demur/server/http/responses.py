"""Replies. Every failure has the same shape."""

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

NPZ = "application/x-npz"
_CLIENT_CLOSED_REQUEST = 499  # nginx's status. Only the metrics ever see it.

log = logging.getLogger("demur")


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, "application/json")


def npz_response(answer: Answer) -> Response:
    """Each field as an array; those inside another have names such as `variance.total`."""
    arrays: dict[str, Any] = {}
    for name, value in answer.items():
        if isinstance(value, dict):
            arrays |= {f"{name}.{key}": part for key, part in value.items()}
        elif name != "top" and value is not None:  # These two would need pickle.
            arrays[name] = value
    np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
    return Response(file.getvalue(), media_type=NPZ)


def error_response(request: Request, error: Exception) -> Response:
    match error:
        case UnavailableError():
            return json_response(failure(error), error.status, {"Retry-After": "1"})
        case UnauthorisedError():
            return json_response(failure(error), error.status, {"WWW-Authenticate": "Bearer"})
        case TooSlowError():
            return json_response(failure(error), error.status, {"Connection": "close"})
        case DemurError():
            return json_response(failure(error), error.status)
        case ClientDisconnect():
            return Response(status_code=_CLIENT_CLOSED_REQUEST)
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path']}. See /docs."
            unrouted = DemurError(message, error.detail.lower().replace(" ", "_"))
            return json_response(failure(unrouted), error.status_code, dict(error.headers or {}))
    fields = {"request_id": request.scope["request_id"]}
    log.error("Request %s failed.", fields["request_id"], exc_info=error, extra={"fields": fields})
    return json_response(failure(DemurError("The server failed: see its log.", "internal")), 500)
