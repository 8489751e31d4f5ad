import logging
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import onnx
import pytest

import demur
from demur.bundle.manifest import Caught
from demur.errors import DemurError, ModelError
from demur.evaluation.scoring import Scorer
from demur.export.backbone import int8 as int8_module
from demur.predictor import Predictor
from demur.runtime.backbone import Backbone
from demur.runtime.features import FeatureExtractor
from demur.uncertainty.laplace.covariance import BlockCovariance, with_bias
from tests import networks


def export(model, mnist, folder, **options):
    options = {"calibration": mnist[1000:2000], "precision": "int8"} | options
    return demur.export_bundle(model, mnist[:1000], folder, **options)


@pytest.fixture(scope="module", autouse=True)
def steady_clock():
    """Tests time nothing, so a graph's size stands for its cost."""
    with patch.object(int8_module, "milliseconds_an_image", lambda graph, _: len(graph.graph)):
        yield


@pytest.fixture(scope="module")
def int8(mlp_onnx, mnist, tmp_path_factory):
    return export(mlp_onnx, mnist, tmp_path_factory.mktemp("int8"))


@pytest.fixture
def fragile(mlp, tmp_path):
    """The same answers, but one unit is so loud that 8 bits leave nothing of the others."""
    model = networks.mlp_graph(mlp)
    w1, b1, w2, _ = (onnx.numpy_helper.to_array(t).copy() for t in model.graph.initializer)
    loudest = b1.argmax()
    w1[loudest] *= 1000
    b1[loudest] *= 1000
    w2[:, loudest] /= 1000
    for tensor, values in zip(model.graph.initializer, (w1, b1, w2), strict=False):
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    onnx.save(model, tmp_path / "fragile.onnx")
    return tmp_path / "fragile.onnx"


def test_int8_is_smaller_and_gives_nearly_the_same_answers(int8, mlp_bundle, mnist):
    exact = demur.read_bundle(mlp_bundle)
    assert len(int8.graph) < 0.4 * len(exact.graph)
    images = [example.source for example in mnist[2000:]]
    old, new = ([a["class"] for a in Predictor(b).predict_many(images)] for b in (exact, int8))
    assert np.mean(np.equal(old, new)) > 0.98
    assert (
        abs(int8.manifest.quantisation.accuracy_loss) <= int8.manifest.quantisation.changed < 0.02
    )
    assert "int8" in demur.describe(int8) and "int8" not in demur.describe(exact)


def test_weights_in_constant_nodes_are_quantised_too(mlp, int8, mnist, tmp_path):
    model = networks.mlp_graph(mlp)
    for tensor in model.graph.initializer:
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        )
    del model.graph.initializer[:]
    onnx.save(model, tmp_path / "constants.onnx")
    bundle = export(tmp_path / "constants.onnx", mnist, tmp_path / "bundle")
    assert len(bundle.graph) < 1.1 * len(int8.graph)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ("h = Relu(flat)", "no layer"),
        ("q = QuantizeLinear(flat, step)\n h = DequantizeLinear(q, step)", "already"),
        ("f = Cast<to = 10>(flat)\n g = MatMul(f, half)\n h = Cast<to = 1>(g)", "float16"),
    ],
)
def test_a_network_that_cannot_be_quantised_is_refused(mnist, tmp_path, layers, cause):
    model = networks.graph(
        f"""(float[N, 1, 28, 28] x) => (float[N, 10] y) {{
            flat = Flatten(x)
            {layers}
            y = MatMul(h, w)
        }}""",
        w=np.random.default_rng(0).random((784, 10), np.float32),
        half=np.eye(784, dtype=np.float16),
        step=np.float32(0.01),
    )
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ModelError, match=f"cannot be quantised .*{cause}"):
        export(tmp_path / "model.onnx", mnist, tmp_path / "bundle", new_head=True)


def test_an_answer_does_not_depend_on_its_batch(int8, mnist, fashion):
    predictor, image = Predictor(int8), mnist[2000].source
    together, *_ = predictor.predict_many([image, *(example.source for example in fashion[:20])])
    assert predictor.predict(image)["pmf"] == pytest.approx(together["pmf"], abs=1e-5)


def test_the_covariance_comes_from_the_quantised_graph(int8, mlp_bundle, mnist):
    pixels = np.array([example.source for example in mnist[:1000]])[..., None]
    posterior = int8.state.posterior

    def eigenvalues(bundle):
        output = Backbone(bundle.graph, bundle.manifest.layout).run(pixels)
        features = with_bias(output.features.double())
        probabilities = (features @ posterior.weights[0].double().T).softmax(1)
        return BlockCovariance.from_statistics(
            BlockCovariance.statistics(features, probabilities)
        ).eigenvalues.numpy()

    stored = pytest.approx(posterior.last.eigenvalues.numpy(), rel=1e-6, abs=1e-6)
    assert eigenvalues(int8) == stored and eigenvalues(demur.read_bundle(mlp_bundle)) != stored


@pytest.mark.parametrize("way", ["labelled", "unlabelled", "new head"])
def test_a_fall_in_accuracy_is_refused(fragile, mnist, tmp_path, way):
    options = {
        "labelled": {},
        "unlabelled": {"calibration": [replace(e, label=None) for e in mnist[1000:2000]]},
        "new head": {"new_head": True},
    }
    with pytest.raises(ModelError, match=r"int8 loses .* limit is 2.00%"):
        export(fragile, mnist, tmp_path / "bundle", **options[way])
    assert not (tmp_path / "bundle").exists()


def test_int8_is_refused_where_it_is_no_faster(mlp_onnx, mnist, tmp_path, monkeypatch):
    monkeypatch.setattr(int8_module, "milliseconds_an_image", lambda graph, _: 2.5)
    with pytest.raises(ModelError, match=r"int8 gains nothing .* 2\.5 ms an image"):
        export(mlp_onnx, mnist, tmp_path / "bundle")


def test_it_is_judged_by_its_flags_too(int8, mnist):
    assert 0 < int8.manifest.quantisation.changed_flags < 0.03
    method = Predictor(int8).task.calibrated
    features = FeatureExtractor(int8.manifest.input, method.backbone).extract(mnist[2000:], "")
    answers = Scorer.of(method, int8.manifest).score(features)
    flag = int8.manifest.flag.model_copy(update={"generated": Caught(images=120, share=1)})
    exact = int8_module.Outcome(answers, flag)
    assert int8_module.measure_loss(exact, exact, None).changed_flags == 0

    less_sure = replace(answers.served, confidence=answers.confidence - 0.05)
    with pytest.raises(ModelError, match=r"int8 flags .* more of 1,000 unseen images"):
        int8_module.measure_loss(
            exact._replace(answers=replace(answers, served=less_sure)), exact, None
        )
    blind = flag.model_copy(update={"generated": Caught(images=120, share=0.85)})
    with pytest.raises(ModelError, match=r"int8 misses 15\.00% more of 120 generated"):
        int8_module.measure_loss(exact._replace(flag=blind), exact, None)


def test_a_cascades_large_network_can_be_in_int8(int8, mlp_onnx, mnist, tmp_path):
    bundle = export(mlp_onnx, mnist, tmp_path / "bundle", then=mlp_onnx)
    assert bundle.graph == int8.graph
    assert len(bundle.first_stage_graph) > 2 * len(bundle.graph)


def test_the_limit_can_be_raised_and_the_callers_logging_is_left_alone(
    fragile, mnist, tmp_path, caplog
):
    bundle = export(fragile, mnist, tmp_path / "bundle", max_accuracy_loss=1, expect_accuracy=0)
    assert bundle.manifest.quantisation.accuracy_loss > 0.02
    assert not [record for record in caplog.records if record.name == "root"]
    assert not logging.getLogger().filters


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "half"},
        {"adf": True},
        {"task": "regression"},
        {"max_accuracy_loss": 2},
        {"precision": "float32", "max_accuracy_loss": 0.1},
    ],
)
def test_options_that_cannot_be_honoured_are_refused(mlp_onnx, mnist, tmp_path, options):
    with pytest.raises(DemurError, match=r"`(precision|max_accuracy_loss)`|precision='int8'"):
        export(mlp_onnx, mnist, tmp_path / "bundle", **options)
