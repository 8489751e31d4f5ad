import gzip
import struct

import numpy as np
import pytest

from demur.errors import DataError
from demur.images.sets import open_set
from tests.files import encoded

IMAGES = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def listed(path, folder):
    return [(e.source.relative_to(folder).as_posix(), e.label) for e in open_set(path)]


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


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nx/a.png,cat\nx/b.png,dog\n",
        "x/a.png,cat\nx/b.png,dog",
        "\ufeffFile;Class\r\nx\\a.png;cat\r\n;\r\nx\\b.png;dog\r\n",
        "label\tpath\ncat\tx/a.png\ndog\tx/b.png\n",
        'My pets,,\n\nid, "path", "label"\n1, "x/a.png", "cat"\n2, "x/b.png", "dog"\n',
        "label,path\ncat,x/a.png\nlabel,path\ndog,x/b.png\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "set.csv").write_bytes(text.encode())
    assert listed(tmp_path / "set.csv", tmp_path) == [("x/a.png", "cat"), ("x/b.png", "dog")]


@pytest.mark.parametrize("text", ["id,path\n7,a.png\n", ",filename\n0,a.png\n"])
def test_row_numbers_are_not_labels(tmp_path, text):
    (tmp_path / "set.csv").write_text(text)
    assert listed(tmp_path / "set.csv", tmp_path) == [("a.png", None)]


def test_an_image_without_a_suffix_is_found(tmp_path):
    (tmp_path / "download").write_bytes(encoded(IMAGES[0]))
    (tmp_path / "README").write_text("Cats")
    assert listed(tmp_path, tmp_path) == [("download", None)]


def test_a_table_can_hold_groups_and_leave_labels_out(tmp_path):
    (tmp_path / "set.csv").write_text("path,Group ID,label\na.png,part 1,ok\nb.png,,\n")
    found = [(example.group, example.label) for example in open_set(tmp_path / "set.csv")]
    assert found == [("part 1", "ok"), (None, None)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a.png,cat,indoor\n", "could hold the labels"),
        (b"a.png,a_mask.png,cat\n", "several columns of images"),
        (b"a.png,cat\nb,dog\n", "line 2"),
        (b"path,label\nb,dog\na.png,cat\n", "line 2"),
        (b"id,label\n1,cat\n", "no column of image paths"),
        ("a.png,café\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_unclear_table_is_explained(tmp_path, content, cause):
    (tmp_path / "set.csv").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        open_set(tmp_path / "set.csv")


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx_images_find_their_labels(tmp_path, suffix, pack):
    images = tmp_path / f"t-images-idx3-ubyte{suffix}"
    images.write_bytes(pack(struct.pack(">4I", 0x803, 3, 4, 5) + IMAGES.tobytes()))
    labels = tmp_path / f"t-labels-idx1-ubyte{suffix}"
    labels.write_bytes(pack(struct.pack(">2I", 0x801, 3) + bytes([7, 0, 7])))
    examples = open_set(images)
    assert [example.label for example in examples] == ["7", "0", "7"]
    assert (np.stack([example.source for example in examples]) == IMAGES).all()


@pytest.mark.parametrize("labels", [[1, 0, 2], [[1], [0], [2]], [1.0, 0.0, 2.0], ["1", "0", "2"]])
def test_npz_labels_of_any_type(tmp_path, labels):
    np.savez(tmp_path / "set.npz", images=IMAGES, labels=labels)
    assert [example.label for example in open_set(tmp_path / "set.npz")] == ["1", "0", "2"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": IMAGES}, "needs an array `images`"),
        ({"images": IMAGES, "y": [0, 1, 2]}, "it has ..images', 'y'"),
        ({"images": IMAGES / 255}, "must be uint8"),
        ({"images": np.zeros((2, 3, 8, 8), np.uint8)}, "NHW or NHWC"),
        ({"images": IMAGES, "labels": [1, 2]}, "one class an image"),
        ({"images": IMAGES, "labels": np.array([{}, {}, {}])}, "not a readable .npz"),
    ],
)
def test_a_wrong_npz_is_explained(tmp_path, arrays, cause):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(DataError, match=cause):
        open_set(tmp_path / "set.npz")
