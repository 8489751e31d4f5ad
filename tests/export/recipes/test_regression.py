import base64
import io
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import demur
from demur.cli import main
from demur.datasets.example import Example
from demur.errors import DemurError
from tests import networks
from tests.files import encoded
from tests.flags import exposures, unfamiliar
from tests.serving import Server

RANDOM = np.random.default_rng(0)
HIDDEN = RANDOM.normal(size=(784, 24)).astype(np.float32) / 10
LAST = RANDOM.normal(size=(24, 2)).astype(np.float32)
KERNEL = RANDOM.normal(size=(4, 1, 3, 3)).astype(np.float32)
VECTOR = """(float[N, 1, 28, 28] x) => (float[N, 2] y) {
    f = Flatten(x)
    a = MatMul(f, hidden)
    h = Relu(a)
    y = MatMul(h, last)
}"""
DENSE = """(float[N, 1, 28, 28] first, float[N, 1, 28, 28] second) => (float[N, 1, 29, 29] y) {
    change = Sub(second, first)
    a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(change, kernel)
    h = Relu(a)
    y = ConvTranspose<strides = [2, 2]>(h, kernel)
}"""


def features(example):
    return np.maximum(example.source.ravel() / 255 @ HIDDEN, 0)


@pytest.fixture(scope="module")
def measured(mnist):
    """The network's own outputs, with errors of standard deviation 1 and 10."""
    errors = np.random.default_rng(1).normal(size=(len(mnist), 2)) * [1, 10]
    pairs = zip(mnist, errors, strict=True)
    return [replace(e, label=None, target=features(e) @ LAST + error) for e, error in pairs]


@pytest.fixture(scope="module")
def pairs(mnist):
    frames = np.array([e.source for e in mnist[:300]]).reshape(-1, 2, 28, 28)
    return frames, np.random.default_rng(2).normal(size=(len(frames), 29, 29))


@pytest.fixture(scope="module")
def folder(measured, pairs, tmp_path_factory):
    """With the bundles `vector` and `dense`."""
    root = tmp_path_factory.mktemp("regression")
    onnx.save(networks.graph(VECTOR, hidden=HIDDEN, last=LAST), root / "vector.onnx")
    options = {"task": "regression", "calibration": measured[500:1500], "target": ["x", "y"]}
    demur.export_bundle(root / "vector.onnx", measured[:500], root / "vector", **options)
    onnx.save(networks.graph(DENSE, kernel=KERNEL), root / "dense.onnx")
    np.savez(root / "pairs.npz", images=pairs[0], targets=pairs[1])
    arguments = [root / "dense.onnx", "--data", root / "pairs.npz", "--out", root / "dense"]
    assert main(["export", *map(str, arguments), "--task", "regression", "--unseen"]) == 0
    return root


@pytest.fixture(scope="module")
def service(folder):
    with Server(folder) as running:
        yield running


def test_intervals_cover_unseen_targets_and_foreign_images_are_flagged(folder, measured, fashion):
    found = demur.evaluate_bundle(folder / "vector", measured[1500:], foreign=[fashion[:200]])
    assert found.unfamiliar < 0.03
    assert found.foreign["foreign set 1"] > 0.9
    for quality, std in zip(found.outputs.values(), (1, 10), strict=True):
        assert quality.coverage == pytest.approx(0.9, abs=0.035)
        assert quality.rmse == pytest.approx(std, rel=0.1)
        assert quality.width == pytest.approx(2 * 1.645 * std, rel=0.12)


def test_foreign_examples_teach_the_flag_at_export_or_in_recalibration(
    folder, measured, fashion, tmp_path
):
    unseen = measured[500:1500]
    options = {"task": "regression", "calibration": unseen, "foreign": fashion[:100]}
    demur.export_bundle(folder / "vector.onnx", measured[:500], tmp_path / "a", **options)
    demur.calibrate_bundle(folder / "vector", unseen, tmp_path / "b", foreign=fashion[:100])
    missed = 1 - unfamiliar(folder / "vector", fashion[100:])
    for taught in (tmp_path / "a", tmp_path / "b"):
        assert demur.read_bundle(taught).manifest.flag.foreign.images == 100
        assert 1 - unfamiliar(taught, fashion[100:]) <= 0.75 * missed
        assert unfamiliar(taught, measured[2000:]) <= 0.025
        found = demur.evaluate_bundle(taught, measured[2000:2020], foreign=[fashion[:150]])
        assert found.foreign["foreign set 1"] == unfamiliar(taught, fashion[100:150])
        assert "Left out 100 images of foreign set 1" in found.notes[0]


def test_other_exposures_of_the_fitted_images_neither_calibrate_nor_evaluate(
    folder, measured, tmp_path
):
    copies = exposures(measured[:100], [0.8])
    with pytest.raises(DemurError, match="near-duplicates there"):
        demur.calibrate_bundle(folder / "vector", copies, tmp_path)
    found = demur.evaluate_bundle(folder / "vector", copies + measured[2000:2100])
    assert 80 <= found.images <= 100
    assert "near-duplicates of images that the bundle was fitted on" in found.notes[0]


def test_the_parts_of_an_estimate(folder, measured):
    predictor, image = demur.load(folder / "vector"), measured[2000].source
    plain, noisy = predictor.predict(image), predictor.predict(image, noise_std=0.2)
    assert plain["outputs"] == ["x", "y"]
    assert not plain["variance"]["data"].any()
    assert plain["mean"] == pytest.approx(features(measured[2000]) @ LAST, abs=1e-4)
    variance = noisy["variance"]
    assert (variance["data"] > 0).all()
    assert variance["total"] == pytest.approx(variance["data"] + variance["model"])
    wider = predictor.predict(image, coverage=0.99)["interval"]
    assert (wider["lower"] < plain["interval"]["lower"]).all()
    assert (wider["lower"] + wider["upper"]) / 2 == pytest.approx(plain["mean"], abs=1e-4)


def test_the_last_layer_variance_is_that_of_bayesian_linear_regression(folder, measured):
    bundle = demur.read_bundle(folder / "vector")
    *fitted, query = (np.append(features(e), 1) for e in [*measured[:500], measured[2000]])
    curvature, prior = np.array(fitted).T @ fitted, bundle.manifest.regression.prior_precision
    expected = [
        query @ np.linalg.solve(curvature / std**2 + prior * np.eye(25), query) for std in (1, 10)
    ]
    found = demur.load(folder / "vector").predict(measured[2000].source)["variance"]["last_layer"]
    assert found == pytest.approx(expected, rel=0.2)


def test_a_table_calibrates_and_evaluates(folder, measured, tmp_path, capsys):
    lines = ["y;speed;path;x"]
    for row, example in enumerate(measured[2000:2150]):
        (tmp_path / f"{row}.png").write_bytes(encoded(example.source))
        lines.append("{1:f};3;{row}.png;{0:f}".format(*example.target, row=row))
    table = tmp_path / "log.csv"
    table.write_text("\n".join(lines).replace(".", ",").replace(",png", ".png"))
    new, data = str(tmp_path / "new"), ["--data", str(table)]
    assert main(["calibrate", str(folder / "vector"), *data, "--coverage=50%", "--out", new]) == 0
    assert demur.read_bundle(new).manifest.regression.width[0] == pytest.approx(1.35, rel=0.3)
    assert main(["calibrate", new, *data, "--target=y", "--target=x", "--out", new]) == 1
    assert "in that order" in capsys.readouterr().err
    assert main(["evaluate", new, *data, "--out", str(tmp_path / "report.html")]) == 0
    assert "calibrated the bundle" in capsys.readouterr().out
    assert "interval width" in (tmp_path / "report.html").read_text()
    assert main(["predict", str(tmp_path / "0.png"), "--bundle", new]) == 0
    assert capsys.readouterr().out.count(" to ") == 2


def test_two_frames_give_a_dense_answer_through_every_interface(
    folder, service, pairs, tmp_path, capsys
):
    files, route = [encoded(frame) for frame in pairs[0][0]], "/v1/models/dense/predict"
    expected = demur.load(folder / "dense").predict(tuple(files))
    assert expected["mean"].shape == (1, 29, 29)
    assert "last_layer" not in expected["variance"]
    form, texts = [("file", file) for file in files], [base64.b64encode(f).decode() for f in files]
    for name, file in zip("ab", files, strict=True):
        (tmp_path / f"{name}.png").write_bytes(file)
    assert main(["predict", str(tmp_path), "--bundle", str(folder / "dense"), "--json"]) == 0
    archive = np.load(io.BytesIO(service.http.post(f"{route}?format=npz", files=form).content))
    assert archive["variance.total"] == pytest.approx(expected["variance"]["total"], abs=1e-5)
    for answer in (
        archive,
        json.loads(capsys.readouterr().out),
        service.http.post(route, json={"files": texts}).json(),
        service.http.post(f"{route}/batch", files=form * 2).json()["results"][1],
    ):
        assert np.array(answer["mean"]) == pytest.approx(expected["mean"], abs=1e-5)
    swapped = service.http.post(route, files=form[::-1]).json()
    assert np.array(swapped["mean"]) != pytest.approx(expected["mean"], abs=0.01)


@pytest.mark.parametrize(
    ("route", "files", "cause"),
    [
        ("dense/predict", 1, "takes 2 frames"),
        ("dense/predict/batch", 3, "takes 2 frames"),
        ("dense/predict/batch?format=npz", 2, "one answer"),
        ("vector/predict?method=votes", 1, "does not apply to regression"),
        ("vector/predict?passes=4", 1, "does not apply to regression"),
        ("vector/predict?coverage=0.9999", 1, "700 calibration images"),
    ],
)
def test_a_wrong_request_is_explained(service, mnist, route, files, cause):
    form = [("file", encoded(mnist[0].source))] * files
    response = service.http.post(f"/v1/models/{route}", files=form)
    assert response.status_code == 422
    assert cause in response.json()["error"]


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        (None, {}, "every target"),
        (np.zeros(3), {}, r"3 values.*shaped \(2,\)"),
        (np.zeros(2), {"max_error": 0.1}, "`max_error` is for task='classification'"),
        (np.zeros(2), {"new_head": True}, "`new_head` is for task='classification'"),
    ],
)
def test_a_wrong_export_is_explained(folder, mnist, tmp_path, target, options, cause):
    examples = [Example(e.name, e.source, target=target) for e in mnist[:60]]
    with pytest.raises(DemurError, match=cause):
        demur.export_bundle(
            folder / "vector.onnx", examples, tmp_path, task="regression", unseen=True, **options
        )
