"""One model in service: admit a request, decode its uploads, and queue them for the network."""

import asyncio
from collections.abc import Sequence
from time import perf_counter

from demur.errors import DemurError
from demur.predictor import Arrival, Decoded, Predictor, Result, check_fusion
from demur.review.sampling import ReviewSampler
from demur.schema import Fused, Options
from demur.server.inference.admission import AdmissionQueue
from demur.server.inference.inputs import InputDecoder, group_inputs
from demur.server.inference.jobs import Fusing, Predicting, Views
from demur.server.inference.queues import ModelQueues
from demur.server.inference.resources import Resources
from demur.server.inference.version import ModelVersion

_UNCHARGED_ANSWER_BYTES = 256 * 2**10
"""The JSON of answers this small goes straight into the socket's buffer."""


class ServedModel:
    """A model's present version, and the requests that wait for it.

    Args:
        version: The first version to serve.
        resources: What the worker's models share.
        review: What keeps images for review, if any are kept.
    """

    def __init__(
        self, version: ModelVersion, resources: Resources, review: ReviewSampler | None = None
    ) -> None:
        self._name = version.predictor.name
        self._resources = resources
        self._review = review
        self._queues = ModelQueues(self._name, resources)
        self.switch_to(version)

    @property
    def predictor(self) -> Predictor:
        """The predictor of the version in service."""
        return self.version.predictor

    def switch_to(self, version: ModelVersion) -> None:
        """Serve new requests with this version."""
        self._queues.size_for(version.predictor)
        self.version = version

    def check(self, options: Options) -> None:
        """Refuse what can be refused before the body is read: wrong options, or a full queue."""
        self._queues.with_room(self.version.predictor, options)

    def check_fusion(self, others: Sequence["ServedModel"], options: Options) -> None:
        """Refuse what can be refused of a fusion before its views are read."""
        check_fusion([model.predictor for model in (self, *others)], 1, options)
        self._queues.costly.check_room()

    async def predict(
        self,
        uploads: list[bytes],
        options: Options,
        single: bool,
        request_id: str,
        version: ModelVersion | None = None,
    ) -> list[Result]:
        """Return an answer or an error for each image, or for each pair of frames.

        Call this in the request's own task, since large answers hold memory until that ends.

        Args:
            uploads: Image files or data URLs.
            options: The request's options.
            single: Whether the request must be for exactly one answer.
            request_id: What the review folder records for these images.
            version: The version that the request began with. The default is the one in service.

        Raises:
            DemurError: The options or the number of uploads are wrong, or there is no room.
        """
        version = version or self.version
        inputs = group_inputs(uploads, version.predictor, single)
        queue = self._queues.with_room(version.predictor, options)
        answer_bytes = len(inputs) * version.answer_bytes(options)
        if answer_bytes > _UNCHARGED_ANSWER_BYTES:
            await self._hold_until_sent(answer_bytes)

        work = Predicting(version, options)
        patient = len(inputs) > 1
        decoder = InputDecoder(self._resources.decoders, self._name, queue, patient)
        preprocessing = version.predictor.manifest.input
        # A batch goes at a time, so that one long request neither fills the queue nor jumps it.
        size = min(len(inputs), queue.batcher.max_size)
        results: list[Result] = []
        queue.admitted += size  # `admitting` would cost 1% of a small image's time.
        try:
            for start in range(0, len(inputs), size):
                images = await decoder.decode_all(inputs[start : start + size], preprocessing)
                results += await self._answer(queue, work, images, patient)
        finally:
            queue.admitted -= size

        if self._review:
            for frames, result in zip(inputs, results, strict=True):
                if not isinstance(result, DemurError):
                    self._review.offer(frames, result, options, request_id)
        return results

    async def fuse(
        self,
        others: Sequence["ServedModel"],
        uploads: list[bytes],
        options: Options,
        request_id: str,
    ) -> Fused:
        """Return one answer for several views. The work waits in this model's queue.

        Args:
            others: Further models, which see every view too.
            uploads: An image file or a data URL for each view.
            options: The request's options.
            request_id: What the review folder records for these images.

        Raises:
            DemurError: A view is not usable, these cannot be fused, or there is no room.
        """
        versions = [model.version for model in (self, *others)]
        predictors = [version.predictor for version in versions]
        check_fusion(predictors, len(uploads), options)
        queue = self._queues.costly
        queue.check_room()

        results: list[Fused | DemurError]
        with queue.admitting(len(uploads)):
            views = await self._decode_views(queue, predictors, uploads)
            results = await queue.batcher.submit(Fusing(versions, options), [views], views.count)
        (result,) = results
        if isinstance(result, DemurError):
            raise result
        if self._review:
            self._review.offer_fused(uploads, result, options, request_id)
        return result

    async def _hold_until_sent(self, amount: int) -> None:
        """Wait for memory for a request's answers. Its task ends once they have been sent."""
        request = asyncio.current_task()
        assert request is not None
        memory = self._resources.answer_memory
        await memory.acquire(amount, self._name)
        request.add_done_callback(lambda _: memory.release(amount, self._name))

    async def _answer(
        self,
        queue: AdmissionQueue,
        work: Predicting,
        images: list[Decoded | DemurError],
        patient: bool,
    ) -> list[Result]:
        """Run one batch. An image that could not be decoded keeps its error as its result."""
        readable = [image for image in images if not isinstance(image, DemurError)]
        results: list[Result]
        if not readable:
            results = []
        elif work.version.predictor.task.first_stage(work.options) is None:
            results = await queue.batcher.submit(work, readable)
        else:
            results = await self._queues.run_cascade(queue, work, readable, patient)

        if len(readable) == len(images):
            return results
        remaining = iter(results)
        return [image if isinstance(image, DemurError) else next(remaining) for image in images]

    async def _decode_views(
        self, queue: AdmissionQueue, predictors: list[Predictor], uploads: list[bytes]
    ) -> Views:
        """Decode every view for every model, or raise the first bad view's error."""
        started = perf_counter()
        decoder = InputDecoder(self._resources.decoders, self._name, queue, len(uploads) > 1)
        inputs = [[upload] for upload in uploads]
        pixels_by_model = []
        for predictor in predictors:
            pixels = []
            for image in await decoder.decode_all(inputs, predictor.manifest.input):
                if isinstance(image, DemurError):
                    raise image
                pixels.append(image.pixels)
            pixels_by_model.append(pixels)
        decoded = perf_counter()
        return Views(pixels_by_model, Arrival(decoded - started, decoded))
