import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from demur.bundle.locations import artifacts_folder
from tests.serving import Server, head, wait_until

pytestmark = pytest.mark.slow

SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def open_files(pid):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def predict_on_a_new_connection(server):
    with server.connection() as http:
        return http.post("/v1/predict", content=SEVEN).json()["class"]


@linux_only
def test_workers_share_connections_add_up_metrics_and_are_replaced():
    with Server("--workers", 2) as server, ExitStack() as stack:
        workers = server.workers()
        assert [predict_on_a_new_connection(server) for _ in range(4)] == ["7"] * 4
        before = list(map(open_files, workers))
        for _ in range(40):
            stack.enter_context(server.connection()).post("/v1/predict", content=SEVEN)
        for worker, files in zip(workers, before, strict=True):
            assert open_files(worker) - files == pytest.approx(20, abs=2)

        os.kill(workers[0], signal.SIGKILL)
        wait_until(lambda: workers[0] not in server.workers())
        wait_until(lambda: "was killed by SIGKILL" in server.log)
        assert server.metric("demur_workers") == 1
        assert [predict_on_a_new_connection(server) for _ in range(10)] == ["7"] * 10
        wait_until(lambda: len(server.workers()) == 2)
        os.kill(workers[1], signal.SIGKILL)
        wait_until(lambda: workers[1] not in server.workers())
        assert predict_on_a_new_connection(server) == "7"
        assert server.metric("demur_requests_total", route="/v1/predict", status="200") == 55
        assert server.metric("demur_predictions_total") == 55
        wait_until(lambda: server.metric("demur_worker_replacements_total") == 2)
        assert server.metric("demur_workers") == 2  # The dead workers' gauges are gone.


def test_sigterm_turns_unready_and_finishes_what_was_accepted():
    with Server("--workers", 2) as server, ThreadPoolExecutor(8) as pool:

        def keep_asking(_):
            with server.connection() as http:
                for _ in range(20_000):
                    try:
                        assert http.post("/v1/predict", content=SEVEN).json()["class"] == "7"
                    except httpx.ConnectError:  # Any other failure is a lost request.
                        return

        slow = server.send(head(len(SEVEN)))
        clients = pool.map(keep_asking, range(4))
        wait_until(lambda: server.metric("demur_predictions_total") > 50)
        server.process.terminate()
        wait_until(lambda: server.http.get("/readyz").status_code == 503)
        assert server.http.get("/healthz").status_code == 200
        list(clients)
        with slow:
            slow.sendall(SEVEN)
            assert slow.recv(12) == b"HTTP/1.1 200"
        assert server.process.wait(30) == 0


@linux_only
def test_a_hung_worker_is_replaced():
    with Server("--hang-seconds", 3) as server:
        (worker,) = server.workers()
        os.kill(worker, signal.SIGSTOP)
        wait_until(lambda: worker not in server.workers())
        assert predict_on_a_new_connection(server) == "7"
    assert "silent for 3 s" in server.log


@linux_only
def test_workers_end_with_their_supervisor():
    with Server() as server:
        (worker,) = server.workers()
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(1.2)  # A heartbeat that is left unread turns the channel's end into an error.
        server.process.kill()
    status = Path(f"/proc/{worker}/status")
    wait_until(lambda: not status.exists() or "zombie" in status.read_text())


def test_a_folder_of_bundles(mlp_bundle, tmp_path):
    shutil.copytree(mlp_bundle, tmp_path / "my net")
    shutil.copytree(artifacts_folder(), tmp_path, dirs_exist_ok=True)
    with Server(tmp_path) as server:
        names = [model["name"] for model in server.http.get("/v1/models").json()["models"]]
        assert names == ["digits", "my net"]
        for name in names:
            answer = server.http.post(f"/v1/models/{name}/predict", content=SEVEN).json()
            assert answer["model"]["name"] == name
        assert "digits, my net" in server.http.post("/v1/predict", content=SEVEN).json()["error"]


def test_a_damaged_bundle_stops_start_up_with_one_message(mlp_bundle, tmp_path):
    folder = shutil.copytree(mlp_bundle, tmp_path / "bundle")
    (folder / "head.npz").write_bytes(b"junk")
    command = [sys.executable, "-m", "demur", "serve", folder, "--port", "0", "--workers", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert "head.npz does not match its checksum" in message


@linux_only
def test_a_second_signal_stops_hung_workers():
    with Server() as server:
        for worker in server.workers():
            os.kill(worker, signal.SIGSTOP)
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.5)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(15) == 0
