import re
from dataclasses import replace

import numpy as np
import pytest

import demur
from demur.errors import DataError, DemurError
from demur.tasks.description import promises


@pytest.fixture
def calibrate(mlp_bundle, mnist, tmp_path):
    def calibrate(data=mnist[1000:2000], bundle=mlp_bundle, **targets):
        return demur.calibrate_bundle(bundle, data, tmp_path / "new", **targets).manifest

    return calibrate


@pytest.fixture
def served(mnist, tmp_path):
    """The new bundle's verdicts on images that played no part in it."""

    def served():
        answers = list(demur.load(tmp_path / "new").predict_many(e.source for e in mnist[2000:]))
        labels = np.array([example.label for example in mnist[2000:]])
        wrong = np.array([answer["class"] for answer in answers]) != labels
        return labels, wrong, np.array([answer["outlier"] for answer in answers])

    return served


def unlabelled(examples):
    return [replace(example, label=None) for example in examples]


def test_the_same_images_and_targets_give_the_same_bundle(calibrate, mlp_bundle):
    manifest = demur.read_bundle(mlp_bundle).manifest
    assert (manifest.thresholds.confidence, manifest.thresholds.familiarity) == (0.9, 0.01)
    assert calibrate().version == manifest.version


def test_max_error(calibrate, served):
    manifest = calibrate(max_error=0.05)
    _, wrong, flagged = served()
    assert wrong[~flagged].mean() <= 0.05 < wrong.mean()
    assert flagged.mean() < 0.4
    assert "at most 5.00% of accepted answers are wrong" in promises(manifest)[1]


def test_max_miss_is_stricter_than_the_overall_error(calibrate, served):
    overall = calibrate(max_error=0.1).thresholds.confidence
    assert calibrate(max_error=0.1, max_miss={"5": 0.08}).thresholds.confidence > overall
    labels, wrong, flagged = served()
    assert (wrong & ~flagged)[labels == "5"].mean() <= 0.08


def test_max_flagged_uses_its_budget_and_claims_no_error_bound(calibrate, served):
    assert calibrate(max_flagged=0.15).calibration.error_bound is None
    assert 0.07 < served()[2].mean() <= 0.15


def test_the_false_alarm_rate(calibrate, served):
    calibrate(false_alarm_rate=0.2, gamma=0)
    assert served()[2].mean() == pytest.approx(0.2, abs=0.05)


def test_a_refusal_names_a_number_of_images_that_is_enough(calibrate, mnist):
    with pytest.raises(DataError, match="takes 999 independent images") as caught:
        calibrate(mnist[1000:1700], false_alarm_rate=0.001)
    needed = int(re.search(r"about ([\d,]+)", str(caught.value))[1].replace(",", ""))
    assert needed < 1050
    assert (
        calibrate(mnist[1000 : 1000 + needed], false_alarm_rate=0.001).thresholds.familiarity
        == 0.001
    )


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        ({"max_error": 0.002}, r"max_error=0.002.*about [\d,]+ in place of 1,000"),
        ({"max_miss": {"5": 0.01}}, r"max_miss={'5': 0.01}.*about [\d,]+ in place of 1,000"),
        ({"max_miss": {"cat": 0.1}}, "names 'cat', but the classes are '0'"),
        ({"max_error": 0.05, "max_flagged": 0.05}, "cannot be shown to be within max_flagged"),
        ({"max_flagged": 0.005}, "More images are unlikely"),
        ({"max_error": 5}, "`max_error` is a share between 0 and 1"),
        ({"max_error": 0.1, "gamma": 0.5}, "give one"),
    ],
)
def test_what_cannot_be_shown_is_refused(calibrate, tmp_path, targets, cause):
    with pytest.raises(DemurError, match=cause):
        calibrate(**targets)
    assert not (tmp_path / "new").exists()


def test_the_default_falls_back_and_says_so(calibrate, mnist, caplog):
    manifest = calibrate(mnist[2000:2070])
    assert manifest.thresholds.familiarity == 2 / 71
    assert "takes 399 independent images" in caplog.text
    assert (
        "2.82% of familiar images are called unfamiliar (there were too few"
        in promises(manifest)[0]
    )


def test_a_stated_rate_outlives_recalibration_or_stops_it(calibrate, mnist, tmp_path):
    calibrate(max_error=0.05)
    assert (
        calibrate(mnist[2000:], tmp_path / "new", false_alarm_rate=0.02).targets.max_error == 0.05
    )
    with pytest.raises(DataError, match="need a label on every"):
        calibrate(unlabelled(mnist[2000:]), tmp_path / "new")
    manifest = calibrate(unlabelled(mnist[2000:]), tmp_path / "new", gamma=0.8)
    assert (manifest.thresholds.familiarity, manifest.calibration.error_bound) == (0.02, None)


def test_recalibrating_on_production_images_makes_them_familiar(
    calibrate, mlp_bundle, mnist, tmp_path
):
    shifted = [replace(e, source=np.roll(e.source, 4, axis=1), label=None) for e in mnist[1000:]]
    calibrate(shifted[:1000])
    before, after = (
        demur.evaluate_bundle(bundle, shifted[1000:]).unfamiliar
        for bundle in (mlp_bundle, tmp_path / "new")
    )
    assert after < 0.025 < 0.1 < before


def test_duplicates_and_groups_count_once(calibrate, mnist):
    assert (
        calibrate(unlabelled(mnist[2000:2200]) + unlabelled(mnist[2000:2200])).calibration.images
        == 200
    )
    bursts = [replace(e, group=f"burst {row // 5}") for row, e in enumerate(mnist[2000:])]
    assert calibrate(bursts).calibration.images == 140


def test_images_that_were_fitted_on_never_calibrate(calibrate, mnist):
    assert calibrate(unlabelled(mnist[:1000] + mnist[2000:2300])).calibration.images == 300


@pytest.mark.usefixtures("few_stand_ins")
def test_groups_stay_on_one_side_of_exports_split(mlp_onnx, mnist, tmp_path, caplog):
    bursts = [replace(e, group=f"burst {row % 200}") for row, e in enumerate(mnist[1000:2000])]
    manifest = demur.export_bundle(mlp_onnx, bursts, tmp_path / "b", unseen=True).manifest
    assert (manifest.fitting.images, manifest.calibration.images) == (500, 70)
    assert "Left out" not in caplog.text


def test_without_labels_only_false_alarms_are_promised(mlp_onnx, mnist, fashion, tmp_path):
    bundle = demur.export_bundle(
        mlp_onnx, unlabelled(mnist[1000:2000]), tmp_path / "b", unseen=True
    )
    assert len(promises(bundle.manifest)) == 1
    assert "accepted answers" not in (tmp_path / "b/report.html").read_text()
    assert "unfamiliar" in demur.load(tmp_path / "b").predict(fashion[0].source)["reasons"]


def test_partial_labels_support_no_error_bound(calibrate, mnist):
    partial = mnist[2000:2900] + unlabelled(mnist[2900:])
    assert calibrate(partial).calibration.error_bound is None
    with pytest.raises(DataError, match="need a label on every"):
        calibrate(partial, max_error=0.05)


def test_a_threshold_picked_from_the_table_is_bounded_only_by_new_images(calibrate, mnist):
    assert calibrate(gamma=0.95).calibration.error_bound is None
    assert calibrate(mnist[2000:], gamma=0.95).calibration.error_bound < 0.05


def test_giving_up_a_promise_or_welcoming_strangers_is_said(calibrate, fashion, tmp_path, caplog):
    calibrate(max_error=0.05)
    calibrate(fashion, tmp_path / "new", gamma=0.9)
    assert "no longer promises {'max_error': 0.05}" in caplog.text
    assert re.search(r"\d\d% of these images were unfamiliar", caplog.text)
