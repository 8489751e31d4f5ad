"""JSON replies. Every failure has the same shape."""

import logging
from typing import Any

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from demur.errors import DemurError, TooSlowError, UnauthorisedError, UnavailableError
from demur.schema import failure

_CLIENT_CLOSED_REQUEST = 499  # nginx's status. Only the metrics ever see it.

log = logging.getLogger("demur")


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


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
    log.error("A request failed unexpectedly.", exc_info=error)
    return json_response(failure(DemurError("The server failed: see its log.", "internal")), 500)
