"""uvicorn, adapted to run as a worker.

This is the only file that relies on uvicorn's internals. Read it against uvicorn's source before
raising the upper bound on that dependency.
"""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, cast

import httptools
import orjson
import uvicorn
from starlette.types import ASGIApp, Receive, Scope
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.server import ServerState

from demur.errors import DemurError, HeadersTooLargeError
from demur.schema import failure
from demur.server.inference.health import DeviceHealth
from demur.server.process.channel import HEARTBEAT, receive_connection
from demur.server.process.descriptors import DescriptorShortage
from demur.server.process.pacing import Pacer
from demur.server.settings import CLOSING_SECONDS, FINISH_SECONDS

MAX_HEAD_BYTES = 64 * 1024
# Longer than the 60 s after which load balancers drop idle connections, so that they close first.
IDLE_SECONDS = 75
_LAST_REQUEST_SECONDS = 1
CROWD = 80
"""With more connections than this, requests are paced."""
_MAX_PACED_BYTES = 16 * 1024
"""A larger request is not held back. Its work is done on threads, and its memory is budgeted."""

log = logging.getLogger("demur")


class WorkerServer(uvicorn.Server):
    """A server that takes its connections from the supervisor's channel, and listens on no port.

    Args:
        app: The application to serve.
        channel: The worker's end of its channel to the supervisor.
        drain_seconds: How long to go on answering after SIGTERM.
        on_ready: Called once connections and signals are being handled.
        on_stop: Called when a signal tells the server to stop.
        device_health: The server also stops, to be replaced, when this is failing.
    """

    def __init__(
        self,
        app: ASGIApp,
        channel: socket.socket,
        drain_seconds: float,
        on_ready: Callable[[], None],
        on_stop: Callable[[], None],
        device_health: DeviceHealth,
    ) -> None:
        config = uvicorn.Config(
            until_sent(app),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_lame_duck=drain_seconds + CLOSING_SECONDS,  # type: ignore[arg-type]
            timeout_graceful_shutdown=FINISH_SECONDS,
        )
        super().__init__(config)
        self._channel = channel
        self._on_ready = on_ready
        self._on_stop = on_stop
        self._device_health = device_health
        self._pacer = Pacer()
        self._shortage = DescriptorShortage("a worker is dropping new connections")
        # The event loop keeps only weak references to tasks.
        self._adoptions: set[asyncio.Task[object]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._on_ready()
        self._channel.setblocking(False)
        asyncio.get_running_loop().add_reader(self._channel, self._adopt_connections)
        self._tick()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._on_stop()
        if sig == signal.SIGINT:
            self.config.timeout_lame_duck = CLOSING_SECONDS  # type: ignore[assignment]
        super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        if self._device_health.is_failing and not self.should_exit:
            log.error("The device keeps failing, so this worker makes way for a new one.")
            # New connections go to the other workers, or wait for the replacement.
            self._channel.shutdown(socket.SHUT_RD)
            self.config.timeout_lame_duck = _LAST_REQUEST_SECONDS
            self.should_exit = True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # When uvicorn would stop listening, refuse further connections but serve those on the way.
        loop = asyncio.get_running_loop()
        loop.call_later(self.config.timeout_lame_duck, self._channel.shutdown, socket.SHUT_RD)
        await super().shutdown()

    def _tick(self) -> None:
        """Send a heartbeat and close idle connections, now and once a second from now on."""
        with suppress(OSError):  # The supervisor is busy or gone.
            self._channel.send(HEARTBEAT)
        now = time.monotonic()
        for connection in self.server_state.connections.copy():
            cast(Connection, connection).close_if_idle(now)
        asyncio.get_running_loop().call_later(1, self._tick)

    def _adopt_connections(self) -> None:
        """Adopt all that are waiting, since under load the loop may not come back here soon."""
        while True:
            try:
                accepted = receive_connection(self._channel)
            except BlockingIOError:
                return
            except EOFError:
                break
            if accepted is None:
                self._shortage.warn()
            else:
                self._adopt(accepted)
        # The supervisor is gone, or this worker has stopped taking connections.
        asyncio.get_running_loop().remove_reader(self._channel)
        self.should_exit = True

    def _adopt(self, accepted: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        task = loop.create_task(loop.connect_accepted_socket(self._create_protocol, accepted))
        self._adoptions.add(task)
        task.add_done_callback(self._adoptions.discard)

    def _create_protocol(self) -> asyncio.Protocol:
        return Connection(self.config, self.server_state, self._pacer)


def until_sent(app: ASGIApp) -> ASGIApp:
    """Make a request's task last until its client has read nearly all of the response.

    What the task holds of the budget for answers then covers the bytes that wait to be sent.
    """

    async def app_until_sent(scope: Scope, receive: Receive, send: Any) -> None:
        await app(scope, receive, send)
        cycle: RequestResponseCycle = send.__self__
        if cycle.flow.write_paused:
            await cycle.flow.drain()

    return app_until_sent


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 protocol, with limits on what happens before a request reaches the app."""

    _head_bytes = 0
    _idle_since: float | None = None
    _idle_after: RequestResponseCycle | None = None

    def __init__(self, config: uvicorn.Config, server_state: ServerState, pacer: Pacer) -> None:
        super().__init__(config, server_state, app_state={})
        self._pacer = pacer
        self._paced = b""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._paced:
            self._paced += data
            if len(self._paced) > _MAX_PACED_BYTES:
                self._parse_paced()
        elif len(self.connections) > CROWD and self._starts_small_upload(data):
            self._paced = data
            _, target, *_ = data.split(b" ", 2)
            path, _, _ = target.partition(b"?")
            self._pacer.add(path, self._parse_paced)
        else:
            self._parse(data)

    def _starts_small_upload(self, data: bytes) -> bool:
        is_between_requests = self.cycle is None or self.cycle.response_complete
        return is_between_requests and len(data) <= _MAX_PACED_BYTES and data.startswith(b"POST ")

    def _parse_paced(self) -> None:
        data = self._paced
        self._paced = b""
        if data and not self.transport.is_closing():
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        unfinished_scope = self.scope if self._is_reading_head() else None
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            offset = upgrade.args[0]
            self._decline_upgrade(data[offset:])
            return
        except httptools.HttpParserError as error:
            self._refuse(DemurError(f"This is not valid HTTP/1.1: {error}.", "bad_http"))
            return

        if self.scope is unfinished_scope and self._is_reading_head():
            self._head_bytes += len(data)
        else:
            self._head_bytes = 0
        if self._head_bytes > MAX_HEAD_BYTES:
            message = f"The request's URL and headers are over {MAX_HEAD_BYTES // 1024} KiB."
            self._refuse(HeadersTooLargeError(message, "headers_too_large"))

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.cycle.transport = cast(asyncio.Transport, _CoalescingTransport(self.cycle))

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def close_if_idle(self, now: float) -> None:
        """Close the connection if it has had no work under way for `IDLE_SECONDS`.

        uvicorn's own timer misses clients that send no request, send half of one, or do not read.
        """
        is_working = self.cycle and not self.cycle.response_complete and not self.flow.write_paused
        if is_working or self._paced:
            self._idle_since = None
        elif self._idle_since is None or self._idle_after is not self.cycle:
            self._idle_since = now
            self._idle_after = self.cycle
        elif now - self._idle_since >= IDLE_SECONDS:
            self.transport.abort()

    def shutdown(self) -> None:
        """Close, but first answer a client that has just connected or is sending its headers."""
        self._parse_paced()
        if self.cycle is None or self._is_reading_head():
            self.deadline = 0  # That answer closes the connection.
            self.loop.call_later(_LAST_REQUEST_SECONDS, super().shutdown)
        else:
            super().shutdown()

    def _is_reading_head(self) -> bool:
        # uvicorn makes a scope at a request's first byte, and a cycle at the end of its headers.
        if self.scope is None:
            return False
        return self.cycle is None or self.cycle.scope is not self.scope

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again without its `Upgrade` header.

        Java's client and `curl --http2` offer HTTP/2, at which the parser skips the body.
        """
        method = self.parser.get_method()
        if method == b"CONNECT":
            self._refuse(DemurError("This is not a proxy.", "bad_http"))
            return
        lines = [b"%s %s HTTP/1.1" % (method, self.url)]
        for name, value in self.headers:
            if name != b"upgrade":
                lines.append(b"%s: %s" % (name, value))
        self.parser = httptools.HttpRequestParser(self)
        self._parse(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, error: DemurError) -> None:
        body = orjson.dumps(failure(error))
        parts = [
            STATUS_LINE[error.status],
            b"content-type: application/json\r\n",
            b"content-length: %d\r\n" % len(body),
            b"connection: close\r\n\r\n",
            body,
        ]
        self.transport.write(b"".join(parts))
        self.transport.close()


class _CoalescingTransport:
    """The transport of one response, which holds the head back to send it with the body.

    uvicorn writes them apart, and each write is a system call that wakes the client. Joining them
    earns about 2% of the rate with small images.
    """

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self.close = cycle.transport.close
        self.is_closing = cycle.transport.is_closing
        self._write = cycle.transport.write
        self._awaits_head = cycle.scope["method"] != "HEAD"  # There, no body would follow.
        self._head = b""

    def write(self, data: bytes) -> None:
        if self._awaits_head and not data.startswith(STATUS_LINE[100]):
            self._awaits_head = False
            self._head = data
        else:
            self._write(self._head + data)
            self._head = b""
