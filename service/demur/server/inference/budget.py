"""A fixed amount of memory, lent out in the order that it was asked for."""

import asyncio

from demur.errors import OverloadedError

_LONGEST_WAIT_SECONDS = 10


class Budget:
    """A semaphore that counts bytes. A claim above the capacity is granted when it is alone.

    Args:
        capacity: How much may be held at once.
        backlog: How much the waiting claims may add up to before further ones are refused.
    """

    def __init__(self, capacity: int, backlog: int = 0) -> None:
        self.capacity = capacity
        self.used = 0
        self._backlog = backlog
        self._waiting: dict[asyncio.Future[None], int] = {}

    async def acquire(self, amount: int, patient: bool = False) -> None:
        """Wait until `amount` is free, and hold it.

        Args:
            amount: The bytes to hold.
            patient: Whether the work was accepted earlier, and so must never be refused.

        Raises:
            OverloadedError: The backlog is full, or the wait was too long.
        """
        if not self._waiting and self._fits(amount):
            self.used += amount
            return
        if not patient and sum(self._waiting.values()) >= self._backlog:
            raise OverloadedError

        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = amount
        timeout = None if patient else _LONGEST_WAIT_SECONDS
        try:
            await asyncio.wait([granted], timeout=timeout)
            if not granted.done():
                raise OverloadedError
        except BaseException:
            if granted.done():
                self.release(amount)
            else:
                del self._waiting[granted]
                self._grant_waiting()
            raise

    def enlarge(self, held: int, amount: int) -> None:
        """Make a claim of `held` into one of `amount` at once, as waiting holders could deadlock.

        Raises:
            OverloadedError: There is no room for the difference.
        """
        held_by_others = self.used - held
        if held_by_others > 0 and held_by_others + amount > self.capacity:
            raise OverloadedError
        self.used = held_by_others + amount

    def release(self, amount: int) -> None:
        """Give back an amount that was held."""
        self.used -= amount
        if self._waiting:
            self._grant_waiting()

    def _grant_waiting(self) -> None:
        while self._waiting:
            granted, amount = next(iter(self._waiting.items()))
            if not self._fits(amount):
                return
            del self._waiting[granted]
            self.used += amount
            granted.set_result(None)

    def _fits(self, amount: int) -> bool:
        return self.used == 0 or self.used + amount <= self.capacity
