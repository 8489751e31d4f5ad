"""The flag's rate, its self-test, and what it learns from foreign examples."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import demur
from demur.bundle.manifest import Caught, Guarantees
from demur.datasets.ledger import Role
from demur.errors import DataError
from demur.export.calibration.familiarity import false_alarm_rate, warn_of_few_images
from demur.export.fitting.sets import Supply
from demur.tasks.description import self_test
from tests.flags import dead_frames, labelled, unfamiliar

RELEASED = Path(__file__).parents[2] / "golden/format-1/plain"


@pytest.fixture
def mirrored(mnist):
    """Hardly any clothes get past an untaught flag, but many of these do."""
    lopsided = [example for example in mnist[:1000] if example.label in "347"]
    return [replace(example, source=example.source[:, ::-1].copy()) for example in lopsided]


@pytest.fixture
def assert_taught(mnist, mirrored):
    """Check a bundle that was shown the first 100 mirrored digits against one that was not."""

    def assert_taught(taught, untaught):
        missed = 1 - unfamiliar(taught, mirrored[100:])
        assert missed < 1 - unfamiliar(untaught, mirrored[100:]) - 0.1
        manifest = demur.read_bundle(taught).manifest
        before = demur.read_bundle(untaught).manifest
        assert manifest.thresholds.familiarity == before.thresholds.familiarity == 0.01
        assert manifest.labels == before.labels
        assert unfamiliar(taught, mnist[2000:]) <= 0.025
        assert manifest.flag.foreign.images == 100
        assert len(demur.read_bundle(taught).state.ledger.fingerprints(Role.FOREIGN)) == 100
        assert manifest.flag.foreign.share == pytest.approx(1 - missed, abs=0.1)

    return assert_taught


def test_foreign_examples_teach_the_flag_at_export(
    assert_taught, mlp_onnx, mlp_bundle, mnist, mirrored, tmp_path
):
    demur.export_bundle(
        mlp_onnx, mnist[:1000], tmp_path, calibration=mnist[1000:2000], foreign=mirrored[:100]
    )
    assert_taught(tmp_path, mlp_bundle)


def test_foreign_examples_teach_the_flag_in_recalibration_and_are_kept(
    assert_taught, mlp_bundle, mnist, mirrored, tmp_path
):
    demur.calibrate_bundle(mlp_bundle, mnist[1000:2000], tmp_path, foreign=mirrored[:100])
    assert_taught(tmp_path, mlp_bundle)
    caught = unfamiliar(tmp_path, mirrored[100:])
    demur.calibrate_bundle(tmp_path, mnist[1000:2000], tmp_path)
    assert unfamiliar(tmp_path, mirrored[100:]) == caught


def test_foreign_examples_teach_a_cross_fitted_flag_at_export_or_in_recalibration_alike(
    assert_taught, cross_fitted_bundle, mlp_onnx, mnist, mirrored, tmp_path
):
    own = mnist[1000:1400]
    later = demur.calibrate_bundle(cross_fitted_bundle, own, tmp_path / "a", foreign=mirrored[:100])
    assert later.manifest.calibration.kind == "cross-fitted"
    assert_taught(tmp_path / "a", cross_fitted_bundle)
    both = own + labelled(mirrored[:100], "(foreign)")
    at_once = demur.export_bundle(mlp_onnx, both, tmp_path / "b", new_head=True)
    assert at_once.manifest.version == later.manifest.version
    again = demur.calibrate_bundle(tmp_path / "a", own, tmp_path / "a")
    assert len(again.state.ledger.fingerprints(Role.FOREIGN)) == 100


def test_a_released_bundle_says_that_it_cannot_learn_from_foreign_examples(
    mnist, fashion, tmp_path, caplog
):
    own = [example for example in mnist[2000:] if example.label in "0123"]
    plain = demur.calibrate_bundle(RELEASED, own, tmp_path)
    taught = demur.calibrate_bundle(RELEASED, own, tmp_path, foreign=fashion[:100])
    assert "cannot learn from the 100 foreign images. Export it again" in caplog.text
    assert taught.manifest.flag.foreign is None
    assert taught.manifest.version == plain.manifest.version


def test_a_set_whose_only_label_is_foreign_is_refused(mlp_onnx, mnist, fashion, tmp_path):
    foreign = labelled(fashion[:50], "(foreign)")
    with pytest.raises(DataError, match=r"Every image is labelled \(foreign\)"):
        demur.export_bundle(mlp_onnx, foreign, tmp_path, unseen=True)
    with pytest.raises(DataError, match=r"only label in this set is \(foreign\).*`foreign`"):
        demur.export_bundle(mlp_onnx, labelled(mnist[:100], None) + foreign, tmp_path, unseen=True)


def test_export_reports_its_self_test(mlp_bundle):
    bundle = demur.read_bundle(mlp_bundle)
    assert bundle.manifest.flag.generated.share > 0.95
    (sentence,) = self_test(bundle.manifest)
    assert sentence.startswith("At 1.00% false alarms it caught ")
    assert sentence.endswith(" of 120 generated pictures that it was not fitted on.")
    assert sentence in demur.describe(bundle)


@pytest.mark.parametrize(
    ("generated", "foreign", "last_sentence"),
    [
        (0.95, 0.92, "At 1.00% false alarms it caught 92% of 1,500 foreign examples that"),
        (0.8, None, "That is a weak flag. It would gain from examples of foreign images, more"),
        (0.95, 0.8, "That is a weak flag. It would gain from more images, a larger network"),
    ],
)
def test_a_weak_flag_is_called_weak_with_advice(mlp_bundle, generated, foreign, last_sentence):
    manifest = demur.read_bundle(mlp_bundle).manifest
    results = {
        "generated": Caught(images=120, share=generated),
        "foreign": None if foreign is None else Caught(images=1500, share=foreign),
    }
    flag = manifest.flag.model_copy(update=results)
    assert self_test(manifest.model_copy(update={"flag": flag}))[-1].startswith(last_sentence)


@pytest.mark.parametrize(
    ("images", "rate"),
    [(30, 1 / 31), (99, 3 / 100), (150, 4 / 151), (398, 4 / 399), (399, 0.01), (400, 0.01)],
)
def test_the_default_rate_rises_with_too_few_images_and_says_so(images, rate, caplog):
    supply = Supply(images, 0, frozenset())
    assert false_alarm_rate(None, images, supply) == rate
    flag = SimpleNamespace(figures=SimpleNamespace(images=images), false_alarm_rate=rate)
    warn_of_few_images(flag, Guarantees(), supply)
    warning = f"It would take about 399 in place of {images}. Until then it is {rate:.1%}."
    assert (warning in caplog.text) == (rate > 0.01)


def test_the_raised_rate_is_the_share_that_is_flagged(mlp_bundle, mnist, tmp_path):
    manifest = demur.calibrate_bundle(mlp_bundle, mnist[2000:2150], tmp_path).manifest
    assert (manifest.flag.images, manifest.thresholds.familiarity) == (150, 4 / 151)
    answers = demur.load(tmp_path).predict_many(example.source for example in mnist[2000:2150])
    flagged = sum("unfamiliar" in answer["reasons"] for answer in answers)
    # The fourth oddest of these is the threshold itself, so rounding decides its side.
    assert flagged in (3, 4)


def test_nothing_but_strays_cannot_set_the_threshold(mlp_bundle, tmp_path):
    blanks = [replace(frame, source=frame.source // 4, label=None) for frame in dead_frames(60)]
    assert len(np.unique([blank.source for blank in blanks], axis=0)) == 60
    with pytest.raises(DataError, match="is blank or a stray: give ordinary images"):
        demur.calibrate_bundle(mlp_bundle, blanks, tmp_path)


def test_an_image_cannot_be_both_familiar_and_foreign(mlp_bundle, mnist, tmp_path):
    with pytest.raises(DataError, match="5 of the foreign images are among the familiar"):
        demur.calibrate_bundle(mlp_bundle, mnist[1000:1200], tmp_path, foreign=mnist[1000:1005])


def test_a_cross_fitted_head_is_not_fitted_again_on_a_part(cross_fitted_bundle, mnist, tmp_path):
    with pytest.raises(DataError, match="Give all of those with their labels"):
        demur.calibrate_bundle(cross_fitted_bundle, mnist[1000:1300], tmp_path)


def test_groups_and_lone_classes_survive_cross_fitting(mlp_onnx, mnist, tmp_path, caplog):
    own = [example for example in mnist[1000:1500] if example.label in "017"]
    black = [replace(own[0], source=0 * own[0].source, label="empty") for _ in range(20)]
    grouped = [replace(e, group=f"writer {row // 4}") for row, e in enumerate(own)]
    manifest = demur.export_bundle(mlp_onnx, grouped + black, tmp_path, new_head=True).manifest
    assert "'empty' have only one independent image" in caplog.text
    assert manifest.calibration.accuracy > 0.9
    assert manifest.expected_flags["ambiguous"] < 0.3
    assert demur.load(tmp_path).predict(black[0].source)["decision"] == "empty"
    with pytest.raises(DataError, match="Give their groups again"):
        demur.calibrate_bundle(tmp_path, own + black, tmp_path)
