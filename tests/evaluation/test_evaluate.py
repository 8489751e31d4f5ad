import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch

import demur
from demur.cli import main
from demur.errors import DataError
from examples.mnist import tensors
from tests.flags import exposures

DATA = Path(__file__).parents[1] / "data"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_figures_are_those_of_the_served_answers(mlp, mlp_bundle, mnist, fashion):
    found = demur.evaluate_bundle(mlp_bundle, mnist[2000:], foreign=[fashion])
    predictor, (images, labels) = demur.load(mlp_bundle), tensors(mnist[2000:])
    answers = list(predictor.predict_many(example.source for example in mnist[2000:]))
    flagged = np.array([answer["outlier"] for answer in answers])
    wrong = np.array([answer["class_index"] for answer in answers]) != labels.numpy()
    quality = found.methods["demur"]
    assert (quality.flagged, quality.accepted_error) == (flagged.mean(), wrong[~flagged].mean())
    assert quality.classes["5"].missed == (wrong & ~flagged)[labels == 5].mean()
    assert quality.accepted_error < found.error_bound < quality.accepted_error + 0.02
    plain = torch.nn.functional.cross_entropy(mlp(images), labels).item()
    assert found.methods["softmax"].nll == pytest.approx(plain, rel=1e-4)
    (detections,) = found.foreign.values()
    caught = np.mean([a["outlier"] for a in predictor.predict_many(e.source for e in fashion)])
    assert detections["demur"].flagged == caught
    assert detections["demur"].auroc > 0.99 > detections["softmax"].auroc


def test_images_that_the_bundle_used_support_no_bound(mlp_bundle, mnist):
    with pytest.raises(DataError, match="was fitted on these images"):
        demur.evaluate_bundle(mlp_bundle, mnist[:500])
    found = demur.evaluate_bundle(mlp_bundle, mnist[:2000])
    assert (found.images, found.error_bound) == (1000, None)
    assert "Left out 1,000" in found.notes[0]
    assert "1,000 of these images calibrated" in found.notes[1]


def test_other_exposures_of_the_fitted_images_are_left_out_unless_groups_differ(mlp_bundle, mnist):
    copies = exposures(mnist[:200], [0.8])
    with pytest.raises(DataError, match="was fitted on near-duplicates of these images"):
        demur.evaluate_bundle(mlp_bundle, copies)
    mixed = copies + mnist[2000:2200]
    found = demur.evaluate_bundle(mlp_bundle, mixed)
    assert 160 <= found.images <= 200
    assert f"Left out {400 - found.images} near-duplicates" in found.notes[0]
    apart = [replace(example, group=example.name) for example in mixed]
    assert demur.evaluate_bundle(mlp_bundle, apart).images == 400


def test_foreign_examples_that_taught_the_flag_are_left_out(mlp_bundle, mnist, fashion, tmp_path):
    demur.calibrate_bundle(mlp_bundle, mnist[1000:1200], tmp_path, foreign=fashion[:50])
    sets = [fashion[:150], fashion[50:150], fashion[:50]]
    found = demur.evaluate_bundle(tmp_path, mnist[2000:2100], foreign=sets, against=mlp_bundle)
    assert list(found.foreign) == ["foreign set 1", "foreign set 2"]
    assert found.foreign["foreign set 1"] == found.foreign["foreign set 2"]
    some, whole = found.notes
    assert some.startswith("Left out 50 images of foreign set 1 that")
    assert whole.startswith("Left out all of foreign set 3")

    back = demur.evaluate_bundle(mlp_bundle, mnist[2000:2100], foreign=sets, against=tmp_path)
    assert (len(back.foreign), back.notes) == (3, [])
    assert [change.measure for change in back.changes] == [c.measure for c in found.changes]


def test_a_classifier_has_no_targets(mlp_bundle, capsys):
    arguments = [str(mlp_bundle), "--data", str(DATA / "mnist.npz"), "--target", "digit"]
    assert main(["evaluate", *arguments]) == 1
    assert "--target is for regression" in capsys.readouterr().err


@pytest.mark.usefixtures("few_stand_ins")
def test_reports_are_self_contained_and_labels_stay_text(mlp_onnx, mnist, fashion, tmp_path):
    names = [f"<script>{digit}</script>" for digit in range(10)]
    test = [replace(example, name='"><script>') for example in mnist[2000:]]
    demur.export_bundle(mlp_onnx, mnist[1000:2000], tmp_path / "b", unseen=True, labels=names)
    demur.evaluate_bundle(tmp_path / "b", test, foreign=[fashion], out=tmp_path / "report.html")
    for file, pictures in ((tmp_path / "b/report.html", 0), (tmp_path / "report.html", 16)):
        page = Page(file)
        tags = [tag for tag, _ in page.tags]
        assert (tags.count("script"), tags.count("img"), tags.count("polyline")) == (
            0,
            pictures,
            16,
        )
        links = [value for _, a in page.tags for key, value in a.items() if key in ("src", "href")]
        assert all(link.startswith("data:") for link in links)
        assert names[3] in page.text
        assert "nan" not in page.text.split()


def test_a_regression_sets_the_exit_status(mlp_bundle, mnist, tmp_path, capsys):
    demur.calibrate_bundle(mlp_bundle, mnist[1000:2000], tmp_path / "lax", gamma=0.2)
    # These are all unfamiliar, so gamma makes no difference to them.
    np.savez(tmp_path / "inverted.npz", images=np.array([255 - e.source for e in mnist[:300]]))

    def compare(new, old):
        arguments = [new, "--data", DATA / "mnist.npz", "--foreign", tmp_path / "inverted.npz"]
        status = main(["evaluate", *map(str, arguments), "--against", str(old), "--json"])
        changes = json.loads(capsys.readouterr().out)["changes"]
        return status, [change["verdict"] for change in changes]

    assert compare(mlp_bundle, mlp_bundle) == (0, ["same"] * 4)
    assert compare(tmp_path / "lax", mlp_bundle) == (3, ["same", "worse", "same", "better"])
    assert compare(mlp_bundle, tmp_path / "lax") == (0, ["same", "better", "same", "traded"])
    demur.calibrate_bundle(mlp_bundle, mnist[1000:2000], tmp_path / "timid", gamma=1)
    assert compare(tmp_path / "timid", mlp_bundle)[0] == 3


def test_an_image_that_is_listed_twice_is_compared_once(mlp_bundle, mnist):
    images = [replace(example, group=example.name) for example in mnist[2000:2050]]
    once = demur.evaluate_bundle(mlp_bundle, images, against=mlp_bundle)
    twice = demur.evaluate_bundle(mlp_bundle, images + images[:20], against=mlp_bundle)
    assert twice.changes == once.changes


def test_only_classifiers_are_compared(mlp_bundle, mnist):
    regression = DATA.parent / "golden/format-1/regression"
    for new, old in ((mlp_bundle, regression), (regression, mlp_bundle)):
        with pytest.raises(demur.DemurError, match="`against` compares classifiers only"):
            demur.evaluate_bundle(new, mnist[2000:2010], against=old)


def test_the_report_replaces_nothing_but_a_report(mlp_bundle, mnist, tmp_path):
    for out, cause in ((tmp_path / "data.npz", "ends in .html"), (mlp_bundle, "is a bundle")):
        with pytest.raises(demur.DemurError, match=cause):
            demur.evaluate_bundle(mlp_bundle, mnist[2000:], out=out)
