"""Turn one request's uploads into a network's inputs."""

import asyncio
from functools import cached_property
from time import perf_counter

from demur.errors import DemurError, OverloadedError, TooLargeError, UnprocessableError
from demur.images.preprocessing import Preprocessing, frame_count_error, stack_frames
from demur.images.sources import Pixels
from demur.predictor import Arrival, Decoded, Predictor
from demur.server.inference.admission import AdmissionQueue
from demur.server.inference.decoders import INLINE_BYTES, Decoders, LargeImage

Input = list[bytes]
"""The uploads for one answer: an image, or a pair of frames."""


def group_inputs(uploads: list[bytes], predictor: Predictor, single: bool) -> list[Input]:
    """Return the uploads for each answer.

    Args:
        uploads: A request's image files or data URLs.
        predictor: The model that they are for.
        single: Whether the request must be for exactly one answer.

    Raises:
        DemurError: There are too many uploads, or too few.
    """
    frames = predictor.manifest.input.frames
    count = len(uploads)
    if single and frames == 1 and count > 1:
        raise UnprocessableError(
            f"This route takes one file, not {count}: use …/predict/batch.", "several_files"
        )
    if count % frames != 0 or (single and count != frames):
        raise frame_count_error(frames, count)
    limit = predictor.task.max_answers
    if limit is not None and count // frames > limit:
        raise TooLargeError(
            f"This model's outputs are large, so a request may ask for {limit:,}: split it.",
            "too_many_files",
        )
    return [uploads[start : start + frames] for start in range(0, count, frames)]


class InputDecoder:
    """Decodes the inputs of one request, which has been admitted to a queue.

    Args:
        decoders: The worker's decoding threads.
        model: The name of the model whose share of them is used.
        queue: Where the inputs hold their places.
        patient: Whether the request has several inputs, and so must not be refused halfway.
    """

    def __init__(
        self, decoders: Decoders, model: str, queue: AdmissionQueue, patient: bool
    ) -> None:
        self._decoders = decoders
        self._model = model
        self._queue = queue
        self._patient = patient

    async def decode_all(
        self, inputs: list[Input], preprocessing: Preprocessing
    ) -> list[Decoded | DemurError]:
        """Return each input's pixels. A bad image is returned as an error, to fail alone.

        Raises:
            OverloadedError: There is no memory for a large image, and the request is not patient.
        """
        if len(inputs) == 1:
            return [await self._decode(inputs[0], preprocessing)]
        decodings = (self._decode(uploads, preprocessing) for uploads in inputs)
        # A task for each would cost as much as decoding a tiny image does.
        if all(len(uploads[0]) <= INLINE_BYTES for uploads in inputs):
            return [await decoding for decoding in decodings]
        return await asyncio.gather(*decodings)

    async def _decode(self, uploads: Input, preprocessing: Preprocessing) -> Decoded | DemurError:
        started = perf_counter()
        frames = []
        try:
            for upload in uploads:
                frame = await self._decoders.decode_if_small(upload, preprocessing, self._model)
                if isinstance(frame, LargeImage):
                    frame = await self._decode_large(upload, preprocessing, frame)
                frames.append(frame)
        except OverloadedError:
            raise
        except DemurError as error:
            return error.detached()
        decoded = perf_counter()
        return Decoded(stack_frames(frames), Arrival(decoded - started, decoded))

    async def _decode_large(
        self, upload: bytes, preprocessing: Preprocessing, image: LargeImage
    ) -> Pixels:
        with self._queue.making_way():
            async with self._turns:
                return await self._decoders.decode_large(
                    upload, preprocessing, image, self._model, self._patient
                )

    @cached_property
    def _turns(self) -> asyncio.Semaphore:
        """A batch queues only enough large images to fill the threads, so others get between."""
        return asyncio.Semaphore(self._decoders.threads + 1)
