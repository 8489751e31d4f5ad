"""The parent process: it owns the port, deals connections to the workers and keeps them alive.

Workers that share a listening socket take very unequal shares of the connections, and with
SO_REUSEPORT a worker that dies or stops takes its backlog with it. So the parent accepts each
connection and passes its descriptor to the next worker in turn. It never touches a request.
"""

import asyncio
import logging
import os
import signal
import socket
import tempfile
from collections import deque
from collections.abc import Sequence
from ipaddress import ip_address

import uvloop

from demur.errors import DemurError
from demur.server.process import listening
from demur.server.process.children import Child
from demur.server.settings import (
    CLOSING_SECONDS,
    FINISH_SECONDS,
    LogFormat,
    Settings,
    read_settings,
)

_RETRY_SECONDS = 0.01
_RESTART_SECONDS = 1

log = logging.getLogger("demur")


def serve(
    path: str | os.PathLike[str] | None = None,
    *,
    host: str | None = None,
    port: int | None = None,
    workers: int | None = None,
    device: str | None = None,
    memory_mib: int | None = None,
    queue_seconds: float | None = None,
    body_seconds: float | None = None,
    hang_seconds: int | None = None,
    drain_seconds: float | None = None,
    reload_seconds: float | None = None,
    log_format: LogFormat | None = None,
    review_dir: str | os.PathLike[str] | None = None,
    review_share: float | None = None,
    review_mib: int | None = None,
    api_keys_file: str | os.PathLike[str] | None = None,
    api_keys: Sequence[str] | None = None,
) -> None:
    """Serve a bundle or a folder of bundles until SIGTERM or SIGINT.

    The arguments are the options that `demur serve --help` describes. One that is left out comes
    from its variable, such as `DEMUR_PORT`, or else has its default. `api_keys` are accepted as
    well as those in `DEMUR_API_KEYS` and in the keys file.

    Raises:
        DemurError: A setting is not valid, the port is taken, or a bundle cannot be served.
    """
    settings = read_settings(locals())
    listening.allow_many_connections()
    listener = listening.bind(settings.host, settings.port)
    with listener, tempfile.TemporaryDirectory(prefix="demur-") as metrics:
        uvloop.run(_Supervisor(settings, listener, metrics).run())


class _Supervisor:
    def __init__(self, settings: Settings, listener: socket.socket, metrics_folder: str) -> None:
        self._settings = settings
        self._listener = listener
        self._metrics_folder = metrics_folder
        self._workers: deque[Child] = deque()
        self._dealer: asyncio.Task[None] | None = None
        self._stopping = False
        self._failure: DemurError | None = None

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                loop.add_signal_handler(number, self._stop, number)
        await asyncio.gather(*map(self._keep_alive, range(self._settings.workers)))
        if self._failure:
            raise self._failure

    def _stop(self, number: int) -> None:
        if self._stopping and number == signal.SIGINT:
            self._kill()
        self._stopping, gentle = True, number == signal.SIGTERM
        for worker in self._workers:
            worker.send(
                signal.SIGKILL if not worker.models else number if gentle else signal.SIGINT
            )
        loop, grace = asyncio.get_running_loop(), self._settings.drain_seconds if gentle else 0
        if self._dealer:
            loop.call_later(grace, listening.ignore_newcomers, self._listener)
            loop.call_later(grace + CLOSING_SECONDS / 2, self._dealer.cancel)
        loop.call_later(grace + FINISH_SECONDS + 1, self._kill)

    def _kill(self) -> None:
        for worker in self._workers:
            worker.send(signal.SIGKILL)

    def _fail(self, error: DemurError) -> None:
        self._failure = error
        self._stop(signal.SIGINT)

    async def _keep_alive(self, slot: int) -> None:
        while not self._stopping:
            try:
                await self._run_worker(slot)
            except DemurError as error:
                if self._dealer and any(worker.models for worker in self._workers):
                    log.error("Worker %d could not start; the others carry on. %s", slot, error)
                    await asyncio.sleep(_RESTART_SECONDS)
                else:
                    self._fail(error)

    async def _run_worker(self, slot: int) -> None:
        """Run one worker to its end. It is an error if it never becomes ready."""
        worker = await Child.spawn(self._settings, slot, self._metrics_folder)
        with worker.channel:
            self._workers.append(worker)
            if self._stopping:
                worker.send(signal.SIGKILL)
            report = await worker.report()
            if models := report.get("models"):
                self._admit(worker, models)
                await worker.kill_if_hung(self._settings.hang_seconds)
            status = await worker.process.wait()
            self._workers.remove(worker)
        if self._stopping:
            return
        if not models:
            raise DemurError(report.get("error", f"A worker ended with status {status} at start."))
        log.warning("Worker %d stopped; starting another.", slot)

    def _admit(self, worker: Child, models: list[str]) -> None:
        if not any(other.models for other in self._workers):
            for model in models:
                log.info("Model %s", model)
        worker.models = models
        ready = sum(bool(other.models) for other in self._workers)
        if not self._dealer and ready == self._settings.workers:
            self._open()

    def _open(self) -> None:
        try:
            url = listening.listen(self._listener)
        except DemurError as error:
            self._fail(error)
            return
        self._dealer = asyncio.create_task(self._deal())
        self._dealer.add_done_callback(lambda _: self._listener.close())
        if not (self._settings.api_keys or ip_address(self._listener.getsockname()[0]).is_loopback):
            log.warning("No API key is set, so anyone who can reach %s may use it.", url)
        log.info("Ready on %s (workers: %d). The API is at /docs.", url, self._settings.workers)

    async def _deal(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError as error:
                log.warning("Could not accept a connection: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            with connection:
                while not self._hand_over(connection):
                    await asyncio.sleep(_RETRY_SECONDS)

    def _hand_over(self, connection: socket.socket) -> bool:
        for _ in range(len(self._workers)):
            self._workers.rotate()
            if self._workers[0].adopt(connection):
                return True
        return False
