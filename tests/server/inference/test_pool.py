import threading
import time

import pytest

from demur.server.inference.pool import FairPool


def test_an_owner_that_has_had_less_time_goes_first():
    pool = FairPool(1, "test")
    all_queued = threading.Event()
    order = []

    def hog():
        all_queued.wait(30)
        time.sleep(0.2)

    futures = [pool.submit("busy", hog)]
    for owner in ["busy"] * 3 + ["quiet"] * 3:
        futures.append(pool.submit(owner, lambda owner=owner: order.append(owner)))
    all_queued.set()
    for future in futures:
        future.result(30)
    assert order == ["quiet"] * 3 + ["busy"] * 3


def test_a_cancelled_job_never_runs_and_a_failed_one_fails_alone():
    pool = FairPool(1, "test")
    released = threading.Event()
    ran = []
    pool.submit(None, lambda: released.wait(30))
    cancelled = pool.submit(None, lambda: ran.append(True))
    failed = pool.submit(None, lambda: 1 / 0)
    last = pool.submit(None, lambda: "done")
    cancelled.cancel()
    released.set()
    assert last.result(30) == "done"
    assert not ran
    with pytest.raises(ZeroDivisionError):
        failed.result()
