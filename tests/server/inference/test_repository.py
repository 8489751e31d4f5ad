import json
import shutil
from dataclasses import replace

import pytest

from demur.bundle.locations import artifacts_folder
from demur.bundle.store import read_bundle, write_bundle
from tests.serving import Server, under_load, wait_until

pytestmark = pytest.mark.slow

SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()


@pytest.fixture(scope="module")
def live(mlp_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    shutil.copytree(mlp_bundle, folder / "net")
    options = "--workers", 2, "--reload-seconds", 0.02, "--log-format", "json"
    with Server(folder, *options) as server:
        server.folder = folder
        yield server


def publish(folder, bundle, mark, **changes):
    manifest = bundle.manifest.model_copy(update={"labels": [f"{mark} {n}" for n in range(10)]})
    return write_bundle(folder, replace(bundle, manifest=manifest, **changes), lambda _: "")


def versions(server, name="net"):
    """New connections go to the workers in turn."""
    found = set()
    for _ in range(2):
        with server.connection() as http:
            found.add(http.get(f"/v1/models/{name}").json().get("version"))
    return found


def test_twenty_swaps_under_load_fail_no_request(live, light_bundle):
    bundle, marks = read_bundle(light_bundle), {}
    marks[publish(live.folder / "net", bundle, "first").manifest.version] = "first"
    wait_until(lambda: versions(live) == marks.keys())
    with under_load(f"{live.url}/v1/models/net/predict", SEVEN) as answers:
        for mark in map(str, range(20)):
            marks[version := publish(live.folder / "net", bundle, mark).manifest.version] = mark
            wait_until(lambda v=version: any(a["model"]["version"] == v for a in answers[-8:]))
    assert {(a["model"]["version"], a["class"]) for a in answers} <= {
        (version, f"{mark} 7") for version, mark in marks.items()
    }
    wait_until(lambda: versions(live) == {version})
    assert live.metric("demur_model_info", model="net") == 1
    assert live.metric("demur_model_info", version=version) == 1


@pytest.mark.parametrize("harm", ["damaged", "not a number", "mismatched", "deleted"])
def test_a_bad_version_leaves_the_old_one_in_service(live, mlp_bundle, harm):
    bundle, folder = read_bundle(mlp_bundle), live.folder / "net"
    good = publish(folder, bundle, harm).manifest.version
    wait_until(lambda: versions(live) == {good} and not live.metric("demur_bundle_rejected"))
    before = live.metric("demur_bundle_loads_total", result="rejected")
    (weights,) = bundle.state.posterior.weights
    if harm == "damaged":
        (folder / "head.npz").write_bytes(b"half a copy")
    elif harm == "deleted":
        shutil.rmtree(folder)
    else:
        wrong = weights * float("nan") if harm == "not a number" else weights[:3]
        posterior = replace(bundle.state.posterior, weights=[wrong])
        publish(folder, bundle, "bad", state=replace(bundle.state, posterior=posterior))
    wait_until(lambda: live.metric("demur_bundle_rejected", model="net") == 1)
    assert live.metric("demur_bundle_loads_total", result="rejected") > before
    assert live.http.post("/v1/models/net/predict", content=SEVEN).json()["class"] == f"{harm} 7"


def test_a_bad_bundle_that_was_never_served_is_forgotten_with_its_folder(live):
    (live.folder / "stray").mkdir()
    (live.folder / "stray/manifest.json").write_text("{")
    wait_until(lambda: live.metric("demur_bundle_rejected", model="stray") == 1)
    shutil.rmtree(live.folder / "stray")
    wait_until(lambda: live.metric("demur_bundle_rejected", model="stray") == 0)


def test_a_link_can_be_added_and_pointed_at_another_version(live, mlp_bundle):
    for target in (mlp_bundle, artifacts_folder() / "digits"):
        (live.folder / ".next").symlink_to(target)
        (live.folder / ".next").replace(live.folder / "current")
        version = read_bundle(target).manifest.version
        wait_until(lambda v=version: versions(live, "current") == {v})
    assert live.http.post("/v1/models/current/predict", content=SEVEN).json()["class"] == "7"


def test_logs_are_json_and_carry_the_request_id(live):
    given = live.http.post("/v1/models/net/predict", content=b"", headers={"x-request-id": 'a"1'})
    made = [live.http.get('/no%0A"where', headers={"x-request-id": "x" * 200}) for _ in range(2)]
    first, second = (response.headers["x-request-id"] for response in made)
    assert (given.headers["x-request-id"], len({first, second, "x" * 200})) == ('a"1', 3)
    wait_until(lambda: second in live.log)
    entries = {e.get("request_id"): e for e in map(json.loads, live.log.splitlines())}
    assert entries['a"1']["status"] == 400
    assert entries[first]["path"] == '/no\n"where'
