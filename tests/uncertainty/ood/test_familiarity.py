from functools import partial

import numpy as np
import pytest
from PIL import Image

import demur
from demur.images.augmentation import adjust_levels, as_jpeg

HARMLESS = [
    partial(as_jpeg, quality=75),
    partial(adjust_levels, gain=1.1),
    partial(adjust_levels, gain=0.9),
    partial(adjust_levels, gain=0.9, black=25.5),
    partial(adjust_levels, black=25.5),
    partial(adjust_levels, black=-25.5),
]


@pytest.fixture(scope="module", params=["shipped CNN", "small MLP"])
def predictor(request, digits, mlp_bundle):
    return digits if request.param == "shipped CNN" else demur.load(mlp_bundle)


def unfamiliar(predictor, images):
    return np.mean(["unfamiliar" in answer["reasons"] for answer in predictor.predict_many(images)])


def test_p_values_of_familiar_images_are_near_uniform(predictor, mnist):
    answers = predictor.predict_many(example.source for example in mnist[2000:])
    quantiles = np.quantile([answer["familiarity"] for answer in answers], [0.1, 0.5, 0.9])
    assert quantiles == pytest.approx([0.1, 0.5, 0.9], abs=0.07)


def test_foreign_images_are_unfamiliar(predictor, mnist, fashion):
    noise = np.random.default_rng(0).integers(0, 256, (100, 28, 28), np.uint8)
    assert unfamiliar(predictor, [example.source for example in fashion]) > 0.95
    assert unfamiliar(predictor, [255 - example.source for example in mnist[:100]]) == 1
    assert unfamiliar(predictor, noise) == 1
    assert unfamiliar(predictor, [Image.new("L", (28, 28), level) for level in range(256)]) == 1


@pytest.mark.parametrize("change", HARMLESS)
def test_harmless_changes_stay_familiar(predictor, mnist, change):
    assert unfamiliar(predictor, [change(Image.fromarray(e.source)) for e in mnist[2000:]]) <= 0.05


def test_the_papers_rule_ignores_familiarity(digits, fashion):
    answer = digits.predict(fashion[0].source, method="votes", gamma=0)
    assert answer["familiarity"] < 0.01
    assert answer["outlier"] is False


def test_thirty_images_a_class_are_enough(mlp_onnx, mnist, fashion, tmp_path):
    demur.export_bundle(mlp_onnx, mnist[1000:1300], tmp_path / "bundle", unseen=True)
    predictor = demur.load(tmp_path / "bundle")
    assert unfamiliar(predictor, [example.source for example in mnist[2000:]]) < 0.04
    assert unfamiliar(predictor, [example.source for example in fashion]) > 0.8
