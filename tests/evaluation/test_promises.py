import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import demur
from demur.bundle.manifest import Strays
from demur.bundle.store import read_bundle, write_bundle
from demur.cli import main
from demur.errors import DataError
from demur.evaluation.promises import Evidence, judge
from demur.images.augmentation import adjust_levels, as_jpeg
from tests.conftest import DATA
from tests.files import write_folder

HELD, BROKEN, TOO_FEW = "held", "broken", "too few images to tell"


@pytest.fixture(scope="module")
def promising(mlp_bundle, mnist, tmp_path_factory):
    path = tmp_path_factory.mktemp("promises") / "net"
    rates = {"max_error": 0.08, "max_miss": {"1": 0.2}, "max_flagged": 0.5}
    demur.calibrate_bundle(mlp_bundle, mnist[1000:2000], path, false_alarm_rate=0.05, **rates)
    return path


def verdicts(bundle, data, **options):
    return [promise.verdict for promise in demur.evaluate_bundle(bundle, data, **options).promises]


def test_each_promise_is_measured_as_it_is_served(promising, mnist):
    found = demur.evaluate_bundle(promising, mnist[2000:])
    answers = list(demur.load(promising).predict_many(example.source for example in mnist[2000:]))
    pairs = list(zip(answers, (example.label for example in mnist[2000:]), strict=True))
    faults = [
        ["unfamiliar" in answer["reasons"] for answer in answers],
        [answer["class"] != label for answer, label in pairs if not answer["outlier"]],
        [answer["decision"] not in (None, "1") for answer, label in pairs if label == "1"],
        [answer["outlier"] for answer in answers],
    ]
    assert [(p.promised, p.measured, p.images, p.verdict) for p in found.promises] == [
        (pytest.approx(rate), np.mean(fault), len(fault), HELD)
        for rate, fault in zip((0.05, 0.08, 0.2, 0.5), faults, strict=True)
    ]


def test_a_broken_promise_is_shown_everywhere_and_sets_the_status(promising, tmp_path, capsys):
    command = ["evaluate", str(promising), "--data", str(DATA / "fashion.npz")]
    assert main([*command, "--out", str(tmp_path / "report.html")]) == 3
    lines = capsys.readouterr().out.splitlines()
    (line,) = (line for line in lines if line.startswith("familiar images called"))
    assert "at most 5.00%" in line and line.endswith(BROKEN)
    assert ">broken<" in (tmp_path / "report.html").read_text()
    assert main([*command, "--json"]) == 3
    promises = json.loads(capsys.readouterr().out)["promises"]
    assert (promises[0]["verdict"], promises[3]["verdict"]) == (BROKEN, BROKEN)


def test_wrong_answers_break_the_bounds_on_errors_and_misses(promising, mnist):
    swapped = [replace(e, label={"1": "7", "7": "1"}.get(e.label, e.label)) for e in mnist[2000:]]
    assert verdicts(promising, swapped) == [HELD, BROKEN, BROKEN, HELD]


def test_only_new_independent_images_count(promising, mnist, fashion):
    assert verdicts(promising, mnist[1000:2000]) == [TOO_FEW] * 4
    assert verdicts(promising, mnist[2000:2002] * 200) == [TOO_FEW] * 4
    assert verdicts(promising, [replace(e, group="burst") for e in fashion[:100]]) == [TOO_FEW] * 4


def exposures(examples):
    """Three photos of each thing, of which no two have the same pixels."""
    photos = []
    for example in examples:
        for gain in (0.8, 0.9, 1.0):
            photo = as_jpeg(adjust_levels(Image.fromarray(example.source), gain), 90)
            photos.append(replace(example, name=f"{example.name} {gain}", source=np.asarray(photo)))
    return photos


@pytest.mark.parametrize("bundle", ["plain", "regression"])
def test_exposures_of_one_thing_count_once_unless_they_have_groups(bundle, mnist):
    path = DATA.parent / "golden/format-1" / bundle
    photos = exposures([replace(example, label=None) for example in mnist[2400:2500]])
    found = demur.evaluate_bundle(path, photos)
    assert found.images == 300
    assert 90 <= found.promises[0].images <= 100
    apart = [replace(photo, group=photo.name) for photo in photos]
    assert demur.evaluate_bundle(path, apart).promises[0].images == 300


def test_exposures_do_not_tighten_the_error_bound(mlp_bundle, mnist):
    photos = exposures(mnist[2000:2100])
    apart = [replace(photo, group=photo.name) for photo in photos]
    found = demur.evaluate_bundle(mlp_bundle, photos)
    inflated = demur.evaluate_bundle(mlp_bundle, apart)
    assert found.methods == inflated.methods
    assert found.error_bound > 1.5 * inflated.error_bound


def test_foreign_and_blank_rows_are_no_false_alarms(promising, mnist, fashion):
    clean = demur.evaluate_bundle(promising, mnist[2000:])
    foreign = [replace(example, label="(foreign)") for example in fashion[:300]]
    found = demur.evaluate_bundle(promising, [mnist[2000:], foreign])
    assert (found.images, found.promises) == (clean.images, clean.promises)
    assert found.foreign["labelled (foreign)"]["demur"].flagged > 0.9
    blank = [replace(example, label=None) for example in fashion[:300]]
    assert demur.evaluate_bundle(promising, mnist[2000:] + blank).promises[0] == clean.promises[0]
    assert verdicts(promising, blank)[0] == BROKEN
    with pytest.raises(DataError, match="Every image of `data`"):
        demur.evaluate_bundle(promising, foreign)


def test_labelling_only_the_easy_images_does_not_make_a_promise_hold(promising, mnist):
    test = [replace(e, label={"1": "7", "7": "1"}.get(e.label, e.label)) for e in mnist[2000:]]
    easy = [replace(e, label=None) if e.label in "17" else e for e in test]
    assert verdicts(promising, easy)[1] == TOO_FEW


def test_files_are_left_out_and_grouped_by_their_paths(promising, mnist, tmp_path, capsys):
    write_folder(tmp_path, mnist[2000:2040])
    options = ["--exclude", "0003?.png", "--group-by", r"(000\d)\d", "--json"]
    assert main(["evaluate", str(promising), "--data", str(tmp_path), *options]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["images"], found["promises"][0]["images"]) == (30, 3)


def test_strays_widen_the_promise(mlp_bundle, mnist, tmp_path):
    bundle = read_bundle(mlp_bundle)
    flag = bundle.manifest.flag.model_copy(update={"images": 693})
    strays = Strays(fitting=2, calibration=7)
    manifest = bundle.manifest.model_copy(update={"flag": flag, "strays": strays})
    detector = bundle.state.detector
    detector = replace(detector, calibration_scores=detector.calibration_scores[:693])
    state = replace(bundle.state, detector=detector)
    write_bundle(tmp_path / "net", replace(bundle, manifest=manifest, state=state), lambda _: "")
    promise = demur.evaluate_bundle(tmp_path / "net", mnist[2000:2050]).promises[0]
    assert promise.promised == manifest.promised_false_alarms > 0.019


@pytest.mark.parametrize(("calibration", "images"), [(99, 200), (99, 20_000), (699, 3000)])
def test_a_sound_bundle_is_rarely_called_broken(calibration, images):
    random = np.random.default_rng(0)
    rank = (calibration + 1) // 100
    rates = np.sort(random.random((2000, calibration)), axis=1)[:, rank - 1]
    faults, counts = np.unique(random.binomial(images, rates), return_counts=True)
    evidence = [Evidence("", 0.01, n, images, calibration_images=calibration) for n in faults]
    broken = [judge([item])[0].verdict == BROKEN for item in evidence]
    assert counts[broken].sum() / 2000 < 0.015
    assert judge([replace(evidence[0], faults=images // 10)])[0].verdict == BROKEN


@pytest.mark.parametrize("images", [10, 100, 150, 1000, 5000])
def test_twice_the_promised_rate_is_rarely_called_held(images):
    held = [n for n in range(100) if judge([Evidence("", 0.01, n, images)])[0].verdict == HELD]
    assert stats.binom.pmf(held, images, 0.02).sum() < 0.05
    assert bool(held) == (images >= 150)


def test_promises_share_the_risk_of_a_false_verdict():
    borderline = Evidence("", 0.01, 19, 1000)  # The chance of 19 or more is 0.7%.
    assert judge([borderline])[0].verdict == BROKEN
    assert judge([borderline, borderline])[0].verdict == TOO_FEW


def test_an_unproven_change_is_not_called_the_same(mlp_bundle, tmp_path, mnist, capsys):
    write_folder(tmp_path / "data", mnist[2000:2020])
    options = ["--against", mlp_bundle, "--data", tmp_path / "data", "--out", tmp_path / "r.html"]
    assert main(["evaluate", str(mlp_bundle), *map(str, options)]) == 0
    assert capsys.readouterr().out.count("no clear difference") == 3
    assert (tmp_path / "r.html").read_text().count("no clear difference") == 3


def test_coverage_is_judged_for_each_output(mnist, tmp_path):
    bundle = DATA.parent / "golden/format-1/regression"
    predictor = demur.load(bundle)
    test = mnist[2400:2600]
    means = [answer["mean"] for answer in predictor.predict_many(e.source for e in test)]
    shift = np.zeros_like(means[0])
    shift[0] = 1e6
    pairs = zip(test, means, strict=True)
    measured = [replace(example, label=None, target=mean + shift) for example, mean in pairs]
    found = demur.evaluate_bundle(bundle, measured, out=tmp_path / "report.html")
    _, first, *others = found.promises
    assert (first.promised, first.measured, first.verdict) == (0.1, 1, BROKEN)
    assert {(promise.measured, promise.verdict) for promise in others} == {(0, HELD)}
    assert ">broken<" in (tmp_path / "report.html").read_text()
