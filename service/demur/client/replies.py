"""Turn the service's replies into the answers and the errors that a predictor would give.

Each `read_…` function raises the error that the reply holds, or UnavailableError if the reply is
not demur's.
"""

from typing import Any, cast

import httpx

from demur.errors import DemurError, TooLargeError, UnavailableError, error_for
from demur.schema import Answer, Fused
from demur.tasks.presentation import presenter_for

_GATEWAY_STATUSES = (502, 503, 504)


def read_answer(response: httpx.Response) -> Answer:
    """Return the answer in a reply from …/predict."""
    return _as_answer(_read_document(response, "outlier"))


def read_fused(response: httpx.Response) -> Fused:
    """Return the answer in a reply from …/predict/fused."""
    return cast(Fused, read_answer(response))


def read_results(response: httpx.Response) -> list[Answer | DemurError]:
    """Return an answer or an error for each image in a reply from …/predict/batch."""
    results: list[Answer | DemurError] = []
    for item in _read_document(response, "results")["results"]:
        if "error" in item:
            results.append(error_for(None, item["code"], item["error"]))
        else:
            results.append(_as_answer(item))
    return results


def _read_document(response: httpx.Response, expected_key: str) -> dict[str, Any]:
    try:
        document = response.json()
    except ValueError as error:
        raise _not_demur(response) from error
    if not isinstance(document, dict):
        raise _not_demur(response)
    if "error" in document and "code" in document:
        raise error_for(response.status_code, document["code"], document["error"])
    if expected_key not in document:
        raise _not_demur(response)
    return document


def _as_answer(document: dict[str, Any]) -> Answer:
    return cast(Answer, presenter_for(document).from_json(document))


def _not_demur(response: httpx.Response) -> DemurError:
    if response.status_code == TooLargeError.status:
        return TooLargeError(
            f"A proxy at {response.url} refused the request as too large: raise its limit, which "
            "in nginx is client_max_body_size.",
            "body_too_large",
        )
    if response.status_code in _GATEWAY_STATUSES:
        return UnavailableError(
            f"A proxy at {response.url} answered {response.status_code}: the service behind it is "
            "down, or took longer than the proxy allows.",
            "unreachable",
        )
    return UnavailableError(
        f"{response.url} answered {response.status_code}, and not as demur does: check the URL.",
        "unreachable",
    )
