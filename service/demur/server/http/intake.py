"""The memory that request bodies are held in."""

from demur.errors import OverloadedError
from demur.server.inference.budget import Budget

_TINY_BYTES = 64 * 2**10
SMALL_BYTES = 2**20
_MEDIUM_BYTES = 32 * 2**20
_EARNEST_BYTES = 256 * 2**10
"""A larger body gets room for all of itself only once this much has come."""
_OVERHEAD_BYTES = 8192
"""What a request holds beside its body."""


class Intake:
    """A budget each for small, medium and huge bodies, so that none waits for a larger kind.

    Args:
        memory: The bytes that all bodies together may hold.
        body_seconds: How long a client may take to send a body.
    """

    def __init__(self, memory: int, body_seconds: float) -> None:
        self.body_seconds = body_seconds
        self.small = Budget(memory // 6)
        self.medium = Budget(memory // 2, backlog=memory)
        self.huge = Budget(memory // 3, backlog=memory)


class Claim:
    """One body's share of the intake.

    A small body is charged as it arrives, and is refused if there is no room. A larger one waits
    for room for all of itself, since bodies that each held a part could all be stuck.

    Args:
        intake: The budgets to draw on.
        declared_size: The request's Content-Length, or 0 for a chunked body.

    Raises:
        OverloadedError: There is no room. Growing the claim raises this too.
    """

    def __init__(self, intake: Intake, declared_size: int) -> None:
        self._intake = intake
        self._declared_size = declared_size
        self._budget = intake.small
        self._held = 0
        # The other half lets bodies that have begun finish, instead of all failing halfway.
        is_tiny = 0 < declared_size <= _TINY_BYTES
        if not is_tiny and intake.small.used > intake.small.capacity / 2:
            raise OverloadedError

    def try_grow(self, size: int) -> bool:
        """Cover `size` bytes of the body if that takes no waiting, and return whether it did."""
        if self._budget_for(size) is not self._budget:
            return False
        if size > self._held:
            amount = self._amount_for(size)
            self._budget.enlarge(self._held, amount)
            self._held = amount
        return True

    async def grow(self, size: int) -> None:
        """Move to the budget for a body of `size` bytes, and wait for room in it."""
        self.release()
        self._budget = self._budget_for(size)
        amount = self._amount_for(size)
        await self._budget.acquire(amount)
        self._held = amount

    def release(self) -> None:
        """Give back all that is held."""
        self._budget.release(self._held)
        self._held = 0

    def _budget_for(self, size: int) -> Budget:
        expected_size = self._declared_size or size
        if size < _EARNEST_BYTES or expected_size <= SMALL_BYTES:
            return self._intake.small
        if expected_size <= _MEDIUM_BYTES:
            return self._intake.medium
        return self._intake.huge

    def _amount_for(self, size: int) -> int:
        if self._budget is self._intake.small:
            return size + _OVERHEAD_BYTES
        return self._declared_size or 2 * size  # A chunked body is taken to be half done.
