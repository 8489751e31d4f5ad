"""Ask a running service for predictions. Nothing here loads torch."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Self, Unpack

import httpx

from demur.client.calls import Call, Service
from demur.client.replies import read_answer, read_fused, read_results
from demur.client.uploads import batches, uploads_of, uploads_of_views
from demur.errors import DemurError
from demur.images.sources import Frames, ImageLike
from demur.schema import Answer, Fused, OptionKeywords

_DEFAULT_URL = "http://127.0.0.1:8000"
_DEFAULT_PATIENCE = 120
_TIMEOUT = httpx.Timeout(300, connect=10)


class Client:
    """A connection to a service, which predicts as `demur.load(bundle)` does.

    A failure raises the same class of error as it would in process. A service that cannot be
    reached, or stays overloaded, raises UnavailableError.

    Args:
        url: The address of the service, or of one model on it.
        model: The model's name. It is needed if the service has several.
        api_key: The key to send, if the service requires one.
        patience: How many seconds a request may spend being told to try again.

    Raises:
        DemurError: The key cannot be sent in a header.
    """

    def __init__(
        self,
        url: str = _DEFAULT_URL,
        model: str | None = None,
        api_key: str | None = None,
        patience: float = _DEFAULT_PATIENCE,
    ) -> None:
        self._service = Service(url, model, api_key, patience)
        self._http = httpx.Client(headers=self._service.headers, timeout=_TIMEOUT)

    def predict(self, image: Frames, **options: Unpack[OptionKeywords]) -> Answer:
        """Return the answer for one image.

        Args:
            image: A path, a file's bytes, a Pillow image, a uint8 array, or a pair of frames.
            options: Overrides for this prediction.

        Raises:
            DemurError: The image or an option cannot be used, or the request failed.
        """
        call = self._service.predict(uploads_of(image), options)
        return read_answer(self._send(call))

    def predict_many(
        self, images: Iterable[Frames], **options: Unpack[OptionKeywords]
    ) -> Iterator[Answer | DemurError]:
        """Yield a result for each image, in order. One that fails yields its error.

        Args:
            images: Any number of images, each as for `predict`.
            options: Overrides for these predictions.

        Raises:
            DemurError: An option cannot be used, or a request failed.
        """
        for batch in batches(images):
            results = []
            if batch.files:
                call = self._service.predict_batch(batch.files, options)
                results = read_results(self._send(call))
            yield from batch.merge(results)

    def fuse(
        self,
        views: Sequence[ImageLike],
        also: Sequence[str] = (),
        **options: Unpack[OptionKeywords],
    ) -> Fused:
        """Return one prediction from several views of one object.

        Args:
            views: The images of the object.
            also: The names of further models, which see every view too.
            options: Overrides for this prediction. Fusion takes only `gamma`.

        Raises:
            DemurError: A view, a model or an option cannot be used, or the request failed.
        """
        call = self._service.fuse(uploads_of_views(views), also, options)
        return read_fused(self._send(call))

    def close(self) -> None:
        """Close the connections."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, call: Call) -> httpx.Response:
        while True:
            with call.explaining_failures():
                response = self._http.post(call.url, params=call.query, files=call.form)
            seconds = call.retry_delay(response)
            if seconds is None:
                return response
            time.sleep(seconds)


class AsyncClient:
    """The same as `Client`, with `await` and `async for`. Images are read on a thread."""

    def __init__(
        self,
        url: str = _DEFAULT_URL,
        model: str | None = None,
        api_key: str | None = None,
        patience: float = _DEFAULT_PATIENCE,
    ) -> None:
        self._service = Service(url, model, api_key, patience)
        self._http = httpx.AsyncClient(headers=self._service.headers, timeout=_TIMEOUT)

    async def predict(self, image: Frames, **options: Unpack[OptionKeywords]) -> Answer:
        """Return the answer for one image, as `Client.predict` does."""
        files = await asyncio.to_thread(uploads_of, image)
        call = self._service.predict(files, options)
        return read_answer(await self._send(call))

    async def predict_many(
        self, images: Iterable[Frames], **options: Unpack[OptionKeywords]
    ) -> AsyncIterator[Answer | DemurError]:
        """Yield a result for each image, as `Client.predict_many` does."""
        remaining = batches(images)
        while True:
            batch = await asyncio.to_thread(next, remaining, None)
            if batch is None:
                return
            results = []
            if batch.files:
                call = self._service.predict_batch(batch.files, options)
                results = read_results(await self._send(call))
            for result in batch.merge(results):
                yield result

    async def fuse(
        self,
        views: Sequence[ImageLike],
        also: Sequence[str] = (),
        **options: Unpack[OptionKeywords],
    ) -> Fused:
        """Return one prediction from several views, as `Client.fuse` does."""
        files = await asyncio.to_thread(uploads_of_views, views)
        call = self._service.fuse(files, also, options)
        return read_fused(await self._send(call))

    async def aclose(self) -> None:
        """Close the connections."""
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _send(self, call: Call) -> httpx.Response:
        while True:
            with call.explaining_failures():
                response = await self._http.post(call.url, params=call.query, files=call.form)
            seconds = call.retry_delay(response)
            if seconds is None:
                return response
            await asyncio.sleep(seconds)
