"""A worker process, as the supervisor sees it."""

import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Self

from demur.server.process.channel import (
    Assignment,
    StartupReport,
    receive_connection,
    send_connection,
)

# A worker that has been silent for this long gets no new connections.
_SUSPECT_SECONDS = 2

log = logging.getLogger("demur")


class WorkerProcess:
    """A child process, and the channel to it.

    Args:
        process: The worker.
        channel: The supervisor's end of the channel.
        far_end: The worker's end. It stays open here too, so that connections outlive a worker
            that never took them up.
    """

    def __init__(
        self, process: asyncio.subprocess.Process, channel: socket.socket, far_end: socket.socket
    ) -> None:
        self.is_ready = False
        self._process = process
        self._channel = channel
        self._far_end = far_end
        self._silent_seconds = 0
        self._ending = asyncio.create_task(self._wait_for_end())

    @classmethod
    async def spawn(
        cls, assignment: Assignment, channel: socket.socket, far_end: socket.socket
    ) -> Self:
        """Start a worker, without waiting for it to load its models.

        Raises:
            OSError: The system has no room for another process.
        """
        channel.setblocking(False)
        command = [sys.executable, "-P", "-m", "demur.server.process.worker"]
        process = await asyncio.create_subprocess_exec(
            *command,
            env=os.environ | assignment.to_environment(),
            pass_fds=[
                assignment.channel_descriptor,
                assignment.snapshots_descriptor,
                *assignment.table_descriptors,
            ],
            # Ctrl-C reaches only the supervisor, which passes it on once.
            start_new_session=True,
        )
        return cls(process, channel, far_end)

    async def read_report(self) -> StartupReport:
        """Wait for the worker's report. It is empty if the worker died first."""
        received = b""
        while b"\n" not in received:
            chunk = await self._receive()
            if not chunk:
                return StartupReport()
            received += chunk
        line, _, _ = received.partition(b"\n")
        return StartupReport.from_line(line)

    async def watch(self, hang_seconds: int) -> None:
        """Return when the worker ends, and kill it if it is silent for `hang_seconds`."""
        # Timeouts are counted, not the clock, in case it is the supervisor that was paused.
        while self._silent_seconds < hang_seconds:
            try:
                heartbeats = await asyncio.wait_for(self._receive(), 1)
            except TimeoutError:
                self._silent_seconds += 1
                continue
            if not heartbeats:
                return
            self._silent_seconds = 0
        log.error("A worker has been silent for %d s.", hang_seconds)
        self.send_signal(signal.SIGKILL)

    async def wait(self) -> str:
        """Wait for the worker to end, and say how it did, as in "was killed by SIGBUS"."""
        status = await self._ending
        if status >= 0:
            return f"ended with status {status}"
        try:
            name = signal.Signals(-status).name
        except ValueError:
            name = f"signal {-status}"
        return f"was killed by {name}"

    def offer(self, connection: socket.socket) -> bool:
        """Pass a connection to the worker, and return whether it could take it."""
        if not self.is_ready or self._silent_seconds >= _SUSPECT_SECONDS:
            return False
        try:
            send_connection(self._channel, connection)
        except OSError:  # It is swamped, stopping or dead.
            return False
        return True

    def take_back_connections(self) -> list[socket.socket]:
        """Return the connections that a worker which has ended never took up."""
        self._far_end.setblocking(False)
        connections = []
        with suppress(EOFError, BlockingIOError):
            while True:
                connection = receive_connection(self._far_end)
                if connection is not None:
                    connections.append(connection)
        return connections

    def send_signal(self, number: int) -> None:
        """Signal the worker, unless it has ended."""
        with suppress(ProcessLookupError):
            self._process.send_signal(number)

    async def _wait_for_end(self) -> int:
        status = await self._process.wait()
        with suppress(OSError):  # Some systems object where the worker has shut it already.
            self._far_end.shutdown(socket.SHUT_RDWR)
        return status

    async def _receive(self) -> bytes:
        return await asyncio.get_running_loop().sock_recv(self._channel, 4096)
