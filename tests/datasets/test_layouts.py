import pytest

from demur.datasets.layouts import FOR_EVALUATION, best_split, find_validation_set
from demur.datasets.regression_targets import open_regression_set
from demur.datasets.sets import open_set
from demur.errors import DataError
from demur.export.fitting.sets import open_sets
from tests.datasets.small_sets import labels, named, table, touch


@pytest.mark.parametrize(
    "splits",
    [
        ["Training", "Testing"],
        ["seg_train", "seg_test", "seg_pred"],
        ["train_set", "dev"],
        ["TrainingData", "testset"],
        ["train2017", "val2017", "extra"],
        ["asl_train", "asl_test"],
        ["TRAINING"],
    ],
)
def test_splits_are_not_classes(tmp_path, splits):
    touch(tmp_path, *(f"{split}/cat/a.png" for split in splits))
    with pytest.raises(DataError, match=f"holds splits .*{splits[0]}"):
        open_set(tmp_path)


@pytest.mark.parametrize(
    "names", [["car", "train"], ["bullet_train", "test_tube"], ["mask", "no_mask"]]
)
def test_classes_may_be_named_like_splits_or_masks(tmp_path, names):
    touch(tmp_path, *(f"{name}/1.png" for name in names))
    assert labels(tmp_path) == names


def test_each_training_folder_finds_its_validation_folder(tmp_path):
    splits = ["a/Training", "a/Validation", "a/Testing", "b/seg_train", "b/seg_val", "c/train"]
    touch(tmp_path, *(f"{split}/cat/1.png" for split in (*splits, "c/test")))
    data, calibration = find_validation_set([tmp_path / "a", tmp_path / "b/seg_train"], None)
    assert data == [tmp_path / "a/Training", tmp_path / "b/seg_train"]
    assert calibration == [tmp_path / "a/Validation", tmp_path / "b/seg_val"]
    assert find_validation_set(tmp_path / "a", "mine") == ([tmp_path / "a/Training"], "mine")
    assert find_validation_set(tmp_path / "c/train", None)[1] is None
    assert find_validation_set([tmp_path / "b/seg_train", tmp_path / "b/seg_val"], None)[1] is None


SPLIT_ROWS = "cat/1.png,cat,{0}\ndog/2.png,dog,{0}\ncat/3.png,cat,{1}\ndog/4.png,dog,{2}"


def stems(examples):
    return "".join(example.source.stem for example in examples or [])


@pytest.mark.parametrize("given", ["", "set.csv"])
@pytest.mark.parametrize("header", ["path,label,split\n", "File,Class,Data Set\n", ""])
def test_a_column_of_splits_is_honoured(tmp_path, header, given):
    touch(tmp_path, "cat/1.png", "dog/2.png", "cat/3.png", "dog/4.png", "dog/5.png")
    table(tmp_path, header + SPLIT_ROWS.format("Train", "valid", "TEST"))
    sets = open_sets(tmp_path / given, None, False, open_set)
    assert named(sets.data) == [("1.png", "cat"), ("2.png", "dog")]
    assert stems(sets.calibration) == "3"
    assert stems(best_split(open_set(tmp_path / given), FOR_EVALUATION)) == "4"


@pytest.mark.parametrize(
    ("splits", "fitted", "calibrating"),
    [
        (("train", "test", "test"), "12", ""),
        (("", "test", "test"), "12", ""),
        (("train", "val", "unused"), "12", "3"),
        (("val", "test", "test"), "12", ""),
        (("test", "test", "test"), "1234", ""),
    ],
)
def test_test_rows_are_used_only_if_they_are_all_that_was_named(
    tmp_path, splits, fitted, calibrating
):
    path = table(tmp_path, "path,label,split\n" + SPLIT_ROWS.format(*splits))
    sets = open_sets(path, None, True, open_set)
    assert (stems(sets.data), stems(sets.calibration)) == (fitted, calibrating)


def test_a_set_without_splits_is_joined_whole(tmp_path):
    path = table(tmp_path, SPLIT_ROWS.format("train", "val", "test"))
    more = table(tmp_path, "5.png,train\n6.png,car", "more.csv")
    assert stems(open_sets([path, more], None, False, open_set).data) == "1256"


def test_a_table_of_only_splits_takes_its_labels_from_the_folders(tmp_path):
    path = table(tmp_path, "path,split\ncat/1.png,train\ndog/2.png,train\ndog/3.png,test")
    sets = open_sets(path, None, True, open_set)
    assert named(sets.data) == [("1.png", "cat"), ("2.png", "dog")]


def test_a_column_of_splits_is_no_target(tmp_path):
    path = table(tmp_path, "path,split,angle\n1.png,train,0.5\n2.png,val,2\n3.png,test,3")
    sets = open_sets(path, None, False, open_regression_set)
    assert [example.target.tolist() for example in sets.examples] == [[0.5], [2]]
