"""Bundles that a release wrote must give the answers that they gave then."""

import json
from pathlib import Path

import numpy as np
import pytest

import demur

FORMAT_1 = Path(__file__).parent / "format-1"
RECORDS = sorted(Path(__file__).parent.glob("format-*/*.json"))


def leaves(value, path=""):
    """Each number, text and null inside an answer, by where it is."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value}
    found = {}
    for key, inner in value.items():
        found |= leaves(inner, f"{path}/{key}")
    return found


def up_to_rounding(values):
    return {
        path: pytest.approx(value, rel=1e-3, abs=1e-5) if isinstance(value, float) else value
        for path, value in values.items()
    }


def test_every_kind_of_bundle_is_recorded():
    kinds = {record.stem for record in RECORDS if record.parent.name == "format-1"}
    assert kinds == {
        "plain",
        "layers",
        "full",
        "kronecker",
        "int8",
        "adf",
        "new-head",
        "regression",
    }


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_bundle_answers_as_it_did(record):
    predictor = demur.load(record.with_suffix(""), "cpu")
    images = list(np.load(record.with_name("images.npy")))
    for case in json.loads(record.read_text()):
        answers = list(predictor.predict_many(images, **case["options"]))
        for answer in answers:
            del answer["latency_ms"]
        assert leaves(answers) == up_to_rounding(leaves(case["answers"]))


@pytest.mark.parametrize("name", ["dead-frames-in-calibration", "dead-frames-in-both"])
def test_dead_frames_in_a_released_bundle_are_mended_on_loading(name, fashion):
    def caught(bundle, images):
        answers = demur.load(FORMAT_1 / bundle).predict_many(images)
        return np.mean(["unfamiliar" in answer["reasons"] for answer in answers])

    clothes = [example.source for example in fashion]
    dead_frames = list(np.random.default_rng(0).integers(0, 4, (20, 28, 28), np.uint8))
    assert caught(name, clothes) > 0.15  # The release caught none.
    assert caught(name, dead_frames) == 1
    assert demur.read_bundle(FORMAT_1 / name).manifest.promised_false_alarms > 0.02
