"""The memory that request bodies are held in."""

from demur.errors import OverloadedError
from demur.server.inference.budget import Budget, Owner

_TINY_BYTES = 64 * 2**10
_TINY_FACTOR = 3
"""Tiny bodies may start until their model holds this many times what is free."""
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
        owner: The model that the request names. One model's bodies cannot keep another's out.

    Raises:
        OverloadedError: There is no room. Growing the claim raises this too.
    """

    def __init__(self, intake: Intake, declared_size: int, owner: Owner) -> None:
        self._intake = intake
        self._declared_size = declared_size
        self._owner = owner
        self._budget = intake.small
        self._held = 0
        # What stays free is for other models, and lets the bodies that have begun finish.
        is_tiny = 0 < declared_size <= _TINY_BYTES
        free = intake.small.capacity - intake.small.used
        if intake.small.used_by[owner] > (_TINY_FACTOR * free if is_tiny else free):
            raise OverloadedError

    def try_grow(self, size: int) -> bool:
        """Cover `size` bytes of the body if that takes no waiting, and return whether it did."""
        if self._budget_for(size) is not self._budget:
            return False
        if size > self._held:
            amount = self._amount_for(size)
            self._budget.enlarge(self._held, amount, self._owner)
            self._held = amount
        return True

    async def grow(self, size: int) -> None:
        """Move to the budget for a body of `size` bytes, and wait for room in it."""
        self.release()
        self._budget = self._budget_for(size)
        amount = self._amount_for(size)
        await self._budget.acquire(amount, self._owner)
        self._held = amount

    def release(self) -> None:
        """Give back all that is held."""
        self._budget.release(self._held, self._owner)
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
