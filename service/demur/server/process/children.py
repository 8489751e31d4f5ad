"""A worker process, as the supervisor sees it."""

import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Self

from demur.server.process.channel import Assignment, StartupReport
from demur.server.settings import METRICS_FOLDER_VARIABLE, Settings
from demur.system.spelling import on_command_line

# A worker that has been silent for this long gets no new connections.
_SUSPECT_SECONDS = 2

log = logging.getLogger("demur")


class WorkerProcess:
    """A child process, and the supervisor's end of the channel to it."""

    def __init__(self, process: asyncio.subprocess.Process, channel: socket.socket) -> None:
        self.process = process
        self.channel = channel
        self.is_ready = False
        self._silent_seconds = 0

    @classmethod
    async def spawn(cls, settings: Settings, slot: int, metrics_folder: str) -> Self:
        """Start a worker, without waiting for it to load its models."""
        channel, far_end = socket.socketpair()
        channel.setblocking(False)
        assignment = Assignment(settings, slot, far_end.fileno(), on_command_line())
        environment = os.environ | assignment.to_environment()
        environment[METRICS_FOLDER_VARIABLE] = metrics_folder
        command = [sys.executable, "-P", "-m", "demur.server.process.worker"]
        with far_end:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=environment,
                pass_fds=[far_end.fileno()],
                # Ctrl-C reaches only the supervisor, which passes it on once.
                start_new_session=True,
            )
        return cls(process, channel)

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

    def offer(self, connection: socket.socket) -> bool:
        """Pass a connection to the worker, and return whether it could take it."""
        if not self.is_ready or self._silent_seconds >= _SUSPECT_SECONDS:
            return False
        try:
            sent = socket.send_fds(self.channel, [b"."], [connection.fileno()])
        except OSError:  # It is swamped, stopping or dead.
            return False
        return sent > 0

    def send_signal(self, number: int) -> None:
        """Signal the worker, unless it has ended."""
        with suppress(ProcessLookupError):
            self.process.send_signal(number)

    async def _receive(self) -> bytes:
        try:
            return await asyncio.get_running_loop().sock_recv(self.channel, 4096)
        except ConnectionError:  # It ended with connections still in the channel.
            return b""
