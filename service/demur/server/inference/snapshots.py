"""Copies of the bundles in service, which pass between the workers and their supervisor.

What is on disk may be damaged or gone by the time that a worker has to be replaced. So a worker
that puts a version into service sends a copy to the supervisor, which keeps the latest of each
model and sends it to every other worker, present and future.
"""

import json
import mmap
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from demur.server.memory_files import memory_file

_MAX_MESSAGE_BYTES = 2**15


@dataclass(frozen=True)
class Snapshot:
    """A bundle's files, one after another in a file that processes share. Close it after use."""

    folder: Path
    version: str
    read_at: float
    """When the folder held this, by `time.monotonic`, which is the same in every process."""
    sizes: dict[str, int]
    file: BinaryIO

    @classmethod
    def take(cls, folder: Path, version: str, read_at: float, files: dict[str, bytes]) -> Self:
        """Copy the files that were read from a folder."""
        file = memory_file("bundle")
        file.writelines(files.values())
        file.flush()
        sizes = {name: len(content) for name, content in files.items()}
        return cls(folder, version, read_at, sizes, file)

    def files(self) -> dict[str, bytes]:
        """Return the content of each file, by name."""
        # Reading the file would move a position that the other processes share.
        with mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
            return {name: memory.read(size) for name, size in self.sizes.items()}

    def close(self) -> None:
        """Let go of the copy. Its memory is freed once no process holds it."""
        self.file.close()


class SnapshotChannel:
    """One end of a pair of datagram sockets. Neither of its methods waits."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._end = end

    def send(self, snapshot: Snapshot) -> None:
        """Send a snapshot, unless the other end is gone or has left hundreds unread."""
        fields = [str(snapshot.folder), snapshot.version, snapshot.read_at, snapshot.sizes]
        with suppress(OSError):
            socket.send_fds(self._end, [json.dumps(fields).encode()], [snapshot.file.fileno()])

    def receive(self) -> list[Snapshot]:
        """Return the snapshots that have come, the latest first."""
        snapshots: list[Snapshot] = []
        while True:
            try:
                message, descriptors, _, _ = socket.recv_fds(self._end, _MAX_MESSAGE_BYTES, 1)
            except (BlockingIOError, ConnectionError):
                return sorted(snapshots, key=lambda snapshot: snapshot.read_at, reverse=True)
            folder, version, read_at, sizes = json.loads(message)
            for descriptor in descriptors:  # There is none if this process can open no more files.
                # Otherwise a worker that is started later would keep it in memory for good.
                os.set_inheritable(descriptor, False)
                file = os.fdopen(descriptor, "rb")
                snapshots.append(Snapshot(Path(folder), version, read_at, sizes, file))
