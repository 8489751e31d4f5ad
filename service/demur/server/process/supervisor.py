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
from demur.server.process.children import WorkerProcess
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
    root_path: str | None = None,
    cors_origin: str | Sequence[str] | None = None,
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
    listening.raise_open_file_limit()
    listener = listening.bind(settings.host, settings.port)
    with listener, tempfile.TemporaryDirectory(prefix="demur-") as metrics_folder:
        supervisor = _Supervisor(settings, listener, metrics_folder)
        uvloop.run(supervisor.run())


class _Supervisor:
    """Keeps a worker running in each slot, and accepts connections once all are ready."""

    def __init__(self, settings: Settings, listener: socket.socket, metrics_folder: str) -> None:
        self._settings = settings
        self._listener = listener
        self._metrics_folder = metrics_folder
        self._workers: deque[WorkerProcess] = deque()
        self._accepting: asyncio.Task[None] | None = None
        self._is_stopping = False
        self._failure: DemurError | None = None

    async def run(self) -> None:
        """Return when every worker has stopped, or raise the error that stopped them."""
        loop = asyncio.get_running_loop()
        stop_signals = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
            stop_signals.append(signal.SIGHUP)
        for number in stop_signals:
            loop.add_signal_handler(number, self._stop, number)

        slots = range(self._settings.workers)
        await asyncio.gather(*(self._keep_alive(slot) for slot in slots))
        if self._failure:
            raise self._failure

    def _stop(self, number: int) -> None:
        """Begin to stop. Only SIGTERM waits for load balancers, and a second Ctrl-C kills."""
        if self._is_stopping and number == signal.SIGINT:
            self._kill_workers()
        self._is_stopping = True

        if number == signal.SIGTERM:
            worker_signal = signal.SIGTERM
            drain_seconds = self._settings.drain_seconds
        else:
            worker_signal = signal.SIGINT
            drain_seconds = 0
        for worker in self._workers:
            worker.send_signal(worker_signal if worker.is_ready else signal.SIGKILL)

        loop = asyncio.get_running_loop()
        if self._accepting:
            loop.call_later(drain_seconds, listening.ignore_new_connections, self._listener)
            loop.call_later(drain_seconds + CLOSING_SECONDS / 2, self._accepting.cancel)
        loop.call_later(drain_seconds + FINISH_SECONDS + 1, self._kill_workers)

    def _kill_workers(self) -> None:
        for worker in self._workers:
            worker.send_signal(signal.SIGKILL)

    def _fail(self, error: DemurError) -> None:
        self._failure = error
        self._stop(signal.SIGINT)

    def _ready_workers(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.is_ready]

    async def _keep_alive(self, slot: int) -> None:
        while not self._is_stopping:
            try:
                await self._run_worker(slot)
            except DemurError as error:
                if self._accepting and self._ready_workers():
                    log.error("Worker %d could not start; the others carry on. %s", slot, error)
                    await asyncio.sleep(_RESTART_SECONDS)
                else:
                    self._fail(error)

    async def _run_worker(self, slot: int) -> None:
        """Run one worker to its end, and raise DemurError if it never became ready."""
        worker = await WorkerProcess.spawn(self._settings, slot, self._metrics_folder)
        with worker.channel:
            self._workers.append(worker)
            if self._is_stopping:
                worker.send_signal(signal.SIGKILL)
            report = await worker.read_report()
            if report.models:
                self._mark_ready(worker, report.models)
                await worker.watch(self._settings.hang_seconds)
            status = await worker.process.wait()
            self._workers.remove(worker)

        if self._is_stopping:
            return
        if not worker.is_ready:
            raise DemurError(report.error or f"A worker ended with status {status} at start.")
        log.warning("Worker %d stopped; starting another.", slot)

    def _mark_ready(self, worker: WorkerProcess, models: list[str]) -> None:
        if not self._ready_workers():
            for model in models:
                log.info("Model %s", model)
        worker.is_ready = True
        all_are_ready = len(self._ready_workers()) == self._settings.workers
        if all_are_ready and not self._accepting:
            self._open_port()

    def _open_port(self) -> None:
        try:
            url = listening.listen(self._listener)
        except DemurError as error:
            self._fail(error)
            return
        self._accepting = asyncio.create_task(self._accept_connections())
        self._accepting.add_done_callback(lambda _: self._listener.close())

        host, *_ = self._listener.getsockname()
        if not self._settings.api_keys and not ip_address(host).is_loopback:
            log.warning("No API key is set, so anyone who can reach %s may use it.", url)
        log.info("Ready on %s (workers: %d). The API is at /docs.", url, self._settings.workers)

    async def _accept_connections(self) -> None:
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
        """Offer a connection to each worker in turn, and return whether one took it."""
        for _ in range(len(self._workers)):
            self._workers.rotate()
            if self._workers[0].offer(connection):
                return True
        return False
