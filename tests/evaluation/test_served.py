import csv

import pytest
from scipy import stats

import demur
from demur.bundle.store import read_bundle
from demur.cli import main
from tests.files import write_folder

RELEASED_HEADER = "path,label,predicted,confidence,reasons,familiarity,version,time,request_id"


@pytest.fixture(scope="module")
def images(mnist, tmp_path_factory):
    """The paths and labels of images that the bundle never saw, and then of some that it did."""
    examples = mnist[2000:2200] + mnist[1000:1020]
    paths = write_folder(tmp_path_factory.mktemp("served"), examples, lambda _: "accepted")
    return [(path, example.label) for path, example in zip(paths, examples, strict=True)]


def row(path, label, predicted, version, confidence=0.99, reasons=""):
    return [path, label, predicted, confidence, reasons, 0.5, version, "2026-01-01", "id"]


def write_table(folder, rows, header=RELEASED_HEADER):
    with (folder / "accepted.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return folder / "accepted.csv"


def test_the_recorded_answers_are_judged_for_each_version(mlp_bundle, images, tmp_path, capsys):
    rows = [row(path, label, label, "old") for path, label in images[:96]]
    rows += [row(path, label, "a class that is gone", "old") for path, label in images[96:99]]
    rows += [row(images[99][0], "(foreign)", "3", "old")]
    rows += [row(path, label, label, "new") for path, label in images[100:150]]
    rows += [row(path, "", "3", "new") for path, _ in images[150:157]]
    rows += [row(path, "1", "2", "new", reasons="ambiguous") for path, _ in images[160:170]]
    table = write_table(tmp_path, rows)
    found = demur.evaluate_bundle(mlp_bundle, table, out=tmp_path / "report.html")
    assert [(s.version, s.labelled, s.blank, s.wrong) for s in found.served] == [
        ("old", 100, 0, 4),
        ("new", 50, 7, 0),
        (None, 150, 7, 4),
    ]
    for served in found.served:
        exact = stats.binomtest(served.wrong, served.labelled).proportion_ci()
        assert served.interval == pytest.approx(exact)
    assert found.error_bound is None
    assert main(["evaluate", str(mlp_bundle), "--data", str(table)]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "2.67%" in text
        assert "7 of 157 accepted answers have a blank label. Distrust" in text


def test_an_image_with_two_rows_is_labelled_once_and_is_one_trial(mlp_bundle, images, tmp_path):
    rows = [row(path, label, label, "old") for path, label in images[:30]]
    rows += [row(path, "", label, "new") for path, label in images[:30]]
    old, new, both = demur.evaluate_bundle(mlp_bundle, write_table(tmp_path, rows)).served
    assert (new.labelled, both.labelled) == (30, 60)
    assert both.interval == old.interval


def test_rows_that_a_full_disk_joined_are_left_out(mlp_bundle, images, tmp_path):
    rows = [row(path, label, label, "old") for path, label in images[:10]]
    rows[0] = rows[0][:3] + rows[0]
    found = demur.evaluate_bundle(mlp_bundle, write_table(tmp_path, rows))
    assert found.served[-1].labelled == 9
    assert any("1 damaged" in note for note in found.notes)


def test_only_the_error_bound_is_judged_and_only_where_it_applies(mlp_bundle, images, tmp_path):
    version = read_bundle(mlp_bundle).manifest.version

    def verdicts(rows):
        table = write_table(tmp_path, rows, RELEASED_HEADER + ",options")
        return [(p.verdict, p.images) for p in demur.evaluate_bundle(mlp_bundle, table).promises]

    def wrong(part, version=version, **cells):
        return [row(path, label, (int(label) + 1) % 10, version, **cells) for path, label in part]

    right = [row(path, label, label, version) for path, label in images[:140]]
    uncovered = wrong(images[140:160], "old") + wrong(images[160:180], confidence=0.5)
    uncovered += [[*cells, "method=votes"] for cells in wrong(images[180:200])]
    uncovered += wrong(images[200:])
    assert verdicts(right + uncovered) == [("not a fair sample", 0), ("held", 140)]
    assert verdicts(right + wrong(images[140:200])) == [("not a fair sample", 0), ("broken", 200)]
