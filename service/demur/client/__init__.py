"""Ask a running service for predictions. Nothing here loads torch."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, Self

import httpx

from demur.client.calls import Call, Service, batches, result_of, uploads_of
from demur.errors import DemurError
from demur.images.preprocessing import Frames, ImageLike
from demur.schema import Answer, Fused


class Client:
    """It predicts as `demur.load(bundle)` does. Options are those of the query string.

    `patience` is how many seconds a request may spend being told to try again.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        model: str | None = None,
        api_key: str | None = None,
        patience: float = 120,
    ) -> None:
        self._service = Service(url, model, api_key, patience)
        self._http = httpx.Client(**self._service.settings)

    def predict(self, image: Frames, **options: Any) -> Answer:
        """For a path, a file's bytes, a Pillow image, a uint8 array, or a pair of frames."""
        return self._make(self._service.call("", uploads_of(image), options))  # type: ignore[no-any-return]

    def predict_many(
        self, images: Iterable[Frames], **options: Any
    ) -> Iterator[Answer | DemurError]:
        """A result for each image, in order. One that fails yields its error."""
        for batch in batches(images):
            reply = batch.files and self._make(self._service.call("/batch", batch.files, options))
            yield from batch.results(reply)

    def fuse(self, views: Sequence[ImageLike], also: Sequence[str] = (), **options: Any) -> Fused:
        """`also` names further models."""
        return self._make(self._service.fusion(views, also, options))  # type: ignore[no-any-return]

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _make(self, call: Call) -> Any:
        with call.explained():
            while pause := call.pause(response := self._http.post(**call.arguments)):
                time.sleep(pause)
        return result_of(response)


class AsyncClient:
    """As `Client`, with `await` and `async for`."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        model: str | None = None,
        api_key: str | None = None,
        patience: float = 120,
    ) -> None:
        self._service = Service(url, model, api_key, patience)
        self._http = httpx.AsyncClient(**self._service.settings)

    async def predict(self, image: Frames, **options: Any) -> Answer:
        files = await asyncio.to_thread(uploads_of, image)
        return await self._make(self._service.call("", files, options))  # type: ignore[no-any-return]

    async def predict_many(
        self, images: Iterable[Frames], **options: Any
    ) -> AsyncIterator[Answer | DemurError]:
        remaining = batches(images)
        while batch := await asyncio.to_thread(next, remaining, None):
            reply = batch.files and await self._make(
                self._service.call("/batch", batch.files, options)
            )
            for result in batch.results(reply):
                yield result

    async def fuse(
        self, views: Sequence[ImageLike], also: Sequence[str] = (), **options: Any
    ) -> Fused:
        call = await asyncio.to_thread(self._service.fusion, views, also, options)
        return await self._make(call)  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _make(self, call: Call) -> Any:
        with call.explained():
            while pause := call.pause(response := await self._http.post(**call.arguments)):
                await asyncio.sleep(pause)
        return result_of(response)
