"""A new head: fitted on every image and calibrated by folds, or else with images held out."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import demur
from demur.tasks.description import promises
from demur.uncertainty.optimisation import fit_linear_head
from examples.mnist import tensors

pytestmark = pytest.mark.usefixtures("few_stand_ins")


def test_a_cross_fitted_head_is_that_of_all_of_the_images(cross_fitted_bundle, mlp, mnist):
    bundle = demur.read_bundle(cross_fitted_bundle)
    assert bundle.manifest.fitting.images == 400
    images, labels = tensors(mnist[1000:1400])
    with torch.no_grad():
        features = mlp[:-1](images)
    expected = fit_linear_head(features, labels, 10)
    assert_close(bundle.state.posterior.weights[0], expected, rtol=0, atol=0.01)


def test_folds_give_estimates_and_no_bound(cross_fitted_bundle, mnist):
    manifest = demur.read_bundle(cross_fitted_bundle).manifest
    assert (manifest.calibration.kind, manifest.flag.kind) == ("cross-fitted", "cross-fitted")
    assert manifest.calibration.images == 400
    (promise,) = promises(manifest)
    assert promise.endswith("by cross-fitting.")

    test = mnist[2000:]
    answers = demur.load(cross_fitted_bundle).predict_many(example.source for example in test)
    guesses = np.array([answer["class"] for answer in answers])
    accuracy = np.mean(guesses == [example.label for example in test])
    assert manifest.calibration.accuracy == pytest.approx(accuracy, abs=0.04)


def test_a_promise_with_confidence_keeps_images_held_out(mlp_onnx, mnist, tmp_path):
    bundle = demur.export_bundle(mlp_onnx, mnist[1000:1600], tmp_path, new_head=True, max_error=0.2)
    calibration = bundle.manifest.calibration
    assert (calibration.kind, calibration.images, calibration.error_bound) == ("held-out", 210, 0.2)
    assert demur.evaluate_bundle(tmp_path, mnist[1000:1600]).images == 210
