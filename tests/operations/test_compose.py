"""The compose file's services as it resolves them, but on loopback and outside containers."""

import json
import os
import shutil

import pytest

from tests.operations.programs import DOCKER, ROOT, Prometheus, run, started
from tests.serving import Server, free_port, wait_until


def on_the_host(config, name, replaced):
    """A service's command and variables, with each mount's source in place of its target."""
    service = config["services"][name]
    mounts = {volume["target"]: volume["source"] for volume in service["volumes"]}
    for secret in service.get("secrets", []):
        mounts[secret["target"]] = config["secrets"][secret["source"]]["file"]
    mounts |= replaced

    def translate(text):
        target = next((target for target in mounts if target in text), None)
        return text.replace(target, str(mounts[target])) if target else text

    words = (service.get("entrypoint") or []) + (service.get("command") or [])
    variables = {
        variable: translate(value)
        for variable, value in service.get("environment", {}).items()
        if value is not None
    }
    return list(map(translate, words)), os.environ | variables


@pytest.mark.parametrize(
    ("variables", "keys"),
    [
        ({}, []),
        ({"DEMUR_API_KEYS": " , -n*'\\1 ,second"}, ["-n*'\\1", "second"]),
        ({"DEMUR_API_KEYS_FILE": "keys"}, ["stored,1", "stored-2"]),
    ],
    ids=["no keys", "variable", "file"],
)
def test_keys_lock_the_service_and_prometheus_still_scrapes(tmp_path, variables, keys):
    if "DEMUR_API_KEYS_FILE" in variables:
        (tmp_path / "keys").write_bytes(b"\xef\xbb\xbf\r\nstored,1 \r\nstored-2")
        variables = {"DEMUR_API_KEYS_FILE": str(tmp_path / "keys")}
    resolved = run(
        "docker-compose", "config", "--format=json", cwd=ROOT, env=os.environ | variables
    )
    config = json.loads(resolved)
    with Server(env=on_the_host(config, "demur", {})[1]) as server:
        assert server.http.get("/v1/models").status_code == (401 if keys else 200)
        for key in keys:
            assert server.http.get("/v1/models", headers={"x-api-key": key}).status_code == 200

        folder = shutil.copytree(DOCKER / "prometheus", tmp_path / "configuration")
        file = folder / "prometheus.yml"
        file.write_text(file.read_text().replace("demur:8000", server.url.removeprefix("http://")))
        mounts = {"/etc/prometheus": folder, "/prometheus": tmp_path / "tsdb"}
        command, environment = on_the_host(config, "prometheus", mounts)
        address = f"127.0.0.1:{free_port()}"
        with started(
            [*command, f"--web.listen-address={address}"],
            f"http://{address}/-/ready",
            env=environment | {"TMPDIR": str(tmp_path)},
        ):
            monitor = Prometheus(f"http://{address}")
            wait_until(lambda: monitor.query("up"))
            assert monitor.value("up") == 1
            assert monitor.value("demur_workers") == 1
