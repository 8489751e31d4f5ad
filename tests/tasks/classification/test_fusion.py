from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import demur
from demur.bundle.locations import artifacts_folder
from demur.errors import DemurError
from demur.predictor import Predictor
from demur.schema import Options
from demur.tasks.classification.fusion import Frames, Opinion
from demur.uncertainty.laplace.covariance import with_bias
from demur.uncertainty.laplace.fusion import as_covariance, pool_gaussians

SEVEN, AMBIGUOUS, BOOT = (
    artifacts_folder() / f"samples/{name}.png" for name in ("seven", "ambiguous", "boot")
)


def test_a_repeated_frame_or_model_adds_no_confidence(digits):
    alone = digits.predict(AMBIGUOUS)["pmf"]
    assert demur.fuse(digits, [AMBIGUOUS] * 5)["pmf"] == pytest.approx(alone, abs=1e-5)
    assert demur.fuse([digits, demur.load()], [AMBIGUOUS])["pmf"] == pytest.approx(alone, abs=1e-5)
    assert (
        demur.fuse(digits, [SEVEN, SEVEN, AMBIGUOUS])["pmf"]
        == demur.fuse(digits, [SEVEN, AMBIGUOUS])["pmf"]
    )


def test_unfamiliar_views_are_left_out_and_reported(digits, fashion):
    answer = demur.fuse(digits, [BOOT, SEVEN])
    assert answer["pmf"] == pytest.approx(digits.predict(SEVEN)["pmf"], abs=1e-5)
    assert ([view["used"] for view in answer["views"]], answer["decision"]) == ([False, True], "7")
    for views in ([BOOT, SEVEN, fashion[1].source], [BOOT]):
        assert "unfamiliar" in demur.fuse(digits, views)["reasons"]


def test_the_covariance_holds_the_terms_between_views(digits, mnist):
    method = digits.task.calibrated
    output = method.run_network(np.array([e.source[..., None] for e in mnist[:3]]), Options())
    scores = method.score(output, Options())
    used = np.ones(3, bool)
    opinion = Opinion(digits.task, Frames(output, [0, 1, 2]), scores, ~used)

    sampling = digits.manifest.sampling
    features = with_bias(output.features).double()
    (curvature,) = method.head.posterior.last.statistics_so_far()
    posterior = (curvature.double() + sampling.prior_precision * torch.eye(65)).inverse()
    shares = torch.tensor(scores.confidence)
    expected = torch.einsum("i,ia,mab,jb,j->m", shares, features, posterior, features, shares)
    expected *= sampling.scale / sampling.temperature**2 / shares.sum() ** 2
    variances = opinion.gaussian(used).root[0].square()
    assert variances.numpy() == pytest.approx(expected.numpy(), rel=0.01)


def test_classifiers_are_pooled_as_independent():
    mean, std, root = torch.randn(1, 3), torch.rand(1, 3), torch.randn(1, 3, 3)
    found, joint = pool_gaussians([(mean, std), (-mean, root)])
    assert not found.any()
    assert torch.allclose(
        as_covariance(joint), (std.diag_embed() ** 2 + root @ root.mT) / 4, atol=1e-5
    )


def turned_and_shifted(image, random):
    turn = random.uniform(-20, 20)
    shift = random.integers(-3, 4, 2).tolist()
    return Image.fromarray(image).rotate(turn, Image.BILINEAR, translate=shift)


def error_and_nll(answers, examples):
    pmfs = np.array([answer["pmf"] for answer in answers])
    truth = [int(example.label) for example in examples]
    return np.mean(pmfs.argmax(1) != truth), -np.log(pmfs[range(len(pmfs)), truth]).mean()


def test_five_views_beat_one(digits, mnist):
    random = np.random.default_rng(0)
    examples = mnist[:200]
    views = [[turned_and_shifted(e.source, random) for _ in range(5)] for e in examples]
    alone = [digits.predict(five[0]) for five in views]
    fused = [demur.fuse(digits, five) for five in views]
    assert np.less(error_and_nll(fused, examples), error_and_nll(alone, examples)).all()


def test_what_cannot_be_fused(digits):
    bundle = demur.read_bundle()
    manifest = bundle.manifest.model_copy(update={"labels": list("abcdefghij")})
    other = Predictor(replace(bundle, manifest=manifest))
    for models, views, options, cause in [
        ([digits, other], [SEVEN], {}, "same labels"),
        (digits, [], {}, "at least one"),
        (digits, [SEVEN] * 33, {}, "At most 32"),
        (digits, [SEVEN], {"method": "votes"}, "no option but gamma"),
    ]:
        with pytest.raises(DemurError, match=cause):
            demur.fuse(models, views, **options)


def test_a_view_without_a_number_is_named(digits):
    bundle = demur.read_bundle()
    posterior = bundle.state.posterior
    broken = replace(posterior, weights=[posterior.weights[0] * torch.nan])
    predictor = Predictor(replace(bundle, state=replace(bundle.state, posterior=broken)))
    with pytest.raises(DemurError, match="not a number") as caught:
        demur.fuse([digits, predictor], [SEVEN, AMBIGUOUS])
    assert caught.value.code == "not_finite"
