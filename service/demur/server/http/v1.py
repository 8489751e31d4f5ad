"""demur's own endpoints. Their docstrings are shown at /docs."""

import asyncio
import io
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import parse_qsl

from fastapi import Request, Response
from starlette.responses import HTMLResponse

from demur.errors import DemurError, UnprocessableError
from demur.images.sources import stored
from demur.predictor import Result
from demur.schema import Answer, Failure, Options, failure
from demur.server.http.body import BodyReader
from demur.server.http.descriptions import Model, Models, describe
from demur.server.http.intake import Intake
from demur.server.http.responses import error_response, json_response, npz_response
from demur.server.http.uploads import read_uploads
from demur.server.inference.decoders import Decoders
from demur.server.inference.repository import ModelRepository

# A bundle may come from anywhere, so its HTML gets no scripts and no part in this origin.
_REPORT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class V1Endpoints:
    """The endpoints under /v1."""

    def __init__(self, repository: ModelRepository, intake: Intake, decoders: Decoders) -> None:
        self._repository = repository
        self._intake = intake
        self._decoders = decoders

    async def predict(self, request: Request) -> Response:
        """Send the file as the raw body, as the multipart field `file`, or as base64 in JSON. A
        model of two frames takes two fields."""
        query = _parse_query(request.scope["query_string"])
        (result,) = await self._predict_uploads(request, query.options, single=True)
        if isinstance(result, DemurError):
            return error_response(request, result)
        if query.format == "npz":
            return npz_response(result)
        return json_response(result)

    async def predict_batch(self, request: Request) -> Response:
        """Send each image as a multipart field `file`, or a list of base64 in JSON. One that fails
        does not fail the rest."""
        query = _parse_query(request.scope["query_string"])
        if query.format == "npz":
            raise UnprocessableError(
                "format=npz gives one answer: use …/predict.", "invalid_option"
            )
        results = await self._predict_uploads(request, query.options, single=False)
        return json_response({"results": [_answer_or_failure(result) for result in results]})

    async def predict_fused(self, request: Request) -> Response:
        """Send several views of one object, as for a batch, and get one prediction. Unfamiliar
        views are left out."""
        names = [request.path_params.get("name")]
        values = {}
        for key, value in _query_items(request.scope["query_string"]):
            if key == "also":
                names.append(value)
            else:
                values[key] = value
        # A model that is named twice is used once.
        first, *others = dict.fromkeys(self._repository.get(name) for name in names)
        options = Options.parse(values)
        first.check_fusion(others, options)
        with BodyReader(request, self._intake) as body:
            uploads = await read_uploads(body, single=False)
            answer = await first.fuse(others, uploads, options, request.scope["request_id"])
        return json_response(answer)

    async def model_input(self, request: Request) -> Response:
        """Returns a PNG of an image as the network gets it, after orientation, resizing and
        cropping."""
        served_model = self._repository.get(request.path_params["name"])
        preprocessing = served_model.predictor.manifest.input
        with BodyReader(request, self._intake) as body:
            uploads = await read_uploads(body, single=True)
            pixels = await self._decoders.decode(uploads[0], preprocessing)
        png = io.BytesIO()
        await asyncio.to_thread(stored(pixels).save, png, "PNG")
        return Response(png.getvalue(), media_type="image/png")

    def model_report(self, name: str) -> Response:
        """Returns the report that export wrote."""
        report = self._repository.read_report(name)
        return HTMLResponse(report, headers={"Content-Security-Policy": _REPORT_POLICY})

    async def list_models(self) -> Models:
        """Returns every model in service."""
        return {"models": [await self.describe_model(name) for name in self._repository.models]}

    async def describe_model(self, name: str) -> Model:
        """Returns a model's labels, input, thresholds and measured quality."""
        return describe(self._repository.get(name).predictor)

    async def _predict_uploads(
        self, request: Request, options: Options, single: bool
    ) -> list[Result]:
        served_model = self._repository.get(request.path_params.get("name"))
        served_model.check(options)
        with BodyReader(request, self._intake) as body:
            uploads = await read_uploads(body, single)
            return await served_model.predict(uploads, options, single, request.scope["request_id"])


@dataclass(frozen=True)
class _Query:
    options: Options
    format: str


@lru_cache(maxsize=256)
def _parse_query(query_string: bytes) -> _Query:
    values = dict(_query_items(query_string))
    wanted_format = values.pop("format", "json")
    if wanted_format not in ("json", "npz"):
        raise UnprocessableError(f"format is json or npz, not {wanted_format!r}.", "invalid_option")
    return _Query(Options.parse(values), wanted_format)


def _query_items(query_string: bytes) -> list[tuple[str, str]]:
    return parse_qsl(query_string.decode("latin-1"), keep_blank_values=True)


def _answer_or_failure(result: Result) -> Answer | Failure:
    return failure(result) if isinstance(result, DemurError) else result
