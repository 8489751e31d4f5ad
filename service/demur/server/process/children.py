"""A worker process, as the supervisor sees it.

Connections go down its channel. Up come one line of JSON once it has loaded, and then heartbeats.
"""

import asyncio
import json
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from demur.server.settings import Settings

# Not an argument, where other users could read the API keys.
SETTINGS_VARIABLE = "DEMUR_WORKER_SETTINGS"
HEARTBEAT = b"."
_SUSPECT_SECONDS = 2

log = logging.getLogger("demur")


@dataclass(eq=False)
class Child:
    process: asyncio.subprocess.Process
    channel: socket.socket
    models: list[str] | None = None
    """Set once it is ready."""
    _silent_seconds: int = 0

    @classmethod
    async def spawn(cls, settings: Settings, slot: int, metrics_folder: str) -> Self:
        channel, far_end = socket.socketpair()
        channel.setblocking(False)
        variables = {
            SETTINGS_VARIABLE: json.dumps(settings.model_dump()),
            "PROMETHEUS_MULTIPROC_DIR": metrics_folder,
        }
        with far_end:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "demur.server.process.worker", str(slot)),
                str(far_end.fileno()),
                env=os.environ | variables,
                pass_fds=[far_end.fileno()],
                # Ctrl-C reaches only the supervisor, which passes it on once.
                start_new_session=True,
            )
        return cls(process, channel)

    async def report(self) -> dict[str, Any]:
        """Empty if it died first."""
        received = b""
        while b"\n" not in received:
            if not (chunk := await self._receive()):
                return {}
            received += chunk
        return dict(json.loads(received.partition(b"\n")[0]))

    async def kill_if_hung(self, seconds: int) -> None:
        """Returns when the worker has ended, either way."""
        # Timeouts are counted, not the clock, in case it is the supervisor that was paused.
        while self._silent_seconds < seconds:
            try:
                if not await asyncio.wait_for(self._receive(), 1):
                    return
                self._silent_seconds = 0
            except TimeoutError:
                self._silent_seconds += 1
        log.error("A worker has been silent for %d s.", seconds)
        self.send(signal.SIGKILL)

    def adopt(self, connection: socket.socket) -> bool:
        if self.models and self._silent_seconds < _SUSPECT_SECONDS:
            with suppress(OSError):  # It is swamped, stopping or dead.
                return bool(socket.send_fds(self.channel, [b"."], [connection.fileno()]))
        return False

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            self.process.send_signal(number)

    async def _receive(self) -> bytes:
        with suppress(ConnectionError):  # It ended with connections still in the channel.
            return await asyncio.get_running_loop().sock_recv(self.channel, 4096)
        return b""
