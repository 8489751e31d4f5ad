"""The parent process: it owns the port, deals connections to the workers and keeps them alive.

Workers that share a listening socket take very unequal shares of the connections, and with
SO_REUSEPORT a worker that dies or stops takes its backlog with it. So the parent accepts each
connection and passes its descriptor to the next worker in turn. It never touches a request.
"""

import asyncio
import errno
import logging
import os
import signal
import socket
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from ipaddress import ip_address

import uvloop

from demur.errors import DemurError
from demur.schema import RuntimeName
from demur.server.process import listening
from demur.server.process.channel import Assignment, StartupReport
from demur.server.process.children import WorkerProcess
from demur.server.process.descriptors import DescriptorShortage, raise_open_file_limit
from demur.server.process.snapshot_store import SnapshotStore
from demur.server.series_table import SeriesTable, create_table_file
from demur.server.settings import (
    CLOSING_SECONDS,
    FINISH_SECONDS,
    LogFormat,
    Settings,
    read_settings,
)
from demur.system.spelling import on_command_line

_RETRY_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 30
_MAX_FAILED_STARTS = 5
"""After this many in a row, with no worker serving, whatever runs the service should step in."""

log = logging.getLogger("demur")


def serve(
    path: str | os.PathLike[str] | None = None,
    *,
    default_model: str | None = None,
    host: str | None = None,
    port: int | None = None,
    root_path: str | None = None,
    cors_origin: str | Sequence[str] | None = None,
    workers: int | None = None,
    device: str | None = None,
    runtime: RuntimeName | None = None,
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
    raise_open_file_limit()
    with ExitStack() as stack:
        listener = stack.enter_context(listening.bind(settings.host, settings.port))
        tables = [stack.enter_context(create_table_file()) for _ in range(settings.workers)]
        snapshots = stack.enter_context(closing(SnapshotStore()))
        table_descriptors = [table.fileno() for table in tables]
        uvloop.run(_Supervisor(settings, listener, table_descriptors, snapshots).run())


class _Supervisor:
    """Keeps a worker running in each slot, and accepts connections once all are ready."""

    def __init__(
        self,
        settings: Settings,
        listener: socket.socket,
        table_descriptors: list[int],
        snapshots: SnapshotStore,
    ) -> None:
        self._settings = settings
        self._listener = listener
        self._table_descriptors = table_descriptors
        self._snapshots = snapshots
        self._workers: deque[WorkerProcess] = deque()
        self._accepting: asyncio.Task[None] | None = None
        # The event loop keeps only weak references to tasks.
        self._redealing: set[asyncio.Task[None]] = set()
        self._has_served = False
        self._stopping = asyncio.Event()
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
        if self._stopping.is_set() and number == signal.SIGINT:
            self._kill_workers()
        self._stopping.set()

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
        failed_starts = 0
        while not self._stopping.is_set():
            try:
                await self._run_worker(slot)
                failed_starts = 0
            except (DemurError, OSError) as error:
                failed_starts += 1
                await self._handle_failed_start(slot, error, failed_starts)

    async def _handle_failed_start(self, slot: int, error: Exception, failed_starts: int) -> None:
        """Stop the service, or wait before the next try."""
        is_hopeless = failed_starts >= _MAX_FAILED_STARTS and not self._ready_workers()
        if is_hopeless or not self._accepting:
            self._fail(DemurError(str(error)))
            return
        seconds = min(2 ** (failed_starts - 1), _LONGEST_PAUSE_SECONDS)
        log.error("Worker %d could not start; trying again in %d s. %s", slot, seconds, error)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), seconds)

    async def _run_worker(self, slot: int) -> None:
        """Run one worker to its end.

        Raises:
            DemurError: It never became ready.
            OSError: It could not be started.
        """
        channel, far_end = socket.socketpair()
        with channel, far_end, self._snapshots.connect() as snapshots_end:
            assignment = Assignment(
                settings=self._settings,
                slot=slot,
                is_replacement=self._has_served,
                channel_descriptor=far_end.fileno(),
                snapshots_descriptor=snapshots_end.fileno(),
                table_descriptors=self._table_descriptors,
                on_command_line=on_command_line(),
            )
            worker = await WorkerProcess.spawn(assignment, channel, far_end)
            self._workers.append(worker)
            if self._stopping.is_set():
                worker.send_signal(signal.SIGKILL)
            report = await worker.read_report()
            if report.models:
                self._mark_ready(worker, report)
                await worker.watch(self._settings.hang_seconds)
            ending = await worker.wait()
            self._workers.remove(worker)
            self._redeal(worker.take_back_connections())
        SeriesTable(self._table_descriptors[slot]).clear_gauges()

        if self._stopping.is_set():
            return
        if not worker.is_ready:
            raise DemurError(report.error or f"A worker {ending} while it started.")
        log.warning("Worker %d %s; starting another.", slot, ending)

    def _mark_ready(self, worker: WorkerProcess, report: StartupReport) -> None:
        if not self._has_served:
            self._has_served = True
            default = {"default_model": report.default_model}
            self._settings = self._settings.model_copy(update=default)
            for model in report.models:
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
        shortage = DescriptorShortage("new connections wait")
        while True:
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    shortage.warn()
                else:
                    log.warning("Could not accept a connection: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            await self._deal(connection)

    def _redeal(self, connections: list[socket.socket]) -> None:
        for connection in connections:
            task = asyncio.create_task(self._deal(connection))
            self._redealing.add(task)
            task.add_done_callback(self._redealing.discard)

    async def _deal(self, connection: socket.socket) -> None:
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
