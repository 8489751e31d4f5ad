"""Networks that misbehave, and bundles that are hostile or half written."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import demur
from demur.bundle.store import read_bundle, write_bundle
from demur.errors import BundleError, ModelError
from demur.graph.editing import Nodes, replace_all
from demur.graph.inputs import PIXELS
from demur.predictor import Predictor
from demur.runtime.session import Session
from tests import networks
from tests.files import encoded
from tests.serving import Server

pytestmark = pytest.mark.slow

WHITE = np.full((28, 28), 255, np.uint8)


def with_fault(bundle, value):
    """Adds `value` to the features of a white image. None makes the whole run fail instead."""
    model, nodes = onnx.load_from_string(bundle.graph), Nodes("fault")
    model.graph.node[-1].output[0] = "sound"
    darkest = nodes.add("ReduceMin", nodes.add("Flatten", PIXELS), axes=[1])
    index = nodes.add("Cast", darkest, to=onnx.TensorProto.INT64)
    table = nodes.constant([0] * 255 + ([] if value is None else [value]), np.float32)
    nodes.add("Add", "sound", nodes.add("Gather", table, index), output="demur/features")
    replace_all(model.graph.node, [*model.graph.node, *nodes.made])
    return replace(bundle, graph=model.SerializeToString())


@pytest.mark.parametrize("method", ["calibrated", "votes"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, None])
def test_an_image_that_breaks_the_network_fails_alone(mlp_bundle, mnist, value, method):
    predictor = Predictor(with_fault(read_bundle(mlp_bundle), value))
    images = [mnist[0].source, WHITE, mnist[0].source]
    first, broken, last = predictor.predict_many(images, method=method, gamma=0)
    assert broken.code == ("network_failed" if value is None else "not_finite")
    expected = demur.load(mlp_bundle).predict(images[0], method=method)["pmf"]
    assert first["pmf"] == last["pmf"] == pytest.approx(expected, abs=1e-5)


def test_a_graph_cannot_take_weights_from_other_files(tmp_path, monkeypatch):
    model = networks.graph("(float[N] x) => (float[M] y) { y = Add(x, w) }", w=np.ones(999, "f4"))
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="secret", size_threshold=0)
    with pytest.raises(ModelError):
        Session((tmp_path / "m.onnx").read_bytes())


def test_a_bundle_may_link_only_within_itself(mlp_bundle, tmp_path):
    folder = tmp_path / "bundle"
    shutil.copytree(mlp_bundle, folder / "..data")  # As Kubernetes mounts a ConfigMap.
    for file in mlp_bundle.iterdir():
        (folder / file.name).symlink_to(f"..data/{file.name}")
    assert read_bundle(folder).manifest == read_bundle(mlp_bundle).manifest
    (folder / "head.npz").unlink()
    (folder / "head.npz").symlink_to(mlp_bundle / "head.npz")
    with pytest.raises(BundleError, match=r"head\.npz links outside"):
        read_bundle(folder)
    (folder / "head.npz").unlink()
    os.mkfifo(folder / "head.npz")
    with pytest.raises(BundleError, match="not a plain file"):
        read_bundle(folder)


KILLED_WRITER = """
import itertools, os, signal, sys
from dataclasses import replace
from demur.bundle import folders as storage
from demur.bundle.store import read_bundle, write_bundle

folder, one_step = sys.argv[1], sys.argv[2] == "True"
if not one_step:  # As on a file system that cannot exchange two folders.
    storage._exchange = lambda *_: False
first = read_bundle(folder)


def marked(age, mark):
    manifest = first.manifest.model_copy(update={"labels": [age] * 10})
    state = replace(first.state, true_probabilities=first.state.true_probabilities * 0 + mark)
    return replace(first, manifest=manifest, state=state, origin=None)


old = marked("old", 0)
new = marked("new", 1)
for fatal in itertools.count():
    write_bundle(folder, old, lambda _: "")
    if not os.fork():
        # Python reports each operation on a file just before it is done.
        steps = itertools.count()
        sys.addaudithook(lambda *_: next(steps) == fatal and os.kill(os.getpid(), signal.SIGKILL))
        write_bundle(folder, new, lambda _: "")
        os._exit(0)
    _, killed = os.wait()
    found = read_bundle(folder)
    age = found.manifest.labels[0]
    assert found.state.true_probabilities[0] == ["old", "new"].index(age)
    print(age)
    if not killed:
        break
"""


@pytest.mark.parametrize("one_step", [True, False])
def test_a_writer_killed_at_any_step_leaves_a_whole_bundle(light_bundle, tmp_path, one_step):
    folder = shutil.copytree(light_bundle, tmp_path / "bundle")
    script = [sys.executable, "-c", KILLED_WRITER, folder, str(one_step)]
    outcomes = subprocess.check_output(script, text=True).split()
    assert outcomes == sorted(outcomes, reverse=True)
    assert outcomes.count("old") > 5
    assert outcomes.count("new") > 1


def test_labels_and_names_stay_text(mlp_bundle, mnist, tmp_path):
    name, label = 'a"} 1\n<b>{x}', '=1+1 "<script>\n\x1b[2J'
    old = read_bundle(mlp_bundle)
    manifest = old.manifest.model_copy(update={"labels": [f"{label}{n}" for n in range(10)]})
    write_bundle(tmp_path / name, replace(old, manifest=manifest), lambda _: "")
    with Server(tmp_path) as server:
        answer = server.http.post("/v1/predict", content=encoded(mnist[0].source)).json()
        assert answer["class"] == label + mnist[0].label
        assert server.metric("demur_predictions_total", model=name) == 1
    assert "\n<b>" not in server.log
    assert "\x1b" not in demur.describe(read_bundle(tmp_path / name))
