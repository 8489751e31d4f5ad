from pathlib import Path

import pytest

import demur
from demur.server.http.descriptions import describe

RELEASED = Path(__file__).parents[2] / "golden/format-1"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain", ["coverage", "gamma", "logits", "samples", "spread"]),
        ("regression", ["corrected", "coverage", "noise_std"]),
    ],
)
def test_a_description_holds_the_whole_manifest_of_any_task(name, options):
    predictor = demur.load(RELEASED / name)
    in_service = {"name": name, "hardware": predictor.hardware, "options": options}
    assert describe(predictor).model_dump() == predictor.manifest.model_dump() | in_service
