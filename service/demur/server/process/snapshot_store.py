"""The supervisor's copy of each bundle in service."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from demur.server.inference.snapshots import Snapshot, SnapshotChannel


class SnapshotStore:
    """Keeps the latest snapshot that any worker has sent of a folder, and tells the others."""

    def __init__(self) -> None:
        self._latest: dict[Path, Snapshot] = {}
        self._channels: set[SnapshotChannel] = set()

    @contextmanager
    def connect(self) -> Iterator[socket.socket]:
        """Yield a worker's end of a new channel, in which every snapshot is already waiting."""
        loop = asyncio.get_running_loop()
        near_end, far_end = socket.socketpair(type=socket.SOCK_DGRAM)
        with near_end, far_end:
            channel = SnapshotChannel(near_end)
            for snapshot in self._latest.values():
                channel.send(snapshot)
            self._channels.add(channel)
            loop.add_reader(near_end, self._receive, channel)
            try:
                yield far_end
            finally:
                loop.remove_reader(near_end)
                self._channels.remove(channel)
                self._receive(channel)

    def close(self) -> None:
        """Let go of every snapshot."""
        for snapshot in self._latest.values():
            snapshot.close()

    def _receive(self, sender: SnapshotChannel) -> None:
        for snapshot in sender.receive():
            known = self._latest.get(snapshot.folder)
            if known is not None:
                if known.version == snapshot.version or known.read_at > snapshot.read_at:
                    snapshot.close()
                    continue
                known.close()
            self._latest[snapshot.folder] = snapshot
            for channel in self._channels - {sender}:
                channel.send(snapshot)
