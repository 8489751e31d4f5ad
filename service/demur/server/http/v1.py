"""demur's own routes."""

import asyncio
import io
from functools import lru_cache
from urllib.parse import parse_qsl

from fastapi import Request, Response
from pydantic import Field
from starlette.responses import HTMLResponse
from typing_extensions import TypedDict

from demur.bundle.manifest import Manifest
from demur.errors import DemurError, UnprocessableError
from demur.images.preprocessing import stored
from demur.schema import Options, failure
from demur.server.http.body import BodyReader
from demur.server.http.intake import Intake
from demur.server.http.responses import error_response, json_response, npz_response
from demur.server.http.uploads import read_files
from demur.server.inference.decoders import Decoders
from demur.server.inference.fusing import Fusing
from demur.server.inference.repository import ModelRepository
from demur.server.inference.served_model import Result


class Model(Manifest):
    """A bundle in service: its manifest, and where it runs."""

    name: str
    hardware: str = Field(description="What runs the network and the sampling.")


class Models(TypedDict):
    models: list[Model]


class V1:
    def __init__(
        self, catalogue: ModelRepository, intake: Intake, decoders: Decoders, queue_seconds: float
    ) -> None:
        self._catalogue, self._intake, self._decoders = catalogue, intake, decoders
        self._fusing = Fusing(decoders, queue_seconds)

    async def predict(self, request: Request) -> Response:
        """Send the file as the raw body, as the multipart field `file`, or as base64 in JSON. A
        model of two frames takes two fields."""
        options, as_npz = _options(request.scope["query_string"])
        (result,) = await self._results(request, options, single=True)
        if isinstance(result, DemurError):
            return error_response(request, result)
        return npz_response(result) if as_npz else json_response(result)

    async def predict_batch(self, request: Request) -> Response:
        """Send each image as a multipart field `file`, or a list of base64 in JSON. One that fails
        does not fail the rest."""
        options, as_npz = _options(request.scope["query_string"])
        if as_npz:
            raise UnprocessableError(
                "format=npz gives one answer: use …/predict.", "invalid_option"
            )
        results = await self._results(request, options, single=False)
        return json_response(
            {"results": [failure(r) if isinstance(r, DemurError) else r for r in results]}
        )

    async def predict_fused(self, request: Request) -> Response:
        """Send several views of one object, as for a batch, and get one prediction. Unfamiliar
        views are left out."""
        query = parse_qsl(request.scope["query_string"].decode("latin-1"), keep_blank_values=True)
        names = [request.path_params.get("name"), *(value for key, value in query if key == "also")]
        predictors = list(dict.fromkeys(self._catalogue[name].version.predictor for name in names))
        options = Options.parse({key: value for key, value in query if key != "also"})
        with BodyReader(request, self._intake) as exchange:
            files = await read_files(exchange, single=False)
            return json_response(await self._fusing.fuse(predictors, files, options))

    async def model_input(self, request: Request) -> Response:
        """A PNG of an image as the network gets it, after orientation, resizing and cropping."""
        manifest = self._catalogue[request.path_params["name"]].version.predictor.manifest
        with BodyReader(request, self._intake) as exchange:
            file, *_ = await read_files(exchange, single=True)
            pixels = await self._decoders.decode(file, manifest.input)
        await asyncio.to_thread(stored(pixels).save, png := io.BytesIO(), "PNG")
        return Response(png.getvalue(), media_type="image/png")

    def model_report(self, name: str) -> Response:
        """The report that export wrote."""
        # A bundle may come from anywhere, so its HTML gets no scripts and no part in this origin.
        policy = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
        return HTMLResponse(
            self._catalogue.report(name), headers={"Content-Security-Policy": policy}
        )

    async def list_models(self) -> Models:
        """Every model in service."""
        return {"models": [await self.describe_model(name) for name in self._catalogue.pipelines]}

    async def describe_model(self, name: str) -> Model:
        """A model's labels, input, thresholds and measured quality."""
        predictor = self._catalogue[name].version.predictor
        return Model(name=name, hardware=predictor.hardware, **dict(predictor.manifest))

    async def _results(self, request: Request, options: Options, single: bool) -> list[Result]:
        pipeline = self._catalogue[request.path_params.get("name")]
        pipeline.check(options)
        with BodyReader(request, self._intake) as exchange:
            files = await read_files(exchange, single)
            return await pipeline.predict(files, options, single, request.scope["request_id"])


@lru_cache(maxsize=256)
def _options(query: bytes) -> tuple[Options, bool]:
    """And whether the answer is wanted as an .npz file."""
    values = dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True))
    if (form := values.pop("format", "json")) not in ("json", "npz"):
        raise UnprocessableError(f"format is json or npz, not {form!r}.", "invalid_option")
    return Options.parse(values), form == "npz"
