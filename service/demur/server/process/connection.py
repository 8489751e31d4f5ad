"""uvicorn's HTTP/1.1 protocol, with the limits that it lacks before a request reaches the app."""

from asyncio import Transport
from typing import cast

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from demur.errors import DemurError, HeadTooLargeError
from demur.schema import failure

MAX_HEAD_BYTES = 64 * 1024
# Longer than the 60 s after which load balancers drop idle connections, so that they close first.
IDLE_SECONDS = 75
_LAST_REQUEST_SECONDS = 1


class _Joined:
    """Sends a reply's head with its body. Each write is a system call, and wakes the client."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self.close, self.is_closing = cycle.transport.close, cycle.transport.is_closing
        self._send = cycle.transport.write
        self._awaits_head, self._head = cycle.scope["method"] != "HEAD", b""

    def write(self, data: bytes) -> None:
        if self._awaits_head and not data.startswith(STATUS_LINE[100]):
            self._awaits_head, self._head = False, data
        else:
            self._send(self._head + data)
            self._head = b""


class Connection(HttpToolsProtocol):
    _head_bytes = 0
    _idle_since: tuple[object, float] | None = None

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        unfinished = self.scope if self._in_head else None
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(DemurError(f"This is not valid HTTP/1.1: {error}.", "bad_http"))
        else:
            same_head = self._in_head and self.scope is unfinished
            self._head_bytes = self._head_bytes + len(data) if same_head else 0
            if self._head_bytes > MAX_HEAD_BYTES:
                message = f"The request's URL and headers are over {MAX_HEAD_BYTES // 1024} KiB."
                self._refuse(HeadTooLargeError(message, "headers_too_large"))

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.cycle.transport = cast(Transport, _Joined(self.cycle))

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def close_if_idle(self, now: float, seconds: float = IDLE_SECONDS) -> None:
        """uvicorn's own timer misses clients that send no request, half of one, or do not read."""
        if self.cycle and not self.cycle.response_complete and not self.flow.write_paused:
            self._idle_since = None
        elif self._idle_since is None or self._idle_since[0] is not self.cycle:
            self._idle_since = self.cycle, now
        elif now - self._idle_since[1] >= seconds:
            self.transport.abort()

    def shutdown(self) -> None:
        """A client that has just connected, or is sending its headers, still gets its answer."""
        if self.cycle is None or self._in_head:
            self.deadline = 0  # That answer closes the connection.
            self.loop.call_later(_LAST_REQUEST_SECONDS, super().shutdown)
        else:
            super().shutdown()

    @property
    def _in_head(self) -> bool:
        return self.scope is not None and (self.cycle is None or self.cycle.scope is not self.scope)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2, at which the parser skips the body."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            self._refuse(DemurError("This is not a proxy.", "bad_http"))
            return
        lines = [b"%s %s HTTP/1.1" % (method, self.url)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, error: DemurError) -> None:
        body = orjson.dumps(failure(error))
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self.transport.write(STATUS_LINE[error.status] + head % len(body) + body)
        self.transport.close()
