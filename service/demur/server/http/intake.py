"""The memory that request bodies are held in."""

from demur.errors import OverloadedError
from demur.server.inference.budget import Budget

SMALL_BYTES = 2**20
_TINY_BYTES, _MEDIUM_BYTES = 2**16, 2**25
_EARNEST_BYTES = 2**18
"""A larger body gets room for all of itself only once this much has come."""
_BYTES_A_REQUEST = 8192


class Intake:
    """Small, medium and huge bodies each have a budget, so that none waits for a larger kind."""

    def __init__(self, memory: int, body_seconds: float) -> None:
        self.body_seconds = body_seconds
        self.small = Budget(memory // 6)
        self.medium, self.huge = (Budget(share, memory) for share in (memory // 2, memory // 3))


class Claim:
    """One body's share. A small one is charged as it arrives, and is refused if there is no room.
    Others wait for room, since those that each held a part could all be stuck."""

    def __init__(self, intake: Intake, declared: int) -> None:
        """`declared` is 0 for a chunked body."""
        self._intake, self._declared = intake, declared
        self._budget, self._held = intake.small, 0
        # The other half lets bodies that have begun finish, instead of all failing halfway.
        if not 0 < declared <= _TINY_BYTES and 2 * intake.small.used > intake.small.capacity:
            raise OverloadedError

    def covers(self, size: int) -> bool:
        """Grow to `size` if that takes no waiting."""
        if self._budget_for(size) is not self._budget:
            return False
        if size > self._held:
            self._budget.enlarge(self._held, amount := self._amount(size))
            self._held = amount
        return True

    async def wait_for(self, size: int) -> None:
        self.release()
        self._budget = self._budget_for(size)
        await self._budget.take(amount := self._amount(size))
        self._held = amount

    def release(self) -> None:
        self._budget.give(self._held)
        self._held = 0

    def _budget_for(self, size: int) -> Budget:
        expected = self._declared or size
        if size < _EARNEST_BYTES or expected <= SMALL_BYTES:
            return self._intake.small
        return self._intake.medium if expected <= _MEDIUM_BYTES else self._intake.huge

    def _amount(self, size: int) -> int:
        if self._budget is self._intake.small:
            return size + _BYTES_A_REQUEST
        return self._declared or 2 * size  # A chunked body is taken to be half done.
