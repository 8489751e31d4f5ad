import pytest

from demur.datasets.sets import open_set
from demur.errors import DataError
from demur.system.spelling import command_line_spelling
from tests.datasets.small_sets import labels, table, touch


@pytest.mark.parametrize("inside", ["", "images/"])
def test_a_flat_folder_is_labelled_by_its_table(tmp_path, inside):
    touch(tmp_path, *(inside + name for name in ("a.png", "b.png", "c.png")))
    table(tmp_path, "file_name,label\na.png,cat\nb.png,dog\n", "metadata.csv")
    table(tmp_path, "a.png by Ann", "LICENSE.txt")
    assert labels(tmp_path) == ["cat", "dog", None]
    assert labels(tmp_path, exclude="a.png") == ["dog", None]


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": '{"file_name": "a.png", "label": '},
        {"labels.xlsx": "PK"},
        {"project.json": '[{"data": {"image": "/data/upload/1/0a1b2c3d-a.png"}}]'},
        {"labels.csv": "id,label\nz,cat"},
        {"labels.csv": "elsewhere/z.png,cat"},
        {"out.csv": "file,class,confidence\na.png,cat,0.9"},
        {"ann.csv": "a.png,cat", "bob.csv": "a.png,dog"},
    ],
)
def test_a_label_file_that_cannot_be_used_is_named(tmp_path, files):
    touch(tmp_path, "a.png")
    for name, text in files.items():
        table(tmp_path, text, name)
    with command_line_spelling(), pytest.raises(DataError, match=f"--exclude {max(files)}"):
        open_set(tmp_path)
    assert labels(tmp_path, exclude=list(files)) == [None]


@pytest.mark.parametrize(
    "rows", ["cat/a.png,dog", "a.png,dog\nc.png,cat", "a.png,0\nb.png,1", "a.png,0\nc.png,0"]
)
def test_a_label_file_must_agree_with_the_class_folders(tmp_path, rows):
    touch(tmp_path, "cat/a.png", "cat/b.png", "dog/c.png")
    table(tmp_path, rows, "labels.csv")
    with pytest.raises(DataError, match=r"labels\.csv contradicts"):
        open_set(tmp_path)


def test_a_label_file_that_agrees_gives_its_groups(tmp_path):
    touch(tmp_path, "cat/a.png", "dog/b.png")
    table(tmp_path, "path,label,group\ncat/a.png,0,home\ndog/b.png,1,park\n")
    assert [(e.label, e.group) for e in open_set(tmp_path)] == [("cat", "home"), ("dog", "park")]


def test_a_file_that_numbers_the_images_contradicts_nothing(tmp_path):
    names = ["cat/a.png", "cat/b.png", "cat/c.png", "dog/d.png", "dog/e.png"]
    touch(tmp_path, *names)
    table(tmp_path, "\n".join(f"{n} {name}" for n, name in enumerate(names, 1)), "images.txt")
    assert labels(tmp_path) == ["cat", "cat", "cat", "dog", "dog"]


def test_rows_whose_images_are_missing_are_counted(tmp_path, caplog):
    touch(tmp_path, "a.png")
    table(tmp_path, "a.png,cat\nb.png,dog\nc.png,dog")
    assert labels(tmp_path) == ["cat"]
    assert "lists 2 missing images" in caplog.text


@pytest.mark.parametrize("name", ["train.csv", "labels.csv", "sample_submission.csv"])
def test_a_test_folder_takes_no_labels_that_are_not_its_own(tmp_path, name):
    touch(tmp_path, "train/1.png", "test/1.png")
    table(tmp_path, "id,label\n1,cat", name)
    assert labels(tmp_path / "test") == [None]
