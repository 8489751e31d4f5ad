import os
import re
import signal
import sys
from pathlib import Path

import pytest

from demur.bundle.locations import artifacts_folder
from demur.cli import main
from tests.serving import Server, wait_until

SEVEN = artifacts_folder() / "samples/seven.png"


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys.txt"
    file.write_bytes(b"\xef\xbb\xbfsecret-1\r\n\r\nsecret-2 \r\n")
    with Server("--api-keys-file", file, env=os.environ | {"DEMUR_API_KEYS": "a, b"}) as running:
        yield running
    assert "secret" not in running.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "Bearer secret-1"}, 200),
        ({"authorization": "bearer b"}, 200),
        ({"x-api-key": "secret-2"}, 200),
        ({"x-api-key": "a proxy's", "authorization": "Bearer a"}, 200),
        ({}, 401),
        ({"x-api-key": ""}, 401),
        ({"x-api-key": "secret"}, 401),
        ({"x-api-key": b"s\xe9cret-1"}, 401),
        ({"authorization": "Basic secret-1"}, 401),
    ],
)
def test_a_key_is_needed_for_all_that_tells_of_the_models(locked, headers, status):
    responses = [
        locked.http.post("/v1/predict", content=SEVEN.read_bytes(), headers=headers),
        *(locked.http.get(path, headers=headers) for path in ("/v1/models", "/metrics")),
    ]
    for response in responses:
        assert response.status_code == status
        assert ("www-authenticate" in response.headers) == (status == 401)


def test_probes_and_the_api_page_stay_open(locked):
    assets = re.findall(r'(?:src|href)="([^"]+)"', locked.http.get("/docs").text)
    assert assets
    for path in ("/healthz", "/readyz", *assets):
        assert locked.http.get(path).status_code == 200
    paths = locked.http.get("/openapi.json").json()["paths"]
    assert paths["/v1/predict"]["post"]["security"]
    assert "security" not in paths["/healthz"]["get"]


def test_other_users_cannot_see_the_keys(locked):
    assert "secret" not in Path(f"/proc/{locked.workers()[0]}/cmdline").read_text()


def test_the_command_line_sends_its_key(locked, monkeypatch, capsys):
    command = ["predict", str(SEVEN), "--url", locked.url]
    assert main(command) == 1
    assert "API key is missing" in capsys.readouterr().err
    monkeypatch.setenv("DEMUR_API_KEY", "secret-1")
    assert main(command) == 0


@pytest.mark.parametrize(("text", "cause"), [("\n", "holds no API keys"), ("a key", "spaces")])
def test_unusable_keys_do_not_leave_the_service_open(tmp_path, capsys, text, cause):
    (tmp_path / "keys").write_text(text)
    assert main(["serve", "--port", "0", "--api-keys-file", str(tmp_path / "keys")]) == 1
    assert cause in capsys.readouterr().err


FROM_PYTHON = """
import demur, demur.system.logs
demur.system.logs.log_to_stderr()
demur.serve(port=0, workers=1, api_keys=["keyword"])
"""


def test_python_joins_all_the_keys_and_a_new_worker_has_the_same(tmp_path):
    file = tmp_path / "keys"
    file.write_text("stored\n")
    variables = {"DEMUR_API_KEYS": "listed", "DEMUR_API_KEYS_FILE": str(file)}
    with Server(command=[sys.executable, "-c", FROM_PYTHON], env=os.environ | variables) as server:
        file.unlink()
        (worker,) = server.workers()
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: worker not in server.workers())
        for key, status in [("keyword", 200), ("listed", 200), ("stored", 200), ("", 401)]:
            assert server.http.get("/v1/models", headers={"x-api-key": key}).status_code == status


def test_a_refused_request_has_an_id_and_is_counted_under_its_route(locked):
    response = locked.http.post("/v1/models/digits/predict/batch", headers={"x-request-id": "mine"})
    assert (response.status_code, response.headers["x-request-id"]) == (401, "mine")
    metrics = locked.http.get("/metrics", headers={"x-api-key": "a"}).text
    assert 'route="/v1/models/{name}/predict/batch",status="401"} 1.0' in metrics
