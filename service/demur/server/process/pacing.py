"""Start a crowd's requests a few at a time.

With thousands of connections, one turn of the event loop would start thousands of requests. A probe
would wait behind them all, and they would no longer fit the CPU's caches. A request that waits here
instead is only the bytes that came.
"""

import asyncio
from collections import deque
from collections.abc import Callable

_SHORT_LINE = 64
_STARTS_FROM_A_LONG_LINE = 4
"""Turns cost little, so this hardly slows a flood. But others need several for each request."""


class Pacer:
    """A line of waiting requests for each path, so that one model's flood holds up no other."""

    def __init__(self) -> None:
        self._lines: dict[bytes, deque[Callable[[], None]]] = {}

    def add(self, path: bytes, start: Callable[[], None]) -> None:
        """Call `start` when its turn comes."""
        if not self._lines:
            asyncio.get_running_loop().call_soon(self._take_turn)
        if path not in self._lines:
            self._lines[path] = deque()
        self._lines[path].append(start)

    def _take_turn(self) -> None:
        starts = []
        for path, line in self._lines.copy().items():
            if len(line) > _SHORT_LINE:
                starts += [line.popleft() for _ in range(_STARTS_FROM_A_LONG_LINE)]
            else:
                starts += self._lines.pop(path)
        if self._lines:
            asyncio.get_running_loop().call_soon(self._take_turn)
        for start in starts:
            start()
