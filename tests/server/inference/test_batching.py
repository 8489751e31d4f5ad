import asyncio
import threading
import time

import pytest

from demur.server.inference.batching import Batcher


def batcher(run, max_size=4):
    return Batcher(run, max_size, on_depth=lambda: None)


def test_whatever_waits_is_batched_and_kinds_take_turns():
    batches = []

    def run(kind, jobs):
        batches.append((kind, jobs))
        return [f"{kind}{job}" for job in jobs]

    async def scenario():
        queue = batcher(run)
        futures = [queue.submit("a", jobs) for jobs in ([0], [1, 2], [3], [4, 5], [6, 7, 8])]
        return [
            *await asyncio.gather(*futures, queue.submit("b", [0])),
            await queue.submit("a", [9]),
        ]

    answers = [" ".join(results) for results in asyncio.run(scenario())]
    assert answers == ["a0", "a1 a2", "a3", "a4 a5", "a6 a7 a8", "b0", "a9"]
    assert batches == [("a", [0, 1, 2, 3]), ("b", [0]), ("a", [4, 5]), ("a", [6, 7, 8]), ("a", [9])]


def test_slow_or_unknown_work_stays_off_the_event_loop():
    def run(seconds, jobs):
        time.sleep(seconds)
        return [threading.current_thread() is threading.main_thread()]

    async def scenario():
        queue = batcher(run)
        return [await queue.submit(seconds, [None]) for seconds in (0, 0.03, 0.03, 0.03)]

    assert asyncio.run(scenario()) == [[False]] * 4


def test_a_failed_batch_and_a_cancelled_job_leave_the_rest_running():
    async def scenario():
        queue = batcher(lambda kind, jobs: [1 / job for job in jobs])
        with pytest.raises(ZeroDivisionError):
            await queue.submit("", [0])
        abandoned, wanted = (asyncio.create_task(queue.submit("", [job])) for job in (0, 2))
        await asyncio.sleep(0)
        abandoned.cancel()
        return await wanted

    assert asyncio.run(scenario()) == [0.5]
