"""A worker process: load the bundles, report to the supervisor, serve the connections it sends."""

import asyncio
import gc
import json
import logging
import signal
import socket
import sys
from types import FrameType

import torch
import uvicorn

from demur.bundle import find_bundles, read_bundle
from demur.errors import DemurError
from demur.hardware import usable_cores
from demur.predictor import Predictor
from demur.server.app import Service
from demur.server.metrics import keep_values_in_slot
from demur.server.settings import FINISH_SECONDS, Settings

# Longer than the 60 s after which load balancers drop idle connections, so that they close first.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    """uvicorn, taking connections from the supervisor's channel instead of a listening socket."""

    def __init__(self, service: Service, channel: socket.socket, drain_seconds: int) -> None:
        super().__init__(
            uvicorn.Config(
                service,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_lame_duck=drain_seconds,
                timeout_graceful_shutdown=FINISH_SECONDS,
            )
        )
        self._service = service
        self._channel = channel
        self._adoptions: set[asyncio.Task[object]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._channel.setblocking(False)
        asyncio.get_running_loop().add_reader(self._channel, self._adopt_connection)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.draining = True
        if sig == signal.SIGINT:
            self.config.timeout_lame_duck = 0
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # When uvicorn would stop listening, refuse further connections but serve those on the way.
        asyncio.get_running_loop().call_later(
            self.config.timeout_lame_duck, self._channel.shutdown, socket.SHUT_RD
        )
        await super().shutdown()

    def _adopt_connection(self) -> None:
        loop = asyncio.get_running_loop()
        message, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        if not message:  # The supervisor is gone, or this worker has stopped taking connections.
            loop.remove_reader(self._channel)
            self.should_exit = True
        for descriptor in descriptors:
            connection = socket.socket(fileno=descriptor)
            adoption = loop.create_task(loop.connect_accepted_socket(self._protocol, connection))
            self._adoptions.add(adoption)
            adoption.add_done_callback(self._adoptions.discard)

    def _protocol(self) -> asyncio.Protocol:
        return self.config.http_protocol_class(  # type: ignore[call-arg]
            config=self.config, server_state=self.server_state, app_state={}
        )


def work(settings: Settings, slot: int, channel: socket.socket) -> None:
    logging.basicConfig(format="%(message)s")
    keep_values_in_slot(slot)
    threads = max(1, usable_cores() // settings.workers)
    # The sampling is too small to share out, and torch's idle threads spin.
    torch.set_num_threads(1)
    try:
        bundles = map(read_bundle, find_bundles(settings.path))
        predictors = [Predictor(bundle, settings.device, threads) for bundle in bundles]
        service = Service(predictors, decoding_threads=max(2, threads))
    except DemurError as error:
        channel.sendall(json.dumps({"error": str(error)}).encode() + b"\n")
        return
    # Otherwise every full collection walks all that torch imported, for tens of milliseconds.
    gc.freeze()
    models = [f"{p.name} {p.manifest.version}: {p.hardware}" for p in predictors]
    channel.sendall(json.dumps({"models": models}).encode() + b"\n")
    _Server(service, channel, settings.drain_seconds).run()


if __name__ == "__main__":
    # uvicorn raises the signal again once it has stopped; as KeyboardInterrupt it would be noisy.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    encoded_settings, slot, descriptor = sys.argv[1:]
    work(Settings(**json.loads(encoded_settings)), int(slot), socket.socket(fileno=int(descriptor)))
