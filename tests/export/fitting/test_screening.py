"""Strays, rows left blank and near-duplicates in the user's data."""

from dataclasses import replace

import numpy as np
import pytest

import demur
from demur.errors import DataError
from demur.export.backbone.feature_graph import FeatureGraph
from demur.runtime.devices import CPU
from demur.runtime.screening import screen
from tests.flags import dead_frames, exposures, labelled, unfamiliar


@pytest.fixture
def export(mlp_onnx, tmp_path):
    def export(data, calibration=None, **options):
        out = tmp_path / "new"
        options |= {"unseen": True} if calibration is None else {"calibration": calibration}
        return out, demur.export_bundle(mlp_onnx, data, out, **options).manifest

    return export


@pytest.mark.parametrize("kind", ["dead frames", "clothes"])
def test_strays_neither_set_the_threshold_nor_become_familiar(
    kind, export, mlp_bundle, mnist, fashion, caplog
):
    strays = dead_frames(40) if kind == "dead frames" else labelled(fashion[:40], "3")
    bundle, manifest = export(mnist[:1000] + strays[:20], mnist[1000:2000] + strays[20:])
    assert unfamiliar(bundle, fashion[40:]) > unfamiliar(mlp_bundle, fashion[40:]) - 0.03
    assert unfamiliar(bundle, dead_frames(20, seed=1)) == 1
    assert unfamiliar(bundle, strays) >= 0.95
    assert sum(f"  {stray.name}\n" in caplog.text for stray in strays) >= 36
    # The rate holds on average over new images, and to within one on those that set it.
    flagged = unfamiliar(bundle, mnist[1000:2000] + strays[20:])
    assert flagged <= manifest.promised_false_alarms + 1 / 1020
    assert unfamiliar(bundle, mnist[2000:]) <= unfamiliar(mlp_bundle, mnist[2000:]) + 0.005
    assert manifest.promised_false_alarms < 0.06
    assert f"that rate is {manifest.promised_false_alarms:.2%}" in demur.describe(
        demur.read_bundle(bundle)
    )


def test_dead_frames_do_not_switch_the_flag_off_in_recalibration(
    mlp_bundle, mnist, fashion, tmp_path
):
    demur.calibrate_bundle(mlp_bundle, mnist[1000:2000] + dead_frames(20), tmp_path / "new")
    assert unfamiliar(tmp_path / "new", fashion) >= unfamiliar(mlp_bundle, fashion)


def test_a_class_of_blank_images_is_familiar(export, mnist):
    bundle, _ = export(mnist[1000:2000] + labelled(dead_frames(60), "empty"), new_head=True)
    answers = list(demur.load(bundle).predict_many(e.source for e in dead_frames(20, seed=1)))
    assert sum(answer["decision"] == "empty" for answer in answers) >= 18


def test_blank_rows_never_widen_what_is_familiar(export, mlp_bundle, mnist, fashion):
    junk = labelled(fashion[:200], None)
    bundle, manifest = export(mnist[:1000] + junk[:100], mnist[1000:2000] + junk[100:])
    assert unfamiliar(bundle, fashion[200:]) == unfamiliar(mlp_bundle, fashion[200:])
    assert manifest.labels == list("0123456789")
    assert manifest.calibration.error_bound is None


def test_foreign_rows_narrow_what_is_familiar(export, mlp_bundle, mnist, fashion):
    junk = labelled(fashion[:200], "(foreign)")
    bundle, manifest = export(mnist[:1000] + junk[:100], mnist[1000:2000] + junk[100:])
    assert unfamiliar(bundle, fashion[200:]) >= unfamiliar(mlp_bundle, fashion[200:])
    assert manifest.flag.foreign.images == 200
    assert manifest.labels == list("0123456789")
    assert manifest.calibration.error_bound is not None


def test_blank_rows_are_not_calibrated_on(mlp_bundle, mnist, fashion, tmp_path):
    data = mnist[1000:2000] + labelled(fashion[:200], None)
    demur.calibrate_bundle(mlp_bundle, data, tmp_path / "new")
    assert unfamiliar(tmp_path / "new", fashion[200:]) == unfamiliar(mlp_bundle, fashion[200:])


def test_foreign_rows_teach_the_flag_and_are_not_calibrated_on(
    mlp_bundle, mnist, fashion, tmp_path
):
    data = mnist[1000:2000] + labelled(fashion[:200], "(foreign)")
    flag = demur.calibrate_bundle(mlp_bundle, data, tmp_path / "new").manifest.flag
    assert (flag.images, flag.foreign.images) == (1000, 200)
    assert unfamiliar(tmp_path / "new", fashion[200:]) >= unfamiliar(mlp_bundle, fashion[200:])


@pytest.mark.usefixtures("few_stand_ins")
def test_exposures_of_one_thing_count_once(export, mnist, caplog):
    caplog.set_level("INFO", "demur")
    _, manifest = export(exposures(mnist[1000:1300], (0.7, 0.8, 0.9, 1)))
    assert manifest.calibration.images == pytest.approx(0.35 * 300, rel=0.1)
    assert "of 1200 images are near-duplicates" in caplog.text


@pytest.mark.usefixtures("few_stand_ins")
def test_distinct_digits_are_not_grouped(export, mnist):
    _, manifest = export(mnist[1000:3000])
    assert manifest.calibration.images == 700


@pytest.mark.usefixtures("few_stand_ins")
def test_calibration_images_that_repeat_the_fitted_ones_are_refused_unless_groups_differ(
    export, mnist
):
    copies = exposures(mnist[:300], [0.9])
    with pytest.raises(DataError, match="near-duplicates there"):
        export(mnist[:300], copies)
    apart = [replace(example, group=example.name) for example in copies]
    assert export(mnist[:300], apart)[1].calibration.images == 210


@pytest.mark.usefixtures("few_stand_ins")
def test_a_new_heads_tuning_groups_count_as_fitted(export, mnist):
    grouped = [replace(e, group=f"writer {row % 100}") for row, e in enumerate(mnist[1000:3000])]
    bundle, manifest = export(grouped[:1000], new_head=True, max_flagged=0.9)
    evaluation = demur.evaluate_bundle(bundle, grouped[1000:])
    assert evaluation.images == 10 * manifest.calibration.images


def test_many_copies_under_two_labels_are_refused(export, mnist):
    again = [replace(e, name=f"copy of {e.name}", label="x") for e in mnist[1000:1030]]
    with pytest.raises(DataError, match=r"30 images are in the set under two labels.*copy of"):
        export(mnist[1000:1200] + again, new_head=True)


def test_a_copy_without_a_group_takes_its_twins(mlp_bundle, mnist):
    bundle = demur.read_bundle(mlp_bundle)
    grouped = [replace(example, group=example.name) for example in mnist[:100]]
    twin = replace(mnist[7], name="twin", label="x")
    extractor = FeatureGraph.of(bundle).extractor(CPU)
    images = extractor.extract([twin, *grouped, mnist[100]], "Reading")
    first, *others, last = screen(images, bundle.manifest.input).images.examples
    assert (first.group, last.group) == (mnist[7].name, None)
    assert others == grouped


@pytest.mark.parametrize("gains", [[0.8], [0.7, 0.8, 0.9]], ids=["once", "in bursts"])
def test_other_exposures_of_the_fitted_images_cannot_recalibrate(
    gains, mlp_bundle, mnist, tmp_path
):
    with pytest.raises(DataError, match="near-duplicates there"):
        demur.calibrate_bundle(mlp_bundle, exposures(mnist[:100], gains), tmp_path)


def test_other_exposures_are_left_out_of_a_recalibration_unless_groups_differ(
    mlp_bundle, mnist, tmp_path, caplog
):
    mixed = exposures(mnist[:200], [0.8]) + mnist[2000:2200]
    manifest = demur.calibrate_bundle(mlp_bundle, mixed, tmp_path).manifest
    assert 160 <= manifest.flag.images <= 200
    assert "calibration images that `data` has too, or nearly" in caplog.text
    apart = [replace(example, group=example.name) for example in mixed]
    assert demur.calibrate_bundle(mlp_bundle, apart, tmp_path).manifest.calibration.images == 280


def test_new_images_are_not_taken_for_repeats_however_ordinary(mlp_bundle, mnist, tmp_path, caplog):
    shifted = [replace(e, source=np.roll(e.source, 4, axis=1)) for e in mnist[1000:1200]]
    demur.calibrate_bundle(mlp_bundle, labelled(shifted, None), tmp_path)
    ones = [example for example in mnist[2000:] if example.label == "1"]
    manifest = demur.calibrate_bundle(tmp_path, labelled(ones, None), tmp_path).manifest
    assert manifest.calibration.images == len(ones)
    assert "Left out" not in caplog.text
