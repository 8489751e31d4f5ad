"""A worker process: load the bundles, report to the supervisor, serve the connections it sends."""

import asyncio
import gc
import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from types import FrameType
from typing import cast

import torch
import uvicorn

from demur.errors import DemurError
from demur.server.http.app import Service
from demur.server.metrics import keep_values_in_slot
from demur.server.process.children import HEARTBEAT, SETTINGS_VARIABLE
from demur.server.process.connection import IDLE_SECONDS, Connection
from demur.server.settings import CLOSING_SECONDS, FINISH_SECONDS, Settings
from demur.system.hardware import usable_cores
from demur.system.logs import log_to_stderr

_YOUNG_OBJECTS = 20_000


class _Server(uvicorn.Server):
    """uvicorn, taking connections from the supervisor's channel instead of a listening socket."""

    def __init__(self, service: Service, channel: socket.socket, drain_seconds: float) -> None:
        super().__init__(
            uvicorn.Config(
                service,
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
        )
        self._service = service
        self._channel = channel
        self._adoptions: set[asyncio.Task[object]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        # Only now are signals handled, so only now may the supervisor call this worker ready.
        predictors = [line.version.predictor for line in self._service.catalogue.pipelines.values()]
        models = [f"{p.name} {p.manifest.version}: {p.hardware}" for p in predictors]
        self._channel.sendall(json.dumps({"models": models}).encode() + b"\n")
        self._channel.setblocking(False)
        asyncio.get_running_loop().add_reader(self._channel, self._adopt_connections)
        self._each_second()

    def _each_second(self) -> None:
        with suppress(OSError):  # The supervisor is busy or gone.
            self._channel.send(HEARTBEAT)
        for connection in self.server_state.connections.copy():
            cast(Connection, connection).close_if_idle(time.monotonic())
        asyncio.get_running_loop().call_later(1, self._each_second)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.probes.draining = True
        if sig == signal.SIGINT:
            self.config.timeout_lame_duck = CLOSING_SECONDS  # type: ignore[assignment]
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # When uvicorn would stop listening, refuse further connections but serve those on the way.
        asyncio.get_running_loop().call_later(
            self.config.timeout_lame_duck, self._channel.shutdown, socket.SHUT_RD
        )
        await super().shutdown()

    def _adopt_connections(self) -> None:
        """All that are waiting, since under load the loop may not come back here soon."""
        loop = asyncio.get_running_loop()
        try:
            while (received := socket.recv_fds(self._channel, 1, 1))[0]:
                for descriptor in received[1]:
                    accepted = socket.socket(fileno=descriptor)
                    task = loop.create_task(loop.connect_accepted_socket(self._protocol, accepted))
                    self._adoptions.add(task)
                    task.add_done_callback(self._adoptions.discard)
        except BlockingIOError:
            return
        except ConnectionResetError:  # It was killed with a heartbeat unread.
            pass
        # The supervisor is gone, or this worker has stopped taking connections.
        loop.remove_reader(self._channel)
        self.should_exit = True

    def _protocol(self) -> asyncio.Protocol:
        return Connection(self.config, self.server_state, app_state={})


def work(settings: Settings, slot: int, channel: socket.socket) -> None:
    log_to_stderr(settings.log_format)
    keep_values_in_slot(slot)
    threads = max(1, usable_cores() // settings.workers)
    # The sampling is too small to share out, and torch's idle threads spin.
    torch.set_num_threads(1)
    try:
        service = Service(settings, threads)
    except DemurError as error:
        channel.sendall(json.dumps({"error": str(error)}).encode() + b"\n")
        return
    # Otherwise every full collection walks all that torch imported, for tens of milliseconds.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)  # Or a long queue would be walked again and again.
    _Server(service, channel, settings.drain_seconds).run()


if __name__ == "__main__":
    # uvicorn raises the signal again once it has stopped; as KeyboardInterrupt it would be noisy.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    slot, descriptor = map(int, sys.argv[1:])
    # These are settled already, so a worker that starts later has the same keys as the others.
    settings = Settings(**json.loads(os.environ[SETTINGS_VARIABLE]))
    work(settings, slot, socket.socket(fileno=descriptor))
