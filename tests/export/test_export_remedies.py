"""Refusals that come only once the images are read. Each test meets them, and does as they say."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest

import demur
from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN
from demur.errors import DemurError
from tests.networks import graph

COLOURS = ["blue", "green", "red"]
RANDOM = np.random.default_rng(0)


def photos(count):
    examples = []
    for number in range(count):
        pixels = RANDOM.integers(0, 100, (8, 8, 3)) + 150 * np.eye(3)[number % 3]
        examples.append(Example(str(number), pixels.astype(np.uint8), COLOURS[number % 3]))
    return examples


def changed(examples, **fields):
    return [replace(example, **fields) for example in examples]


def measured(examples):
    return [replace(row, label=None, target=row.source.mean((0, 1)) / 255) for row in examples]


SEEN = photos(30)
UNSEEN = photos(30)
NOISE = [Example("noise", RANDOM.integers(0, 256, (8, 8, 3), np.uint8)) for _ in range(5)]


class Export:
    """One command, which is amended until it works."""

    def __init__(self, folder):
        self.folder = folder
        self.options = {"model": self.network(), "data": SEEN, "calibration": UNSEEN}

    def network(self, channels=3, order=(0, 1, 2)):
        body = "p = GlobalAveragePool(x) f = Flatten(p) h = MatMul(f, v) y = MatMul(h, w)"
        identity = np.eye(3, dtype=np.float32)
        text = f"(float[N, {channels}, 8, 8] x) => (float[N, 3] y) {{ {body} }}"
        path = self.folder / f"{channels}-{order[0]}.onnx"
        onnx.save(graph(text, v=identity[:channels], w=20 * identity[:, order]), path)
        return path

    def run(self, **changes):
        self.options |= changes
        options = {name: value for name, value in self.options.items() if value is not None}
        demur.export_bundle(out=self.folder / "bundle", **options)
        return demur.load(self.folder / "bundle")

    def refused(self, pattern, **changes):
        with pytest.raises(DemurError, match=pattern) as refusal:
            self.run(**changes)
        return re.search(pattern, str(refusal.value))


@pytest.fixture
def export(tmp_path):
    return Export(tmp_path)


def test_a_calibration_set_is_mended_step_by_step(export):
    export.refused("Give either `calibration` or `unseen`", unseen=True)
    fewest = export.refused(r"at least (\d+) images", unseen=None, calibration=UNSEEN[:5])[1]
    export.refused("things that the network never saw", calibration=SEEN[: int(fewest)])
    export.refused("give familiar images too", calibration=changed(UNSEEN, label=FOREIGN))
    mixed = changed(UNSEEN, label=None) + changed(NOISE, label=FOREIGN)
    export.refused("give the foreign ones with `foreign`", calibration=mixed)
    export.refused("keep each in one set", calibration=mixed[:30], foreign=NOISE + SEEN[:2])
    export.refused("fixing the threshold with `gamma`", foreign=NOISE, max_error=0.2)
    assert export.run(max_error=None, gamma=0.8).manifest.thresholds.confidence == 0.8


def test_a_set_of_the_advised_size_shows_the_rates(export):
    advice = r"It would take about (\d+) in place"
    export.refused("but the classes are 'blue'", max_miss={"pink": 0.2})
    needed = export.refused(f"false-alarm.*{advice}", max_miss=None, false_alarm_rate=0.03)[1]
    enough = photos(int(needed))
    needed = export.refused(f"max_error.*{advice}", calibration=enough, max_error=0.06)[1]
    assert export.run(calibration=photos(int(needed))).manifest.calibration.error_bound <= 0.06


def test_a_new_heads_set_is_mended_step_by_step(export):
    two_colours = [example for example in SEEN if example.label != "red"]
    export.refused("too few images of 'red'.*give", new_head=True, data=two_colours)
    copies = [replace(example, label="red") for example in SEEN[:6]]
    export.refused("keep one copy of each", data=SEEN + copies)
    assert export.run(data=SEEN).manifest.labels == COLOURS


def test_a_cascade_gets_two_networks_that_agree(export):
    unlabelled = {"data": changed(SEEN, label=None), "calibration": changed(UNSEEN, label=None)}
    export.refused("both take colour, or both grey", then=export.network(channels=1), **unlabelled)
    export.refused("in the same order", then=export.network(order=(2, 0, 1)), **unlabelled)
    assert export.run(then=export.network()).predict(SEEN[0].source)["stage"] in (1, 2)


def test_a_regression_gets_its_targets_and_a_coverage_that_they_can_show(export):
    options = {"task": "regression", "data": measured(SEEN), "coverage": 0.98}
    export.refused("need every target", calibration=changed(UNSEEN, label=None), **options)
    most = float(export.refused(r"ask for coverage=(0\.\d+)", calibration=measured(UNSEEN))[1])
    assert export.run(coverage=most).manifest.regression.coverage == most
