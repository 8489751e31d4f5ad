import struct

import numpy as np
import pytest

from demur.datasets.labels import FOREIGN
from demur.datasets.regression_targets import open_regression_set, target_of
from demur.datasets.selection import Selection
from demur.errors import DataError


def read(folder, text, columns=()):
    (folder / "set.csv").write_text(text, "utf-8")
    return open_regression_set(folder / "set.csv", columns)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("a.png,-0.25\nb.png,1e3\nc.png,\n", []),
        ("id,path,angle\n1,a.png,−.25\n2,b.png,+1000\n3,c.png,NaN\n", []),
        ("path;speed;Angle\na.png;1,5;-0,25\nb.png;2;1000\nc.png;3;#N/A\n", ["angle"]),
        ("path,speed,target\na.png,1,-0.25\nb.png,2,1000.\nc.png,3\n", []),
    ],
)
def test_numbers_as_people_save_them(tmp_path, text, columns):
    found = [target_of(example, [1])[0] for example in read(tmp_path, text, columns)]
    assert found == pytest.approx([-0.25, 1000, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("text", "columns", "cause"),
    [
        ("path,angle,speed\na.png,1,2\n", [], "`target`.*'angle', 'speed'"),
        ("path,speed\na.png,2\n", ["angle"], "does not have.*'angle'"),
        ('a.png,"1,234"\n', [], "line 1: '1,234'"),
        ("a.png;1.234\nb.png;0,5\n", [], "line 2"),
        ("a.png,left\n", [], "'left' is not a plain number"),
    ],
)
def test_an_unclear_table_is_explained(tmp_path, text, columns, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, text, columns)


def test_pairs_of_frames_with_flow_files(tmp_path):
    flow = np.arange(24, dtype="<f4").reshape(3, 4, 2)
    np.save(tmp_path / "b.npy", flow)
    flow[0, 0] = 1e10
    (tmp_path / "a.flo").write_bytes(b"PIEH" + struct.pack("<2i", 4, 3) + flow.tobytes())
    first, second = read(tmp_path, "path,path2,flow\n1.png,2.png,a.flo\n2.png,3.png,b.npy\n")
    assert [path.name for path in first.source] == ["1.png", "2.png"]
    for example in (first, second):
        assert target_of(example, [2, 3, 4])[:, 2, 1].tolist() == [18, 19]
    assert np.isnan(target_of(first, [2, 3, 4])).sum() == 2


def test_sets_are_joined_and_selected(tmp_path):
    for name, rows in (("old", "p1_a.png,1\np1_b.png,2"), ("new", "p1_a.png,1\np2_a.png,3")):
        (tmp_path / f"{name}.csv").write_text(rows)
    sets = [tmp_path / "old.csv", tmp_path / "new.csv"]
    examples = open_regression_set(sets, selection=Selection("*_b.png", r"^p\d"))
    assert [(e.group, target_of(e, [1])[0]) for e in examples] == [("p1", 1), ("p2", 3)]


def test_an_image_has_one_target(tmp_path):
    with pytest.raises(DataError, match=r"a\.png has two different targets"):
        read(tmp_path, "a.png,1\na.png,2\n")


def test_a_folder_takes_its_targets_from_its_table(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "metadata.csv").write_text("file_name,angle\na.png,0.5\n")
    assert [target_of(example, [1])[0] for example in open_regression_set(tmp_path)] == [0.5]


@pytest.mark.parametrize("cells", ["(foreign),(foreign)", "(Foreign),", "1,(foreign)"])
def test_a_foreign_row_has_the_label_and_no_target(tmp_path, cells):
    familiar, foreign = read(tmp_path, f"path,x,y\na.png,1,2\nb.png,{cells}\n", ["x", "y"])
    assert familiar.label is None
    assert familiar.target.tolist() == [1, 2]
    assert foreign.label == FOREIGN
    assert foreign.target is None


@pytest.mark.parametrize("text", ["a.png,1\na.png,(foreign)", "a.png,(foreign)\na.png,1"])
def test_an_image_is_not_both_foreign_and_measured(tmp_path, text):
    with pytest.raises(DataError, match=r"a\.png is labelled \(foreign\), and also has a target"):
        read(tmp_path, text)


def test_a_foreign_row_counts_in_a_table_above_subfolders(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/a.png").touch()
    (tmp_path / "run/b.png").touch()
    (tmp_path / "set.csv").write_text("path,angle\nrun/a.png,1\nrun/b.png,(foreign)\n")
    familiar, foreign = open_regression_set(tmp_path)
    assert familiar.target.tolist() == [1]
    assert foreign.label == FOREIGN


def test_a_misspelt_column_is_not_replaced_by_another(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "set.csv").write_text("path,angle,label\na.png,0.5,3\n")
    with pytest.raises(DataError, match="does not have all of the columns 'angel'"):
        open_regression_set(tmp_path / "set.csv", ["angel"])


@pytest.mark.parametrize(
    ("text", "remedy", "mended", "columns"),
    [
        ("path,angle,speed\na.png,1,2", "name those that the network predicts", None, ["angle"]),
        ('a.png,"1,0"', "plain number, such as -1234.5", "a.png,1.0", []),
        ("a.png,1\na.png,2", "keep one of them", "a.png,1", []),
        ("a.png,1\na.png,(foreign)", "keep one of them", "a.png,1", []),
    ],
)
def test_the_remedy_for_a_table_works(tmp_path, text, remedy, mended, columns):
    with pytest.raises(DataError, match=remedy):
        read(tmp_path, text)
    (example,) = read(tmp_path, mended or text, columns)
    assert target_of(example, [1]).tolist() == [1]
