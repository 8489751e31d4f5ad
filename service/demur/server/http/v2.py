"""The routes of the Open Inference Protocol, which KServe's and Triton's clients speak."""

import asyncio
import io
import math
from typing import Any

import orjson
from fastapi import Request, Response

from demur import __version__
from demur.errors import DemurError, NotFoundError
from demur.images.preprocessing import wrong_frame_count
from demur.schema import Answer, Options
from demur.server.http import tensors
from demur.server.http.body import BodyReader, body_too_large
from demur.server.http.intake import Intake
from demur.server.http.json import INLINE_JSON_BYTES, MAX_JSON_BYTES
from demur.server.http.responses import json_response
from demur.server.inference.repository import ModelRepository
from demur.server.inference.served_model import ServedModel

_JSON_LENGTH = "inference-header-content-length"


class V2:
    def __init__(self, catalogue: ModelRepository, intake: Intake) -> None:
        self._catalogue, self._intake = catalogue, intake

    async def server_metadata(self) -> dict[str, Any]:
        """The server's name and extensions."""
        return {"name": "demur", "version": __version__, "extensions": ["binary_tensor_data"]}

    async def model_metadata(self, request: Request) -> dict[str, Any]:
        """A model's input and outputs."""
        predictor = self._pipeline(request).version.predictor
        outputs = tensors.outputs_of(predictor.manifest, Options()).items()
        shape = [-1] if predictor.manifest.input.frames == 1 else [-1, 2]
        return {
            "name": predictor.name,
            "versions": [predictor.manifest.version],
            "platform": "demur",
            "inputs": [{"name": tensors.INPUT, "datatype": "BYTES", "shape": shape}],
            "outputs": [
                {"name": n, "datatype": kind, "shape": [-1, *s]} for n, (kind, s) in outputs
            ],
        }

    async def model_ready(self, request: Request) -> dict[str, Any]:
        """A model that is listed is ready."""
        return {"name": self._pipeline(request).version.predictor.name, "ready": True}

    async def infer(self, request: Request) -> Response:
        """The input `image` holds image files: in the binary extension, or as base64. Options go
        in `parameters`. One bad image fails the request, since the protocol has no other way."""
        pipeline, body = self._pipeline(request), io.BytesIO()
        pipeline.check(Options())
        with BodyReader(request, self._intake) as exchange:
            stated = exchange.headers.get(_JSON_LENGTH.encode(), b"")[:18]

            def feed(chunk: bytes) -> None:
                body.write(chunk)
                size = int(stated) if stated.isdigit() else max(body.tell(), exchange.declared)
                if size > MAX_JSON_BYTES:
                    raise body_too_large("The JSON", MAX_JSON_BYTES)

            await exchange.read(feed)
            arguments = body.getvalue(), int(stated) if stated.isdigit() else body.tell()
            if body.tell() <= INLINE_JSON_BYTES:
                inference, files = tensors.read_inference(*arguments)
            else:
                inference, files = await asyncio.to_thread(tensors.read_inference, *arguments)
            del arguments
            body.close()
            options, manifest = inference.options, pipeline.version.predictor.manifest
            if (frames := math.prod(inference.inputs[0].shape[1:])) != manifest.input.frames:
                raise wrong_frame_count(manifest.input.frames, frames)
            offered = tensors.outputs_of(manifest, options)
            wanted = inference.wanted(offered)
            results = await pipeline.predict(files, options, False, request.scope["request_id"])
        answers: list[Answer] = []
        for index, result in enumerate(results):
            if isinstance(result, DemurError):
                return json_response(
                    {"error": f"Image {index}: {result}", "code": result.code}, result.status
                )
            answers.append(result)
        outputs = [tensors.output(name, offered[name][0], answers, wanted[name]) for name in wanted]
        return _reply(inference.id or request.scope["request_id"], answers[0], outputs)

    def _pipeline(self, request: Request) -> ServedModel:
        pipeline = self._catalogue[request.path_params["name"]]
        current = pipeline.version.predictor.manifest.version
        if (asked := request.path_params.get("version", current)) != current:
            raise NotFoundError(f"Version {current} is in service, not {asked!r}.", "unknown_model")
        return pipeline


def _reply(identity: str, first: Answer, outputs: list[tuple[dict[str, Any], bytes]]) -> Response:
    model, (described, raw) = first["model"], zip(*outputs, strict=True)
    reply = {
        "id": identity,
        "model_name": model["name"],
        "model_version": model["version"],
        "outputs": described,
    }
    if not any(raw):
        return json_response(reply)
    head = orjson.dumps(reply)
    return Response(
        b"".join([head, *raw]), 200, {_JSON_LENGTH: str(len(head))}, "application/octet-stream"
    )
