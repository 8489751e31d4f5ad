"""What the supervisor and a worker tell each other.

The supervisor gives a worker its `Assignment` in an environment variable. After that they share a
pair of sockets, the channel. Connections go down it. Up come a `StartupReport`, as one line of
JSON, and then a heartbeat each second. Snapshots of bundles have a pair of their own.
"""

import json
import os
import socket
from dataclasses import asdict, dataclass, field
from typing import Self

from demur.server.settings import Settings

HEARTBEAT = b"."
# Not an argument, where other users could read the API keys.
_ASSIGNMENT_VARIABLE = "DEMUR_WORKER_ASSIGNMENT"


@dataclass(frozen=True)
class Assignment:
    """What a worker needs to start."""

    settings: Settings
    """These are settled already, so a worker that starts later has the same keys as the others."""
    slot: int
    """The worker's number, which its replacement takes over."""
    is_replacement: bool
    """Whether the service has started already. If so, the worker serves what the others do."""
    channel_descriptor: int
    snapshots_descriptor: int
    table_descriptors: list[int]
    """Those of every slot's metrics."""
    on_command_line: bool
    """Whether the service was started by the command, so that errors spell options as flags."""

    def to_environment(self) -> dict[str, str]:
        fields = asdict(self) | {"settings": self.settings.model_dump()}
        return {_ASSIGNMENT_VARIABLE: json.dumps(fields)}

    @classmethod
    def from_environment(cls) -> Self:
        fields = json.loads(os.environ[_ASSIGNMENT_VARIABLE])
        settings = Settings(**fields.pop("settings"))
        return cls(settings, **fields)


@dataclass(frozen=True)
class StartupReport:
    """A description of each model that a worker serves, or the reason why it cannot start."""

    models: list[str] = field(default_factory=list)
    default_model: str | None = None
    error: str | None = None

    def to_line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Self:
        return cls(**json.loads(line))


def send_connection(channel: socket.socket, connection: socket.socket) -> None:
    """Pass a connection down a channel.

    Raises:
        OSError: The channel is full or closed.
    """
    socket.send_fds(channel, [b"."], [connection.fileno()])


def receive_connection(channel: socket.socket) -> socket.socket | None:
    """Take a connection from a channel. None is one that was lost for lack of a descriptor.

    Raises:
        BlockingIOError: No connection is waiting.
        EOFError: None is waiting, and none can come.
    """
    try:
        message, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    except ConnectionResetError as error:  # The supervisor was killed with a heartbeat unread.
        raise EOFError from error
    if not message:
        raise EOFError
    if not descriptors:
        return None
    connection = socket.socket(fileno=descriptors[0])
    # Otherwise a worker that is started meanwhile would hold it open for good.
    connection.set_inheritable(False)
    return connection
