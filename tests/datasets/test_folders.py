import pytest

from demur.datasets.classes import Classes
from demur.datasets.labels import FOREIGN
from demur.datasets.sets import open_set
from demur.datasets.walking import image_files
from demur.errors import DataError
from tests.datasets.small_sets import IMAGES, labels, listed, touch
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


def test_a_name_with_idx3_in_it_is_no_idx_file(tmp_path):
    touch(tmp_path, "frame_idx3.png", "frame_idx4.png")
    assert len(open_set(tmp_path)) == 2
    with pytest.raises(DataError, match="is one image"):
        open_set(tmp_path / "frame_idx3.png")


def test_every_image_is_listed_or_counted(tmp_path, caplog):
    touch(tmp_path, "cat/a.png", "cat/b.dcm", "dog/c.png", "logo.png")
    touch(tmp_path, "cat/.d.png", "cat/._a.png", ".thumbnails/large/e.png")
    (tmp_path / "dog/f.jpg_large").write_bytes(encoded(IMAGES[0]))
    names = [example.source.name for example in open_set(tmp_path)]
    assert names == ["a.png", "b.dcm", "c.png", "f.jpg_large"]
    assert "Passed over 2 hidden images" in caplog.text
    assert "Passed over 1 images that are in no class folder" in caplog.text


def test_folders_that_link_to_each_other_are_listed_once(tmp_path):
    touch(tmp_path, "cat/a.png", "dog/b.png")
    (tmp_path / "cat/other").symlink_to(tmp_path / "dog")
    (tmp_path / "dog/other").symlink_to(tmp_path / "cat")
    assert image_files(tmp_path / "cat") == [tmp_path / "cat/a.png", tmp_path / "cat/other/b.png"]


def test_a_lone_folder_of_folders_is_a_class_where_that_class_is_known(tmp_path):
    touch(tmp_path, "old/cat/a.png", "old/dog/b.png", "new/cat/day1/c.png", "new/cat/day2/d.png")
    assert labels([tmp_path / "new", tmp_path / "old"]) == ["cat", "cat", "cat", "dog"]
    assert list(Classes(["dog", "cat"]).indices_of(open_set(tmp_path / "new"))) == [1, 1]


def test_the_foreign_folder_is_never_a_wrapper(tmp_path):
    touch(tmp_path, "(foreign)/cups/a.png", "(foreign)/hats/b.png")
    assert labels(tmp_path) == [FOREIGN, FOREIGN]
