"""What becomes of a service whose only worker meets trouble."""

import os
import resource
import shutil
import signal
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from demur.bundle.locations import artifacts_folder
from tests.serving import Server, head, reply, wait_until

SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()
# Every process of the service imports this as it starts.
STAND_IN = """
import os, sys
from pathlib import Path

if "demur.server.process.worker" in sys.orig_argv:
    switches = Path(__file__).parent
    if (switches / "cannot-start").exists():
        os._exit(9)

    from demur.runtime.session import Session

    def run(session, *inputs, sound_run=Session.run):
        if (switches / f"fail-{os.getpid()}").exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return sound_run(session, *inputs)

    Session.run = run
"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    switches = tmp_path_factory.mktemp("switches")
    (switches / "sitecustomize.py").write_text(STAND_IN)
    search_path = os.pathsep.join([str(switches), *sys.path])
    temporary = tmp_path_factory.mktemp("temporary")
    environment = os.environ | {"PYTHONPATH": search_path, "TMPDIR": str(temporary)}
    with Server("--review-dir", switches / "review", env=environment) as server:
        server.switches = switches
        server.temporary = temporary
        yield server


@contextmanager
def no_more_files(pid):
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


def test_a_killed_worker_takes_only_its_own_requests_with_it(lone):
    assert lone.http.post("/v1/predict", content=SEVEN).status_code == 200
    before = lone.metric("demur_predictions_total")
    (worker,) = lone.workers()
    assert str(lone.temporary) not in Path(f"/proc/{worker}/maps").read_text()
    shutil.rmtree(lone.temporary)
    shutil.rmtree(lone.switches / "review")
    (lone.switches / "review").touch()  # That would stop a service from starting.
    (lone.switches / "cannot-start").touch()

    os.kill(worker, signal.SIGSTOP)
    with lone.send(head(len(SEVEN)) + SEVEN) as never_taken_up:
        wait_until(lambda: not lone.has_connections_to_accept())
        os.kill(worker, signal.SIGBUS)
        os.kill(worker, signal.SIGCONT)
        wait_until(lambda: "Worker 0 was killed by SIGBUS; starting another." in lone.log)
        wait_until(lambda: "A worker ended with status 9 while it started." in lone.log)
        (lone.switches / "cannot-start").unlink()
        assert reply(never_taken_up)[1]["class"] == "7"
        # The connection would stay open if the replacement had inherited it as well.
        never_taken_up.shutdown(socket.SHUT_WR)
        assert never_taken_up.recv(1) == b""
    assert lone.metric("demur_predictions_total") == before + 1
    assert lone.metric("demur_workers") == 1

    # An inherited snapshot would stay in memory long after its version had been replaced.
    (replacement,) = lone.workers()
    files = [os.path.realpath(link) for link in Path(f"/proc/{replacement}/fd").iterdir()]
    assert any("demur-metrics" in file for file in files)
    assert not any("demur-bundle" in file for file in files)


def test_a_worker_whose_device_keeps_failing_turns_unready_and_is_replaced(lone):
    (worker,) = lone.workers()
    switch = lone.switches / f"fail-{worker}"

    def fail(times):
        switch.touch()
        for _ in range(times):
            response = lone.http.post("/v1/predict", content=SEVEN)
            assert (response.status_code, response.json()["code"]) == (503, "device_failed")

    with lone.connection() as probe:
        for _ in range(2):
            fail(2)
            assert probe.get("/readyz").status_code == 200
            switch.unlink()
            assert lone.http.post("/v1/predict", content=SEVEN).status_code == 200
        fail(3)
        unready = probe.get("/readyz")
    assert (unready.status_code, unready.json()["code"]) == (503, "device_failed")

    wait_until(lambda: "Worker 0 ended with status 1; starting another." in lone.log)
    assert "illegal memory access" in lone.log
    assert lone.http.post("/v1/predict", content=SEVEN).json()["class"] == "7"
    assert lone.http.get("/readyz").status_code == 200


def test_running_out_of_descriptors_is_logged_once_and_survived(lone):
    (worker,) = lone.workers()
    with no_more_files(worker):
        for _ in range(3):
            with lone.send(b"") as dropped:
                assert dropped.recv(1) == b""
    with no_more_files(lone.process.pid):
        waiting = lone.send(head(len(SEVEN)) + SEVEN)
        wait_until(lambda: "so new connections wait" in lone.log)
    with waiting:
        assert reply(waiting)[1]["class"] == "7"
    assert "so a worker is dropping new connections" in lone.log
    assert lone.log.count("Out of file descriptors at a limit of 3") == 2
