"""A small network before a large one, through every interface."""

import asyncio
import copy
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

import demur
from demur.errors import DemurError
from demur.export.recipes.classification import cascading
from demur.export.recipes.classification import networks as default_networks
from demur.export.recipes.classification.cascading import quickest_good
from demur.schema import Options
from demur.server.inference.resources import Resources
from demur.server.inference.served_model import ServedModel
from demur.server.inference.version import ModelVersion
from demur.server.metrics import Metrics
from demur.server.settings import Settings
from tests import networks
from tests.files import encoded
from tests.serving import Server


@pytest.fixture(scope="module")
def weak_onnx(mnist, tmp_path_factory):
    path = tmp_path_factory.mktemp("network") / "weak.onnx"
    onnx.save(networks.mlp_graph(networks.trained_mlp(mnist[:200])), path)
    return path


@pytest.fixture(scope="module")
def cascade(weak_onnx, mlp_onnx, mnist, tmp_path_factory):
    path = tmp_path_factory.mktemp("bundles") / "cascade"
    demur.export_bundle(weak_onnx, mnist[:1000], path, then=mlp_onnx, calibration=mnist[1000:2000])
    return path


def answers(bundle, examples, **options):
    return list(demur.load(bundle).predict_many([e.source for e in examples], **options))


def column(found, field):
    return np.array([answer[field] for answer in found])


def test_what_is_passed_on_gets_the_large_networks_answer(cascade, mlp_bundle, mnist):
    found, large = answers(cascade, mnist[2000:]), answers(mlp_bundle, mnist[2000:])
    passed_on = column(found, "stage") == 2
    stage = demur.read_bundle(cascade).manifest.first_stage
    assert 0.2 < passed_on.mean() == pytest.approx(stage.passed_on, abs=0.06)
    assert passed_on.mean() < 0.9
    assert column(found, "pmf")[passed_on] == pytest.approx(
        column(large, "pmf")[passed_on], abs=1e-4
    )
    assert column(found, "confidence")[~passed_on].min() >= stage.passing_on.confidence
    assert column(found, "familiarity")[~passed_on].min() > 0.1

    labels = np.array([example.label for example in mnist[2000:]])
    accuracy, large_accuracy = (np.mean(column(x, "class") == labels) for x in (found, large))
    assert accuracy > large_accuracy - 0.01


def test_foreign_images_are_accepted_no_more_often(cascade, mlp_bundle, fashion):
    flagged, by_large = (column(answers(x, fashion), "outlier") for x in (cascade, mlp_bundle))
    assert flagged.sum() >= by_large.sum()


@pytest.mark.parametrize("command", ["export", "calibrate"])
def test_foreign_examples_that_the_small_network_would_answer_make_it_pass_on_more(
    command, cascade, weak_onnx, mlp_onnx, mnist, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(cascading, "milliseconds_an_image", lambda *_: 1)
    # No foreign image could resemble the familiar ones more than these do.
    lookalikes = [replace(each, label=None) for each in mnist[2000:] if each.label in "0367"]
    examples, others = lookalikes[::2], lookalikes[1::2]
    if command == "export":
        options = {"then": mlp_onnx, "calibration": mnist[1000:2000], "foreign": examples}
        demur.export_bundle(weak_onnx, mnist[:1000], tmp_path, **options)
        assert "hardly quicker" in caplog.text
    else:
        demur.calibrate_bundle(cascade, mnist[1000:2000], tmp_path, foreign=examples)
    before, after = (column(answers(x, others), "stage") == 1 for x in (cascade, tmp_path))
    assert after.mean() < 0.04
    assert before.mean() > 0.1


def test_evaluation_measures_what_is_served(cascade, mnist):
    evaluation = demur.evaluate_bundle(cascade, mnist[2000:])
    served = column(answers(cascade, mnist[2000:]), "outlier").mean()
    assert evaluation.methods["demur"].flagged == pytest.approx(served, abs=0.002)
    by_votes = column(answers(cascade, mnist[2000:], method="votes"), "outlier").mean()
    assert evaluation.methods["votes"].flagged == pytest.approx(by_votes, abs=0.002)


def test_a_stated_rate_is_set_on_the_whole(cascade, mnist, tmp_path):
    new = demur.calibrate_bundle(cascade, mnist[1000:2500], tmp_path / "new", max_error=0.05)
    found = answers(tmp_path / "new", mnist[2500:])
    wrong = column(found, "class") != [example.label for example in mnist[2500:]]
    assert wrong[~column(found, "outlier")].mean() <= 0.05 < wrong.mean()
    assert set(column(found, "stage")) == {1, 2}
    assert "a small network passes on" in demur.describe(new)


def test_other_methods_are_the_large_networks(cascade, mlp_bundle, mnist):
    found, large = (answers(x, mnist[2000:2050], method="votes") for x in (cascade, mlp_bundle))
    assert set(column(found, "stage")) == {2}
    assert (column(found, "pmf") == column(large, "pmf")).all()


def test_the_server_gives_the_same_answers_and_counts_the_stages(cascade, mnist):
    expected = answers(cascade, mnist[2000:2040])
    with Server(cascade) as server, demur.Client(server.url) as client:
        found = list(client.predict_many([e.source for e in mnist[2000:2039]]))
        found.append(client.predict(mnist[2039].source))
        counts = [server.metric("demur_cascade_answers_total", stage=n) for n in "12"]
    assert (column(found, "stage") == column(expected, "stage")).all()
    assert column(found, "pmf") == pytest.approx(column(expected, "pmf"), abs=1e-4)
    assert counts == np.bincount(column(expected, "stage"))[1:].tolist()


def test_a_quick_answer_does_not_wait_for_the_large_network(cascade, mnist, monkeypatch):
    stages = column(answers(cascade, mnist[2000:2040]), "stage").tolist()
    easy, hard = (encoded(mnist[2000 + stages.index(stage)].source) for stage in (1, 2))
    predictor = demur.load(cascade, "cpu")
    released = threading.Event()
    run = predictor.task.session.run

    async def scenario():
        metrics = Metrics()
        model = ServedModel(ModelVersion(predictor, metrics), Resources(Settings(), 1, metrics))
        monkeypatch.setattr(predictor.task.session, "run", lambda x: released.wait(30) and run(x))
        slow = asyncio.create_task(model.predict([hard], Options(), True, ""))
        await asyncio.sleep(0)
        (quick,) = await model.predict([easy], Options(), True, "")
        assert (quick["stage"], slow.done()) == (1, False)
        released.set()
        assert (await slow)[0]["stage"] == 2

    asyncio.run(scenario())


def test_a_small_network_of_another_size_resizes_the_shared_pixels(mlp, mlp_onnx, mnist, tmp_path):
    """The large network is the same one, behind a layer that halves a picture twice its size."""
    large = networks.mlp_graph(mlp)
    source = large.graph.input[0]
    halving = onnx.helper.make_node(
        "AveragePool", ["doubled"], [source.name], kernel_shape=[2, 2], strides=[2, 2]
    )
    large.graph.node.insert(0, halving)
    source.CopyFrom(onnx.helper.make_tensor_value_info("doubled", 1, ["N", 1, 56, 56]))
    onnx.save(large, tmp_path / "large.onnx")
    out = tmp_path / "bundle"
    bundle = demur.export_bundle(
        mlp_onnx, mnist[1000:1400], out, then=tmp_path / "large.onnx", unseen=True
    )
    assert bundle.manifest.input.shape == (56, 56, 1)

    found = answers(out, mnist[2000:2300])
    quick = column(found, "stage") == 1
    right = column(found, "class") == [example.label for example in mnist[2000:2300]]
    assert quick.mean() > 0.3
    assert right[quick].mean() > 0.96
    assert "OpenVINO" in demur.load(out, runtime="openvino").hardware  # It agrees.


@pytest.mark.usefixtures("few_stand_ins")
def test_networks_with_different_class_orders_are_refused(mlp, mlp_onnx, mnist, tmp_path):
    reordered = copy.deepcopy(mlp)
    with torch.no_grad():
        for parameter in reordered[3].parameters():
            parameter.copy_(parameter.roll(1, 0))
    onnx.save(networks.mlp_graph(reordered), tmp_path / "reordered.onnx")
    with pytest.raises(DemurError, match="same classes in the same order"):
        demur.export_bundle(
            tmp_path / "reordered.onnx",
            [replace(example, label=None) for example in mnist[1000:1300]],
            tmp_path / "bundle",
            then=mlp_onnx,
            unseen=True,
        )


@pytest.mark.parametrize("first_is_useless", [True, False])
def test_without_a_model_demur_keeps_only_what_is_worth_its_time(
    first_is_useless, mlp_onnx, mnist, tmp_path, monkeypatch, caplog
):
    first = mlp_onnx
    if first_is_useless:
        first = tmp_path / "useless.onnx"
        torch.manual_seed(0)
        untrained = networks.mlp()
        untrained[1].weight.data[3:] = 0
        onnx.save(networks.mlp_graph(untrained), first)
    monkeypatch.setattr(default_networks, "_SMALL_BACKBONE", first)
    monkeypatch.setattr(default_networks, "_LARGE_BACKBONE", mlp_onnx)
    caplog.set_level("INFO", "demur")
    bundle = demur.export_bundle(None, mnist[1000:1400], tmp_path / "bundle")
    assert bundle.manifest.calibration.accuracy > 0.8
    assert "ms an image" in caplog.text
    assert caplog.text.count("A sound false-alarm rate") <= 1
    stage = bundle.manifest.first_stage
    assert stage is None or (first_is_useless and stage.passed_on > 0.5)


@pytest.mark.usefixtures("few_stand_ins")
@pytest.mark.parametrize(
    ("accuracies", "errors", "flagged", "expected"),
    [
        ((0.90, 0.97, 0.97), (0.01, 0.01, 0.01), (0.05, 0.09, 0.10), "cascade"),
        ((0.97, 0.97, 0.975), (0.01, 0.01, 0.01), (0.04, 0.03, 0.03), "small"),
        ((0.97, 0.97, 0.975), (0.02, 0.01, 0.01), (0.01, 0.04, 0.04), "cascade"),
        ((0.75, 0.745, 0.745), (0.01, 0.01, 0.01), (0.80, 0.65, 0.73), "cascade"),
        ((0.80, 0.88, 0.90), (0.01, 0.01, 0.01), (0.50, 0.20, 0.25), "large"),
    ],
)
def test_the_quickest_that_is_not_clearly_worse_is_taken(accuracies, errors, flagged, expected):
    names = ("small", "cascade", "large")
    rows = zip(names, accuracies, errors, flagged, (1, 5, 20), strict=True)
    candidates = [
        SimpleNamespace(
            name=name, accuracy=right, wrongly_accepted=wrong, flagged=share, milliseconds=time
        )
        for name, right, wrong, share, time in rows
    ]
    assert quickest_good(candidates).name == expected


def test_a_cascade_of_new_heads_is_fitted_again_on_its_own_images(
    weak_onnx, mlp_onnx, mnist, tmp_path
):
    data, out = mnist[1000:1300], tmp_path / "bundle"
    first = demur.export_bundle(weak_onnx, data, out, then=mlp_onnx, new_head=True).manifest
    assert first.first_stage.fitting.images == first.fitting.images == 300
    assert demur.calibrate_bundle(out, data, out).manifest.version == first.version
