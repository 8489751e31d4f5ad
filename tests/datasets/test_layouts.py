import pytest

from demur.datasets.layouts import find_validation_set
from demur.datasets.sets import open_set
from demur.errors import DataError
from tests.datasets.small_sets import labels, touch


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
