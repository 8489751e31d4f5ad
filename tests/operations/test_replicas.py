import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import httpx

from demur.bundle.locations import artifacts_folder
from tests.operations.programs import answers, nginx
from tests.serving import Server, free_port, under_load, wait_until

SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()


def test_a_rolling_restart_behind_nginx_fails_no_request(tmp_path):
    backs = [free_port(), free_port()]
    with ExitStack() as stack:
        replicas = [stack.enter_context(Server("--port", port)) for port in backs]
        url = f"http://127.0.0.1:{stack.enter_context(nginx(tmp_path, backs))}"
        # nginx keeps a copy of a small upload to send again, and streams a large one.
        with (
            under_load(f"{url}/v1/predict", SEVEN, clients=6) as replies,
            under_load(f"{url}/v1/predict", SEVEN + bytes(200_000), clients=4) as large_replies,
        ):
            for old, port in zip(replicas, backs, strict=True):
                wait_until(lambda s=old: s.metric("demur_predictions_total") > 100)
                old.process.terminate()
                assert old.process.wait(40) == 0
                new = stack.enter_context(Server("--port", port))
                wait_until(lambda s=new: s.metric("demur_predictions_total") > 100)
    assert {reply["class"] for reply in replies} == {"7"}
    assert {reply["class"] for reply in large_replies} == {"7"}


ON_THIS_MACHINE_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
CLUSTER = """
import sys, ray
from ray import serve
from demur.server.ray import application

ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=10**8, log_to_driver=False)
serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
serve.run(application({"replicas": "2"}), route_prefix="/vision")
for _ in sys.stdin:
    (details,) = serve.context._get_global_client().get_serve_details()["applications"].values()
    replicas = details["deployments"]["demur"]["replicas"]
    running = [replica["pid"] for replica in replicas if replica["state"] == "RUNNING"]
    print("Running:", *running, flush=True)
serve.shutdown()
"""


def test_two_ray_replicas_serve_and_one_can_be_killed():
    """Ray asks cloud metadata services where it runs, so it gets a network of loopback alone."""
    isolated = [
        "unshare",
        "--net",
        "--map-root-user",
        "sh",
        "-c",
        'ip link set lo up && "$@"',
        "sh",
    ]
    subprocess.run([*isolated, sys.executable, "-m", "tests.operations.test_replicas"], check=True)


def kill_one_of_two_ray_replicas():
    port, pipes = free_port(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    url = f"http://127.0.0.1:{port}/vision"
    patient = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}
    quiet = os.environ | ON_THIS_MACHINE_ONLY | patient | {"DEMUR_API_KEYS": "secret"}
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER, str(port)], env=quiet, **pipes
    ) as cluster:

        def replicas():
            print(file=cluster.stdin, flush=True)
            line = next(line for line in cluster.stdout if line.startswith("Running:"))
            return set(map(int, line.split()[1:]))

        def serving():
            """The replicas that have made predictions, each known by when its series began."""
            key = {"x-api-key": "secret"}
            with httpx.Client(base_url=url, headers=key, timeout=60, trust_env=False) as http:
                for _ in range(30):
                    assert http.post("/v1/predict", content=SEVEN).json()["class"] == "7"
                pages = [http.get("/metrics").text for _ in range(30)]
            busy = [page for page in pages if not re.search(r"demur_batch_size_sum\S* 0.0", page)]
            return {re.search(r"demur_batch_size_created{\S* (\S+)", page)[1] for page in busy}

        victim, survivor = replicas()
        for path in ("/v2/health/ready", "/docs", "/static-offline-docs/swagger-ui.css", "/"):
            assert answers(url + path)
        assert httpx.get(url, trust_env=False).headers["location"] == "/vision/"
        assert httpx.get(f"{url}/v1/models", trust_env=False).status_code == 401
        before = serving()
        assert len(before) == 2
        os.kill(victim, signal.SIGKILL)
        assert len(serving() & before) == 1
        wait_until(lambda: len(now := replicas()) == 2 and victim not in now, 120)
        assert survivor in replicas()


if __name__ == "__main__":
    kill_one_of_two_ray_replicas()
