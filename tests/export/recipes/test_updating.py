import numpy as np
import pytest
import torch

import demur
from demur.datasets.sets import open_set
from demur.errors import DataError
from demur.export.backbone.feature_graph import FeatureGraph
from demur.export.commands import export_bundle
from demur.runtime.devices import CPU
from demur.uncertainty.laplace.covariance import with_bias
from examples.mnist import TEST_FILE, TRAINING_FILE

pytestmark = pytest.mark.usefixtures("few_stand_ins")


def statistics(bundle):
    posterior = bundle.state.posterior
    parts = [posterior.last, posterior.as_published().last, *posterior.inner]
    return [tensor for part in parts for tensor in part.statistics_so_far()]


def relative_gap(found, expected):
    return ((found - expected).abs().max() / expected.abs().max()).item()


def halves_and_whole(network, training, held_out, folder, **options):
    middle, options = len(training) // 2, options | {"calibration": held_out, "expect_accuracy": 0}
    whole = export_bundle(network, training, folder / "whole", **options)
    half = export_bundle(network, training[:middle], folder / "half", **options)
    updated = demur.update_bundle(
        folder / "half", training[middle:], folder / "new", calibration=held_out
    )
    return half, updated, whole


@pytest.mark.parametrize(
    "options", [{}, {"covariance": "kronecker"}, {"covariance": "full"}, {"layers": 2}], ids=str
)
def test_updating_equals_fitting_on_everything(options, mlp_onnx, mnist, tmp_path):
    half, updated, whole = halves_and_whole(
        mlp_onnx, mnist[:200], mnist[1000:1200], tmp_path, **options
    )
    assert max(map(relative_gap, statistics(updated), statistics(whole))) < 1e-6
    assert updated.manifest.fitting == whole.manifest.fitting
    assert updated.manifest.version != half.manifest.version
    assert torch.equal(updated.state.posterior.weights[0], half.state.posterior.weights[0])
    answers = demur.load(tmp_path / "new").predict_many(e.source for e in mnist[2000:2300])
    assert (
        np.mean([a["class"] == e.label for a, e in zip(answers, mnist[2000:2300], strict=True)])
        > 0.85
    )


def test_the_second_half_of_mnist_by_update_and_by_eq_18(large_data, mlp_onnx, tmp_path):
    training = open_set(large_data / "mnist" / TRAINING_FILE)
    held_out = open_set(large_data / "mnist" / TEST_FILE)[:500]
    half, updated, whole = halves_and_whole(mlp_onnx, training, held_out, tmp_path)
    recursive, by_update, expected = (
        (statistics(bundle)[0] + torch.eye(33)).inverse() for bundle in (half, updated, whole)
    )
    (weights,) = half.state.posterior.weights
    for chunk in FeatureGraph.of(half).extractor(CPU).stream(training[30_000:], ""):
        features = with_bias(chunk.output.features.double())
        p = (features @ weights.double().T).softmax(1)
        for rows in (p * (1 - p)).sqrt()[:, :, None, None] * features[:, None, None, :]:
            recursive = demur.update_covariance(recursive, rows)  # A block for each class.
    assert relative_gap(by_update, expected) < 1e-6
    assert relative_gap(recursive, expected) < 1e-6


def test_added_images_never_calibrate_and_are_never_added_twice(
    mlp_bundle, mnist, tmp_path, caplog
):
    out, added = tmp_path / "new", mnist[2000:2500]
    with pytest.raises(DataError, match="`calibration`"):
        demur.update_bundle(mlp_bundle, added, out)
    with pytest.raises(DataError, match="also in `data`"):
        demur.update_bundle(mlp_bundle, added, out, calibration=added)
    with pytest.raises(DataError, match="count them twice"):
        demur.update_bundle(mlp_bundle, mnist[:500], out, calibration=mnist[1000:2000])
    with caplog.at_level("INFO", "demur"):
        updated = demur.update_bundle(mlp_bundle, added, out, calibration=mnist[1000:2500])
    assert updated.manifest.calibration.images == 700
    assert "not retraining" in caplog.text
