"""A fixed amount of memory, lent out in the order that it was asked for."""

import asyncio

from demur.errors import OverloadedError

_LONGEST_WAIT_SECONDS = 10


class Budget:
    """A claim above the whole capacity is granted when it is the only one."""

    def __init__(self, capacity: int, backlog: int = 0) -> None:
        """`backlog` is how much the waiting claims may add up to."""
        self.capacity = capacity
        self.used = 0
        self._backlog = backlog
        self._waiting: dict[asyncio.Future[None], int] = {}

    async def take(self, amount: int, patient: bool = False) -> None:
        """A `patient` claim belongs to work that was accepted earlier, so it is never refused."""
        if not self._waiting and self._fits(amount):
            self.used += amount
            return
        if not patient and sum(self._waiting.values()) >= self._backlog:
            raise OverloadedError
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = amount
        try:
            await asyncio.wait([turn], timeout=None if patient else _LONGEST_WAIT_SECONDS)
            if not turn.done():
                raise OverloadedError
        except BaseException:
            self._waiting.pop(turn, None)
            self.give(amount if turn.done() else 0)
            raise

    def enlarge(self, held: int, amount: int) -> None:
        """Make a claim of `held` into one of `amount`. Holders that waited could deadlock."""
        if self.used > held and self.used - held + amount > self.capacity:
            raise OverloadedError
        self.used += amount - held

    def give(self, amount: int) -> None:
        self.used -= amount
        while self._waiting and self._fits(next(iter(self._waiting.values()))):
            turn = next(iter(self._waiting))
            self.used += self._waiting.pop(turn)
            turn.set_result(None)

    def _fits(self, amount: int) -> bool:
        return not self.used or self.used + amount <= self.capacity
