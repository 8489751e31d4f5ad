from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

import demur
from demur.errors import DemurError, ModelError
from demur.export.fitting.dropout import NoiseSampler, best_rate
from demur.predictor import Predictor
from demur.runtime.mc_dropout import dropout_masks
from tests import networks


@pytest.fixture(scope="module")
def bundle(mlp_onnx, mnist, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundles") / "adf"
    demur.export_bundle(mlp_onnx, mnist[:300], out, calibration=mnist[1000:1700], adf=True)
    return demur.read_bundle(out)


def variances(predictor, examples, **options):
    answers = list(predictor.predict_many([e.source for e in examples], **options))
    return {k: np.array([a["variance"][k] for a in answers]) for k in ("data", "model", "total")}


def test_the_variances_and_votes_are_those_of_the_papers(bundle, mlp, mnist):
    settings, image = bundle.manifest.dropout, mnist[2000].source
    masks = torch.from_numpy(dropout_masks(50, 32, settings.rate, settings.seed))
    with torch.no_grad():
        logits = mlp[3](mlp[:3](torch.tensor(image)[None] / 255) * masks).numpy()
    answer = Predictor(bundle).predict(image, method="dropout", passes=50)
    assert answer["variance"]["model"] == pytest.approx(logits.var(0), rel=1e-3)
    assert answer["variance"]["data"] == [0] * 10
    assert answer["pmf"] == (np.bincount(logits.argmax(1), minlength=10) / 50).tolist()
    noisy = variances(Predictor(bundle), mnist[:5], method="adf", noise_std=0.1)
    assert noisy["total"] == pytest.approx(noisy["data"] + noisy["model"])


@pytest.mark.parametrize("noise", [0.01, 0.07, 0.2])
@pytest.mark.parametrize("name", ["mlp", "digits"])
def test_the_data_variance_agrees_with_sampled_noise(bundle, mnist, name, noise):
    bundle, unseen = bundle if name == "mlp" else demur.read_bundle(), mnist[2000:2030]
    weights = bundle.state.posterior.weights[0]
    sampler = NoiseSampler(bundle.graph, weights, torch.device("cpu"), seed=1)
    sampled = sampler.variance(np.array([e.source[..., None] for e in unseen]), noise, 60)
    corrected, published = (
        variances(Predictor(bundle), unseen, method="adf", noise_std=noise, corrected=flag)["data"]
        / sampled[..., 0].numpy()
        for flag in (True, False)
    )
    assert 1 / 1.5 < np.median(corrected) < 1.5
    assert np.mean((corrected > 1 / 3) & (corrected < 3)) >= 0.8
    assert np.median(published) < 0.5


def test_noise_spreads_the_pmf_and_foreign_images_stay_unfamiliar(digits, mnist, fashion):
    def mean_confidence(noise):
        answers = digits.predict_many([e.source for e in mnist[:30]], method="adf", noise_std=noise)
        return np.mean([answer["confidence"] for answer in answers])

    assert mean_confidence(0) > mean_confidence(1) + 0.02
    for method in ("adf", "dropout"):
        assert "unfamiliar" in digits.predict(fashion[0].source, method=method)["reasons"]


@pytest.mark.parametrize("options", [{"method": "adf", "noise_std": 0.1}, {"method": "dropout"}])
def test_an_answer_depends_on_neither_its_batch_nor_how_the_passes_are_split(
    bundle, mnist, options
):
    together = variances(Predictor(bundle), mnist[:9], **options)
    alone = variances(Predictor(bundle), mnist[7:8], **options)
    huge = replace(bundle.manifest.dropout, largest=2**25 // 5)
    manifest = bundle.manifest.model_copy(update={"dropout": huge})
    split = variances(Predictor(replace(bundle, manifest=manifest)), mnist[:9], **options)
    for name, values in together.items():
        assert alone[name][0] == pytest.approx(values[7], rel=1e-3)
        assert split[name] == pytest.approx(values, rel=1e-3)


def test_the_search_finds_the_best_rate_on_either_side():
    for best in (0.005, 0.02, 0.1, 0.5):
        assert best_rate(lambda rate, best=best: abs(np.log(rate / best))) == best


def exported(text, mnist, folder, opset=13, **options):
    random = np.random.default_rng(0)
    shapes = {"w1": (28, 16), "w2": (16, 16), "w3": (16, 10)}
    weights = {name: random.normal(size=s).astype(np.float32) / 4 for name, s in shapes.items()}
    onnx.save(networks.graph(text, opset, **weights), folder / "net.onnx")
    options = {"expect_accuracy": 0, "dropout_layers": 3, "dropout_rate": 0.0} | options
    out = folder / "bundle"
    demur.export_bundle(folder / "net.onnx", mnist[:60], out, calibration=mnist[60:160], **options)
    return demur.load(out)


TOKENS_FIRST = """(float[N, 28, 28] x) => (float[N, 10] y) {
    rows = Transpose<perm = [1, 0, 2]>(x)
    a = MatMul(rows, w1)
    size = Shape(a)
    b = MatMul(a, w2)
    c = Reshape(b, size)
    d = Add(a, c)
    e = ReduceMean<axes = [0], keepdims = 0>(d)
    y = MatMul(e, w3)
}"""
FIXED_BATCH = """(float[1, 28, 28] x) => (float[1, 10] y) {
    first = Constant<value_ints = [0]>()
    rows = Squeeze(x, first)
    a = MatMul(rows, w1)
    b = Unsqueeze(a, first)
    c = MatMul(b, w2)
    e = ReduceMean<axes = [1], keepdims = 0>(c)
    y = MatMul(e, w3)
}"""
HALF_PRECISION = """(float16[N, 28, 28] x) => (float[N, 10] y) {
    h1 = Cast<to = 10>(w1)
    h2 = Cast<to = 10>(w2)
    a = MatMul(x, h1)
    b = MatMul(a, h2)
    c = Cast<to = 1>(b)
    e = ReduceMean<axes = [1], keepdims = 0>(c)
    y = MatMul(e, w3)
}"""


@pytest.mark.parametrize("text", [TOKENS_FIRST, FIXED_BATCH, HALF_PRECISION], ids=["a", "b", "c"])
@pytest.mark.usefixtures("few_stand_ins")
def test_awkward_graphs_keep_their_logits(mnist, tmp_path, text):
    predictor, images = exported(text, mnist, tmp_path, adf=True), [e.source for e in mnist[:3]]
    plain = predictor.predict_many(images, method="votes", samples=1000)
    filtered = list(predictor.predict_many(images, method="adf", noise_std=1e-6, passes=3))
    assert [a["class"] for a in filtered] == [a["class"] for a in plain]
    assert all(0 < max(a["variance"]["total"]) < 1e-6 for a in filtered)


@pytest.mark.usefixtures("few_stand_ins")
def test_dropout_works_where_adf_has_no_rule(mnist, tmp_path):
    text = TOKENS_FIRST.replace("d = Add(a, c)", "d = Floor(c)")
    with pytest.raises(ModelError, match="Floor node 'd'"):
        exported(text, mnist, tmp_path, adf=True)
    predictor = exported(text, mnist, tmp_path, dropout=True, dropout_rate=0.2)
    assert max(predictor.predict(mnist[0].source, method="dropout")["variance"]["model"]) > 0
    with pytest.raises(DemurError, match="export it with --adf"):
        predictor.predict(mnist[0].source, method="adf")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"noise_std": 0.1}, "noise_std needs method=adf"),
        ({"method": "dropout", "samples": 5}, "samples needs method=calibrated or"),
        ({"method": "votes", "coverage": 0.9}, "coverage needs method=calibrated"),
        ({"method": "dropout"}, "export it with --dropout"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(mlp_bundle, mnist, options, cause):
    with pytest.raises(DemurError, match=cause):
        demur.load(mlp_bundle).predict(mnist[0].source, **options)
