"""A fixed amount of memory, lent out fairly among the models."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from demur.errors import OverloadedError

_LONGEST_WAIT_SECONDS = 10

Owner = str | None
"""The name of the model that work is for, if the request gives one."""


class Budget:
    """A semaphore that counts bytes. A claim above the capacity is granted when it is alone.

    Each owner's claims wait in order, and the owner that holds least goes next.

    Args:
        capacity: How much may be held at once.
        backlog: How much an owner's waiting claims may add up to before more of them are refused.
    """

    def __init__(self, capacity: int, backlog: int = 0) -> None:
        self.capacity = capacity
        self.used = 0
        self.used_by: defaultdict[Owner, int] = defaultdict(int)
        self._backlog = backlog
        self._waiting: dict[Owner, dict[asyncio.Future[None], int]] = {}

    async def acquire(self, amount: int, owner: Owner = None, patient: bool = False) -> None:
        """Wait until `amount` is free, and hold it.

        Args:
            amount: The bytes to hold.
            owner: Whose share they count towards.
            patient: Whether the work was accepted earlier, and so must never be refused.

        Raises:
            OverloadedError: The backlog is full, or the wait was too long.
        """
        if not self._waiting and self._fits(amount):
            self._add(amount, owner)
            return
        if not patient and sum(self._waiting.get(owner, {}).values()) >= self._backlog:
            raise OverloadedError

        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(owner, {})[granted] = amount
        self._grant_waiting()
        timeout = None if patient else _LONGEST_WAIT_SECONDS
        try:
            await asyncio.wait([granted], timeout=timeout)
            if not granted.done():
                raise OverloadedError
        except BaseException:
            if granted.done():
                self.release(amount, owner)
            else:
                self._stop_waiting(granted, owner)
                self._grant_waiting()
            raise

    @asynccontextmanager
    async def holding(self, amount: int, owner: Owner) -> AsyncIterator[None]:
        """Hold an amount for the length of a block, however long the wait for it is."""
        await self.acquire(amount, owner, patient=True)
        try:
            yield
        finally:
            self.release(amount, owner)

    def enlarge(self, held: int, amount: int, owner: Owner = None) -> None:
        """Make a claim of `held` into one of `amount` at once, as waiting holders could deadlock.

        Raises:
            OverloadedError: There is no room for the difference.
        """
        held_by_others = self.used - held
        if held_by_others > 0 and held_by_others + amount > self.capacity:
            raise OverloadedError
        self._add(amount - held, owner)

    def release(self, amount: int, owner: Owner = None) -> None:
        """Give back an amount that was held."""
        self._add(-amount, owner)
        if self._waiting:
            self._grant_waiting()

    def _add(self, amount: int, owner: Owner) -> None:
        self.used += amount
        self.used_by[owner] += amount

    def _grant_waiting(self) -> None:
        while self._waiting:
            owner = min(self._waiting, key=lambda waiting: self.used_by[waiting])
            granted, amount = next(iter(self._waiting[owner].items()))
            if not self._fits(amount):
                return
            # Moving to the back makes owners that hold the same take turns.
            self._waiting[owner] = self._waiting.pop(owner)
            self._stop_waiting(granted, owner)
            self._add(amount, owner)
            granted.set_result(None)

    def _stop_waiting(self, granted: asyncio.Future[None], owner: Owner) -> None:
        del self._waiting[owner][granted]
        if not self._waiting[owner]:
            del self._waiting[owner]

    def _fits(self, amount: int) -> bool:
        return self.used == 0 or self.used + amount <= self.capacity
