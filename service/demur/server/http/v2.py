"""The endpoints of the Open Inference Protocol, which KServe's and Triton's clients speak."""

import asyncio
import io
from typing import Any

import orjson
from fastapi import Request, Response

from demur import __version__
from demur.errors import DemurError, NotFoundError, UnprocessableError
from demur.images.preprocessing import frame_count_error
from demur.schema import Answer, ModelId, Options
from demur.server.http import tensors
from demur.server.http.body import BodyReader
from demur.server.http.intake import Intake
from demur.server.http.json import INLINE_JSON_BYTES, check_json_size
from demur.server.http.responses import json_response
from demur.server.inference.repository import ModelRepository
from demur.server.inference.version import ModelVersion

_JSON_LENGTH_HEADER = "inference-header-content-length"
_MAX_LENGTH_DIGITS = 18


class V2Endpoints:
    """The endpoints under /v2. Their docstrings are shown at /docs."""

    def __init__(self, repository: ModelRepository, intake: Intake) -> None:
        self._repository = repository
        self._intake = intake

    async def server_metadata(self) -> dict[str, Any]:
        """Returns the server's name and extensions."""
        extensions = ["binary_tensor_data", "classification", "parameters"]
        return {"name": "demur", "version": __version__, "extensions": extensions}

    async def model_metadata(self, request: Request) -> dict[str, Any]:
        """Returns a model's input and outputs."""
        predictor = self._version(request).predictor
        frames = predictor.manifest.input.frames
        input_shape = [-1] if frames == 1 else [-1, frames]
        outputs = []
        for name, field in predictor.task.fields(Options()).items():
            outputs.append({"name": name, "datatype": field.datatype, "shape": [-1, *field.shape]})
        return {
            "name": predictor.name,
            "versions": [predictor.manifest.version],
            "platform": "demur",
            "inputs": [{"name": tensors.INPUT_NAME, "datatype": "BYTES", "shape": input_shape}],
            "outputs": outputs,
        }

    async def model_ready(self, request: Request) -> dict[str, Any]:
        """Answers 200 for every model in service."""
        return {"name": self._version(request).predictor.name, "ready": True}

    async def infer(self, request: Request) -> Response:
        """The input `image` holds image files: in the binary extension, or as base64. Options go
        in `parameters`. One bad image fails the request, since the protocol has no other way."""
        request_id = request.scope["request_id"]
        served_model = self._repository.get(request.path_params["name"])
        # Another version may come into service while the body is read.
        version = self._version(request)
        _refuse_options_in_query(request)
        served_model.check(Options())
        with BodyReader(request, self._intake) as body:
            inference, uploads = await _read_request(body)
            options = inference.options()
            predictor = version.predictor
            frames = predictor.manifest.input.frames
            if inference.frames != frames:
                raise frame_count_error(frames, inference.frames)
            wanted = inference.wanted_outputs(predictor.task.fields(options))
            results = await served_model.predict(
                uploads, options, single=False, request_id=request_id, version=version
            )

        answers: list[Answer] = []
        for index, result in enumerate(results):
            if isinstance(result, DemurError):
                content = {"error": f"Image {index}: {result}", "code": result.code}
                return json_response(content, result.status)
            answers.append(result)
        outputs = [tensors.encode_output(output, answers) for output in wanted]
        return _inference_response(inference.id or request_id, answers[0]["model"], outputs)

    def _version(self, request: Request) -> ModelVersion:
        version = self._repository.get(request.path_params["name"]).version
        current = version.predictor.manifest.version
        asked = request.path_params.get("version", current)
        if asked != current:
            raise NotFoundError(f"Version {current} is in service, not {asked!r}.", "unknown_model")
        return version


def _refuse_options_in_query(request: Request) -> None:
    """Refuse an option that is given as /v1 takes it, lest the caller think that it applied."""
    if not request.scope["query_string"]:
        return
    misplaced = request.query_params.keys() & Options.model_fields.keys()
    if misplaced:
        raise UnprocessableError(
            f"{min(misplaced)} is in the query string: under /v2, options go in `parameters`.",
            "invalid_option",
        )


async def _read_request(body: BodyReader) -> tuple[tensors.InferenceRequest, list[bytes]]:
    """Return the request's JSON, and its images. Binary data may follow JSON of a stated length."""
    header = body.headers.get(_JSON_LENGTH_HEADER.encode(), b"")[:_MAX_LENGTH_DIGITS]
    stated_length = int(header) if header.isdigit() else None
    buffer = io.BytesIO()

    def feed(chunk: bytes) -> None:
        buffer.write(chunk)
        if stated_length is None:
            check_json_size(max(buffer.tell(), body.declared_size))
        else:
            check_json_size(stated_length)

    await body.read(feed)
    content = buffer.getvalue()
    json_length = len(content) if stated_length is None else stated_length
    if len(content) <= INLINE_JSON_BYTES:
        return tensors.parse_request(content, json_length)
    return await asyncio.to_thread(tensors.parse_request, content, json_length)


def _inference_response(
    request_id: str, model: ModelId, outputs: list[tensors.EncodedOutput]
) -> Response:
    document = {
        "id": request_id,
        "model_name": model["name"],
        "model_version": model["version"],
        "outputs": [output.description for output in outputs],
    }
    binary_data = [output.binary_data for output in outputs]
    if not any(binary_data):
        return json_response(document)
    head = orjson.dumps(document)
    return Response(
        b"".join([head, *binary_data]),
        headers={_JSON_LENGTH_HEADER: str(len(head))},
        media_type="application/octet-stream",
    )
