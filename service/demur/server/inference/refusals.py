"""Hold refusals back, so that clients which retry at once cannot spend the cores on them."""

import asyncio
from time import monotonic

_SHORTEST_SECONDS = 0.05
_LONGEST_SECONDS = 3
"""An accepted request may wait that long too."""
_REFUSALS_PER_SECOND = 100
_MOST_HELD_LONG = 1000
"""Each holds the start of its body meanwhile."""
_BUSY_SECONDS = 3
"""A model counts as busy for this long after a batch."""


class RefusalBrake:
    """Delays each refusal briefly, and a flood of them further while several models are busy.

    Refusing an upload costs as much as answering a small image, and the flooded model's clients
    must not take that time from another's.
    """

    def __init__(self) -> None:
        self._last_batch_at: dict[str, float] = {}
        self._held = 0

    def note_batch(self, model: str) -> None:
        """Note that a model has work. Any thread may call this."""
        self._last_batch_at[model] = monotonic()

    def delay(self) -> float:
        """Return the seconds for which the next refusal would be held."""
        since = monotonic() - _BUSY_SECONDS
        busy_models = [time for time in self._last_batch_at.copy().values() if time > since]
        if len(busy_models) < 2 or self._held >= _MOST_HELD_LONG:
            return _SHORTEST_SECONDS
        return min(_SHORTEST_SECONDS + self._held / _REFUSALS_PER_SECOND, _LONGEST_SECONDS)

    async def hold(self) -> None:
        """Wait until a refusal may be sent."""
        seconds = self.delay()
        self._held += 1
        try:
            await asyncio.sleep(seconds)
        finally:
            self._held -= 1
