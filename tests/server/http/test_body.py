import asyncio
import gc
import weakref
from contextlib import suppress

import pytest
from starlette.requests import ClientDisconnect, Request

from demur.server.http.body import BodyReader
from demur.server.http.intake import Intake


@pytest.mark.parametrize("client_leaves", [False, True])
def test_a_watched_request_is_freed_without_a_collection(client_leaves):
    readers = weakref.WeakSet()

    async def request():
        is_watched = asyncio.Event()
        messages = [{"type": "http.request", "body": b"image"}]

        async def receive():
            if messages:
                return messages.pop()
            if client_leaves:
                return {"type": "http.disconnect"}
            is_watched.set()
            return await asyncio.Future()

        scope = {"type": "http", "headers": []}
        intake = Intake(2**20, body_seconds=10)
        with suppress(ClientDisconnect), BodyReader(Request(scope, receive), intake) as body:
            readers.add(body)
            await body.read(lambda _: None)
            await is_watched.wait()

    gc.disable()
    try:
        asyncio.run(request())
        assert not readers
    finally:
        gc.enable()
