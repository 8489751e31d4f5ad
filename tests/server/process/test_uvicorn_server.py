import asyncio
import socket

import pytest
import uvicorn
from starlette.responses import Response
from uvicorn.server import ServerState

from demur.server.process.pacing import Pacer
from demur.server.process.uvicorn_server import IDLE_SECONDS, Connection, until_sent


async def app(scope, receive, send):
    if scope["path"] == "/working":
        await receive()
        await receive()
    await Response(bytes(10_000_000))(scope, receive, send)


@pytest.mark.parametrize(
    ("sent", "closed"),
    [
        (b"", True),
        (b"GET / HTT", True),
        (b"GET /never-read HTTP/1.1\r\n\r\n" * 2, True),
        (b"GET /working HTTP/1.1\r\n\r\n", False),
    ],
)
def test_a_silent_client_is_dropped_unless_it_is_waiting_for_an_answer(sent, closed):
    async def scenario(client, accepted):
        config = uvicorn.Config(app, ws="none", log_config=None)
        transport, connection = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: Connection(config, ServerState(), Pacer()), accepted
        )
        client.sendall(sent)
        await asyncio.sleep(0.05)
        for now in (0, IDLE_SECONDS - 1):
            connection.close_if_idle(now)
            assert not transport.is_closing()
        connection.close_if_idle(IDLE_SECONDS)
        assert transport.is_closing() == closed
        transport.abort()
        await asyncio.sleep(0.01)

    client, accepted = socket.socketpair()
    with client:
        asyncio.run(scenario(client, accepted))


@pytest.mark.parametrize("sent_before", [0, 9])
def test_a_request_on_its_way_at_shutdown_is_answered(sent_before):
    request = b"GET / HTTP/1.1\r\n\r\n"

    async def scenario(client, accepted):
        loop = asyncio.get_running_loop()
        config = uvicorn.Config(Response("hello"), interface="asgi3", ws="none", log_config=None)
        _, connection = await loop.connect_accepted_socket(
            lambda: Connection(config, ServerState(), Pacer()), accepted
        )
        client.sendall(request[:sent_before])
        await asyncio.sleep(0.05)
        connection.shutdown()
        client.sendall(request[sent_before:])
        return await loop.sock_recv(client, 4096)

    client, accepted = socket.socketpair()
    client.setblocking(False)
    with client:
        reply = asyncio.run(scenario(client, accepted))
    assert reply.startswith(b"HTTP/1.1 200")
    assert b"connection: close" in reply


@pytest.mark.parametrize(
    ("sent", "writes"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", [(b"200", b"hello")]),
        (b"HEAD / HTTP/1.1\r\n\r\n", [(b"200", b"")]),
        (b"GET / HTTP/1.1\r\nExpect: 100-continue\r\n\r\n", [(b"100", b""), (b"200", b"hello")]),
    ],
)
def test_a_reply_is_one_write(sent, writes):
    async def hello(scope, receive, send):
        await receive()
        await Response("hello")(scope, receive, send)

    async def scenario(client, accepted):
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: Connection(
                uvicorn.Config(hello, ws="none", log_config=None), ServerState(), Pacer()
            ),
            accepted,
        )
        written = []
        transport.write = written.append
        client.sendall(sent)
        await asyncio.sleep(0.05)
        transport.abort()
        await asyncio.sleep(0.01)
        return written

    client, accepted = socket.socketpair()
    with client:
        written = asyncio.run(scenario(client, accepted))
    assert [(data[9:12], data.partition(b"\r\n\r\n")[2]) for data in written] == writes


def test_a_request_lasts_until_its_client_has_read_the_reply():
    async def scenario(client, accepted):
        loop = asyncio.get_running_loop()
        config = uvicorn.Config(until_sent(app), ws="none", log_config=None)
        state = ServerState()
        transport, _ = await loop.connect_accepted_socket(
            lambda: Connection(config, state, Pacer()), accepted
        )
        client.sendall(b"GET / HTTP/1.1\r\n\r\n")
        received = len(await loop.sock_recv(client, 2**16))
        (request,) = state.tasks
        while received < 10_000_000:
            assert received > 9_000_000 or not request.done()
            received += len(await loop.sock_recv(client, 2**16))
        await request
        transport.abort()
        await asyncio.sleep(0.01)

    client, accepted = socket.socketpair()
    client.setblocking(False)
    with client:
        asyncio.run(scenario(client, accepted))
