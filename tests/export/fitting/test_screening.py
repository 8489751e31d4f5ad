"""Strays, rows left blank and near-duplicates in the user's data."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import demur
from demur.datasets.example import Example
from demur.errors import DataError
from demur.images.augmentation import adjust_levels, as_jpeg


def dead_frames(count, seed=0):
    frames = np.random.default_rng(seed).integers(0, 5, (count, 28, 28), np.uint8)
    return [Example(f"dead-{n}.png", frame, str(n % 10)) for n, frame in enumerate(frames)]


def labelled(examples, label):
    return [replace(example, label=label) for example in examples]


def exposures(examples, gains):
    return [
        replace(
            example,
            name=f"{example.name} at {gain}",
            source=np.asarray(as_jpeg(adjust_levels(Image.fromarray(example.source), gain), 90)),
        )
        for example in examples
        for gain in gains
    ]


def unfamiliar(bundle, examples):
    answers = demur.load(bundle).predict_many(example.source for example in examples)
    return np.mean(["unfamiliar" in answer["reasons"] for answer in answers])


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
    assert unfamiliar(bundle, mnist[2000:] + strays[:20]) <= manifest.promised_false_alarms < 0.06
    assert f"that rate is {manifest.promised_false_alarms:.2%}" in demur.describe(
        demur.read_bundle(bundle)
    )


def test_dead_frames_do_not_switch_the_flag_off_in_recalibration(
    mlp_bundle, mnist, fashion, tmp_path
):
    demur.calibrate_bundle(mlp_bundle, mnist[2000:] + dead_frames(20), tmp_path / "new")
    assert unfamiliar(tmp_path / "new", fashion) > unfamiliar(mlp_bundle, fashion) - 0.03


def test_a_class_of_blank_images_is_familiar(export, mnist):
    bundle, _ = export(mnist[1000:2000] + labelled(dead_frames(60), "empty"), new_head=True)
    answers = list(demur.load(bundle).predict_many(e.source for e in dead_frames(20, seed=1)))
    assert sum(answer["decision"] == "empty" for answer in answers) >= 18


@pytest.mark.parametrize("label", [None, "(foreign)"])
def test_junk_rows_never_widen_what_is_familiar(label, export, mlp_bundle, mnist, fashion):
    junk = labelled(fashion[:200], label)
    bundle, manifest = export(mnist[:1000] + junk[:100], mnist[1000:2000] + junk[100:])
    assert unfamiliar(bundle, fashion[200:]) == unfamiliar(mlp_bundle, fashion[200:])
    assert manifest.labels == list("0123456789")
    assert (manifest.calibration.error_bound is None) == (label is None)


@pytest.mark.parametrize("label", [None, "(foreign)"])
def test_junk_rows_are_not_calibrated_on(label, mlp_bundle, mnist, fashion, tmp_path):
    data = mnist[1000:2000] + labelled(fashion[:200], label)
    demur.calibrate_bundle(mlp_bundle, data, tmp_path / "new")
    assert unfamiliar(tmp_path / "new", fashion[200:]) == unfamiliar(mlp_bundle, fashion[200:])


def test_exposures_of_one_thing_count_once(export, mnist, caplog):
    caplog.set_level("INFO", "demur")
    _, manifest = export(exposures(mnist[1000:1300], (0.7, 0.8, 0.9, 1)))
    assert manifest.calibration.images == pytest.approx(0.35 * 300, rel=0.1)
    assert "of 1200 images are near-duplicates" in caplog.text


def test_distinct_digits_are_not_grouped(export, mnist):
    _, manifest = export(mnist[1000:3000])
    assert manifest.calibration.images == 700


def test_calibration_images_that_repeat_the_fitted_ones_are_refused_unless_groups_differ(
    export, mnist
):
    copies = exposures(mnist[:300], [0.9])
    with pytest.raises(DataError, match="near-duplicates there"):
        export(mnist[:300], copies)
    apart = [replace(example, group=example.name) for example in copies]
    assert export(mnist[:300], apart)[1].calibration.images == 210


def test_a_new_heads_tuning_groups_count_as_fitted(export, mnist):
    grouped = [replace(e, group=f"writer {row % 100}") for row, e in enumerate(mnist[1000:3000])]
    bundle, manifest = export(grouped[:1000], new_head=True)
    evaluation = demur.evaluate_bundle(bundle, grouped[1000:])
    assert evaluation.images == 10 * manifest.calibration.images
