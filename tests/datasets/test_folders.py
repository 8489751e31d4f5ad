import pytest

from demur.datasets.sets import open_set
from demur.errors import DataError
from tests.datasets.small_sets import IMAGES, listed, touch
from tests.files import encoded


def test_class_folders_at_any_depth_without_strays(tmp_path):
    touch(tmp_path, "cat/a.JPG", "cat/2024/b.png", "猫/c.webp", "cat/.DS_Store", "cat/._a.JPG")
    touch(tmp_path, "LICENSE.txt", ".ipynb_checkpoints/d.png", "__MACOSX/e.png")
    assert listed(tmp_path, tmp_path) == [
        ("cat/2024/b.png", "cat"),
        ("cat/a.JPG", "cat"),
        ("猫/c.webp", "猫"),
    ]


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, "set/cat/a.HEIC", "elsewhere/b.png")
    (tmp_path / "set/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/cat/all").symlink_to(tmp_path / "set")
    found = listed(tmp_path / "set", tmp_path / "set")
    assert found == [("cat/a.HEIC", "cat"), ("dog/b.png", "dog")]


def test_a_flat_folder_has_no_labels(tmp_path):
    touch(tmp_path, "a.png", "b.png")
    assert listed(tmp_path, tmp_path) == [("a.png", None), ("b.png", None)]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train/cat/a.png", "test/cat/b.png"], "splits"),
        (["cat/a.png", "b.png"], "outside them, such as b.png"),
        (["notes.txt"], "no images"),
        (["t10k-images-idx3-ubyte.gz"], "name the images file"),
    ],
)
def test_an_unclear_folder_is_explained(tmp_path, names, cause):
    touch(tmp_path, *names)
    with pytest.raises(DataError, match=cause):
        open_set(tmp_path)


def test_an_image_without_a_suffix_is_found(tmp_path):
    (tmp_path / "download").write_bytes(encoded(IMAGES[0]))
    (tmp_path / "README").write_text("Cats")
    assert listed(tmp_path, tmp_path) == [("download", None)]
