import asyncio

import pytest

from demur.errors import OverloadedError
from demur.server.inference.budget import Budget


async def started(claim):
    task = asyncio.create_task(claim)
    for _ in range(3):
        await asyncio.sleep(0)
    return task


def test_claims_wait_in_order_and_a_huge_one_runs_alone():
    async def scenario():
        budget = Budget(10, backlog=31)
        await budget.acquire(6)
        huge, small = await started(budget.acquire(30)), await started(budget.acquire(1))
        with pytest.raises(OverloadedError):
            await budget.acquire(1)
        patient = await started(budget.acquire(1, patient=True))
        budget.release(6)
        await huge
        assert budget.used == 30
        budget.release(30)
        await asyncio.gather(small, patient)
        assert budget.used == 2

    asyncio.run(scenario())


@pytest.mark.parametrize("granted_meanwhile", [False, True])
def test_a_cancelled_claim_holds_nothing(granted_meanwhile):
    async def scenario():
        budget = Budget(10, backlog=100)
        await budget.acquire(6)
        gone, behind = await started(budget.acquire(8)), await started(budget.acquire(4))
        gone.cancel()
        budget.release(6 * granted_meanwhile)
        await behind
        assert budget.used == 4 + 6 * (not granted_meanwhile)

    asyncio.run(scenario())


def test_only_a_lone_claim_can_outgrow_the_capacity():
    budget = Budget(10)
    budget.enlarge(0, 4)
    budget.enlarge(4, 20)
    with pytest.raises(OverloadedError):
        budget.enlarge(0, 1)


def test_each_owner_has_its_own_backlog_and_the_one_that_holds_least_goes_next():
    async def scenario():
        budget = Budget(10, backlog=10)
        await budget.acquire(5, "flooded")
        await budget.acquire(5, "flooded")
        flood = [await started(budget.acquire(5, "flooded")) for _ in range(2)]
        with pytest.raises(OverloadedError):
            await budget.acquire(5, "flooded")
        other = await started(budget.acquire(5, "other"))
        budget.release(5, "flooded")
        await other
        assert budget.used_by == {"flooded": 5, "other": 5}
        budget.release(5, "other")
        budget.release(5, "flooded")
        await asyncio.gather(*flood)

    asyncio.run(scenario())
