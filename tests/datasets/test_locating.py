import pytest

from demur.datasets.sets import open_set
from tests.datasets.small_sets import table, touch


@pytest.mark.parametrize(
    ("cell", "file"),
    [
        ("a.png", "train_images/a.png"),
        ("a", "part_2/a.JPG"),
        ("images/a", "images/a.png"),
        ("a.jpg", "images/a.JPEG"),
        ("12", "0012.png"),
        ("12.0", "images/12.png"),
        ("1.2.840", "scans/1.2.840.png"),
        ("cat/a.png", "images/cat/a.png"),
        ("../input/pets/cat/a.png", "cat/a.png"),
        ("/kaggle/input/pets/train/a.png", "photos/a.png"),
        ("C:\\Users\\ann\\cat\\a.png", "cat/a.png"),
        ("h\u00e9ron.png", "he\u0301ron.png"),
        ("/data/upload/3/0a1b2c3d-my_cat_1.png", "my cat (1).png"),
        ("/data/upload/3/0a1b2c3d-a.png", "upload/3/0a1b2c3d-a.png"),
    ],
)
def test_a_cell_finds_its_image(tmp_path, cell, file):
    touch(tmp_path, file)
    (example,) = open_set(table(tmp_path, f"image,label\n{cell},cat"))
    assert example.source == tmp_path / file


@pytest.mark.parametrize(
    "rows", ["cat/a.png,cat\ncat/b.png,cat", "cat/a,cat\ncat/b,cat", "c.png,cat\nb.png,cat"]
)
def test_a_missing_image_is_not_replaced_by_a_namesake(tmp_path, rows):
    touch(tmp_path, "cat/a.png", "dog/b.png", "c.png")
    assert [example.source.exists() for example in open_set(table(tmp_path, rows))] == [True, False]


def test_a_mask_does_not_stand_in_for_a_missing_photo(tmp_path):
    touch(tmp_path, "images/a.jpg", "masks/a.png", "masks/b.png")
    examples = open_set(table(tmp_path, "a.jpg,cat\nb.jpg,dog"))
    assert [example.source.exists() for example in examples] == [True, False]


def test_a_training_table_takes_no_test_image(tmp_path):
    touch(tmp_path, "train/1.png", "test/1.png", "test/2.png")
    first, second = open_set(table(tmp_path, "id,label\n1,cat\n2,dog", "trainLabels.csv"))
    assert first.source == tmp_path / "train/1.png"
    assert not second.source.exists()


def test_tables_may_have_a_folder_of_their_own(tmp_path):
    touch(tmp_path, "images/a.jpg", "annotations/README")
    (example,) = open_set(table(tmp_path, "a 3", "annotations/list.txt"))
    assert (example.source, example.label) == (tmp_path / "images/a.jpg", "3")


def test_row_numbers_and_labels_are_not_taken_for_ids(tmp_path):
    touch(tmp_path, "0.png", "1.png", "2.png", "3.png")
    examples = open_set(table(tmp_path, ",grade,photo\n0,1,3\n1,1,2\n2,0,1"))
    assert [(e.source.stem, e.label) for e in examples] == [("3", "1"), ("2", "1"), ("1", "0")]
