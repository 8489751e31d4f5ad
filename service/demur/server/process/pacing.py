"""Start a crowd's requests a few at a time.

With thousands of connections, one turn of the event loop would start thousands of requests. A probe
would wait behind them all, and they would no longer fit the CPU's caches. A request that waits here
instead is only the bytes that came.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable

_STARTS_PER_TURN = 32


class Pacer:
    """A line of waiting requests for each path. Paths take turns, and so do the models."""

    def __init__(self) -> None:
        self._lines: OrderedDict[bytes, deque[Callable[[], None]]] = OrderedDict()

    def add(self, path: bytes, start: Callable[[], None]) -> None:
        """Call `start` when its turn comes."""
        if not self._lines:
            asyncio.get_running_loop().call_soon(self._take_turn)
        if path not in self._lines:
            self._lines[path] = deque()
        self._lines[path].append(start)

    def _take_turn(self) -> None:
        starts: list[Callable[[], None]] = []
        while self._lines and len(starts) < _STARTS_PER_TURN:
            path, line = self._lines.popitem(last=False)
            starts.append(line.popleft())
            if line:
                self._lines[path] = line
        if self._lines:
            asyncio.get_running_loop().call_soon(self._take_turn)
        for start in starts:
            start()
