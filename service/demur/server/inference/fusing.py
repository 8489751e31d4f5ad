"""Fusion's own queue. Each request is one job, since it may use several models."""

from collections.abc import Sequence
from time import perf_counter

from demur.fusion import check_fusion, fuse_pixels
from demur.images.sources import Pixels
from demur.predictor import Predictor
from demur.schema import Fused, Options, milliseconds
from demur.server.inference.admission import AdmissionQueue
from demur.server.inference.batching import Batcher
from demur.server.inference.decoders import Decoders

_Job = tuple[Sequence[Predictor], list[list[Pixels]]]


class Fusing:
    def __init__(self, decoders: Decoders, queue_seconds: float) -> None:
        self._decoders = decoders
        self._lane = AdmissionQueue(Batcher(_run, 1, lambda: None), queue_seconds)

    async def fuse(
        self, predictors: Sequence[Predictor], uploads: list[bytes], options: Options
    ) -> Fused:
        check_fusion(predictors, len(uploads), options)
        self._lane.check_room()
        self._lane.admitted += 1
        try:
            start = perf_counter()
            pixels = [
                [await self._decoders.decode(upload, p.manifest.input) for upload in uploads]
                for p in predictors
            ]
            decoded = perf_counter()
            answers: list[Fused] = await self._lane.batcher.submit(options, [(predictors, pixels)])
        finally:
            self._lane.admitted -= 1
        (answer,) = answers
        latency, total = answer["latency_ms"], milliseconds(perf_counter() - start)
        latency["decode"] = milliseconds(decoded - start)
        latency["queue"] = round(max(0, total - latency["total"] - latency["decode"]), 3)
        latency["total"] = total
        return answer


def _run(options: Options, jobs: list[_Job]) -> list[Fused]:
    return [fuse_pixels(*job, options) for job in jobs]
