import os
import shutil
import signal
import subprocess
import sys

import pytest

from demur.bundle.locations import artifacts_folder
from demur.bundle.store import read_bundle
from demur.errors import DemurError
from demur.server.http.app import Application
from demur.server.settings import Settings
from tests.serving import UNPRIVILEGED, Server, wait_until

DIGITS = artifacts_folder() / "digits"
SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


@pytest.fixture(scope="module")
def volume(mlp_bundle, tmp_path_factory):
    """Two workers on a folder that has one usable bundle, `net`, among things that are not."""
    folder = tmp_path_factory.mktemp("volume")
    shutil.copytree(mlp_bundle, folder / "net")
    shutil.copytree(mlp_bundle, folder / "private").chmod(0)
    (folder / "lost+found").mkdir(0)
    (folder / "loop").symlink_to("loop")
    (folder / "dangling").symlink_to("nowhere")
    (folder / "notes.txt").touch()
    with Server(folder, "--workers", 2, "--reload-seconds", 0.05, command=UNPRIVILEGED) as server:
        server.folder = folder
        yield server
    (folder / "lost+found").chmod(0o700)


def answering(server, path="/v1/predict"):
    """The model that each worker answers with. New connections go to the workers in turn."""
    found = set()
    for _ in range(2):
        with server.connection() as http:
            model = http.post(path, content=SEVEN).json().get("model", {})
        found.add((model.get("name"), model.get("version")))
    return found


def rejected(server, name):
    return server.metric("demur_bundle_rejected", model=name)


def test_what_cannot_be_read_is_reported_and_stops_no_reload(volume, mlp_bundle):
    version = read_bundle(mlp_bundle).manifest.version
    wait_until(lambda: rejected(volume, "private") and rejected(volume, "loop"))
    wait_until(lambda: "private: Permission denied" in volume.log)
    wait_until(lambda: "loop: Too many levels of symbolic links" in volume.log)
    assert volume.metric("demur_bundle_rejected") == 2
    assert "lost+found" not in volume.log

    (volume.folder / "private").chmod(0o755)
    (volume.folder / "loop").unlink()
    wait_until(lambda: answering(volume, "/v1/models/private/predict") == {("private", version)})
    wait_until(lambda: volume.metric("demur_bundle_rejected") == 0)
    assert answering(volume) == {("net", version)}


def test_the_folder_of_bundles_may_itself_be_unreadable_for_a_while(volume):
    volume.folder.chmod(0)
    wait_until(lambda: rejected(volume, "net") and "Not finding new bundles" in volume.log)
    assert volume.http.post("/v1/predict", content=SEVEN).json()["class"] == "7"
    volume.folder.chmod(0o700)
    wait_until(lambda: not rejected(volume, "net"))


def test_a_name_that_is_not_text_leaves_the_metrics_readable(volume, mlp_bundle):
    link = volume.folder / os.fsdecode(b"caf\xe9")
    link.symlink_to(mlp_bundle)
    wait_until(lambda: rejected(volume, "caf?") and "is not UTF-8" in volume.log)
    link.unlink()
    wait_until(lambda: not rejected(volume, "caf?"))


def test_a_worker_that_missed_a_version_gets_it_from_the_other(volume, mlp_bundle):
    link = volume.folder / "brief"
    version = read_bundle(mlp_bundle).manifest.version
    paused, _ = volume.workers()
    os.kill(paused, signal.SIGSTOP)
    link.symlink_to(mlp_bundle)
    wait_until(lambda: "Now also serving brief" in volume.log)
    link.unlink()
    os.kill(paused, signal.SIGCONT)
    wait_until(lambda: answering(volume, "/v1/models/brief/predict") == {("brief", version)})


def test_replacements_serve_what_was_served_whatever_is_on_disk(volume):
    net = volume.folder / "net"
    shutil.copytree(DIGITS, net, dirs_exist_ok=True)
    shutil.copytree(DIGITS, volume.folder / "gone")
    version = read_bundle(DIGITS).manifest.version
    wait_until(lambda: answering(volume) == {("net", version)})
    wait_until(lambda: answering(volume, "/v1/models/gone/predict") == {("gone", version)})

    (net / "head.npz").write_bytes(b"overwritten in place")
    shutil.rmtree(volume.folder / "gone")
    (volume.folder / "half").mkdir()
    shutil.copy(DIGITS / "manifest.json", volume.folder / "half")
    killed = set(volume.workers())
    for worker in killed:
        os.kill(worker, signal.SIGKILL)
    wait_until(lambda: killed.isdisjoint(volume.workers()))
    wait_until(lambda: volume.metric("demur_worker_replacements_total") == 2)

    assert answering(volume) == {("net", version)}
    assert answering(volume, "/v1/models/gone/predict") == {("gone", version)}
    wait_until(lambda: all(rejected(volume, name) for name in ("net", "gone", "half")))


def test_an_unreadable_bundle_alone_stops_start_up_with_its_cause(mlp_bundle, tmp_path):
    folder = shutil.copytree(mlp_bundle, tmp_path / "private")
    folder.chmod(0)
    command = [*UNPRIVILEGED, "serve", tmp_path, "--port", "0", "--workers", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    folder.chmod(0o700)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"Cannot read {folder}: Permission denied." in message


def test_the_default_model_can_be_named(mlp_bundle, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).symlink_to(mlp_bundle)
    app = Application(Settings(path=tmp_path, default_model="second", reload_seconds=1e6), 1)
    assert app.repository.get(None).predictor.name == "second"
    with pytest.raises(DemurError, match="not among the models: choose one of first, second"):
        Application(Settings(path=tmp_path, default_model="third"), 1)
