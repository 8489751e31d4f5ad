import gzip
import re
import struct
from pathlib import Path

import numpy as np
import pytest

from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN, UNLABELLED, Classes
from demur.datasets.layouts import validation_beside
from demur.datasets.sets import Selection, open_set
from demur.errors import DataError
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


def table(folder, text, name="set.csv"):
    (folder / name).write_text(text, "utf-8")
    return folder / name


def labels(data, **selection):
    return [example.label for example in open_set(data, Selection(**selection))]


def test_sets_are_joined_and_each_file_counts_once(tmp_path):
    touch(tmp_path, "old/cat/a.png", "new/dog/b.png", "flat/c.png")
    np.savez(tmp_path / "set.npz", images=IMAGES, labels=[1, 2, 3])
    again = table(tmp_path, "new/../old/cat/a.png,Cat\nflat/c.png,owl\n")
    folders = [tmp_path / name for name in ("old", "new", "flat")]
    in_memory = [Example("mine", IMAGES[0], "fox")]
    joined = (*folders, again, in_memory, tmp_path / "set.npz", str(tmp_path / "set.npz"))
    assert labels(joined) == ["cat", "dog", "owl", "fox", "1", "2", "3"]


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_file_linked_into_two_classes_is_refused(tmp_path, link):
    touch(tmp_path, "cat/a.png", "dog/b.png")
    link(tmp_path / "dog/c.png", tmp_path / "cat/a.png")
    with pytest.raises(DataError, match=r"a\.png.*c\.png.*two labels, 'cat' and 'dog'"):
        open_set(tmp_path)


def test_joined_sets_must_agree(tmp_path):
    touch(tmp_path, "set/cat/a.png")
    with pytest.raises(DataError, match=r"a\.png has two labels"):
        open_set([tmp_path / "set", table(tmp_path, "set/cat/a.png,dog\n")])


@pytest.mark.parametrize(
    "rows",
    [
        "b.png,cat\nb.png,dog",
        "b.png,cat;dog",
        "b.png,cat|owl",
        'b.png,"cat, dog"',
        "b.png,cat dog",
        "b.png,cat,dog",
        "b.png,\"['cat', 'dog']\"",
    ],
)
def test_several_labels_for_one_image_are_refused(tmp_path, rows):
    path = table(tmp_path, f"path,label\na.png,cat\n{rows}\nc.png,dog\n")
    with pytest.raises(DataError, match=r"b\.png has .*Multi-label"):
        open_set(path)


def test_a_name_of_several_words_is_one_label(tmp_path):
    names = ["tench, Tinca tinca", "hot dog", "dog", "apple, scab", "apple, rust", "salt & pepper"]
    rows = [f'{number}.png,"{name}"' for number, name in enumerate(names)]
    assert labels(table(tmp_path, "\n".join(rows))) == names


def test_the_foreign_label_has_one_spelling(tmp_path):
    touch(tmp_path, "set/(Foreign)/a.png")
    np.savez(tmp_path / "set.npz", images=IMAGES[:1], labels=["(foreiGN)"])
    sets = [tmp_path / "set", table(tmp_path, "b.png,(FOREIGN)"), tmp_path / "set.npz"]
    assert labels(sets) == [FOREIGN] * 3


@pytest.mark.parametrize("mark", ["NA", "n/a", "#N/A", "NaN", "NULL", "-", "?", "#REF!"])
def test_a_mark_for_a_missing_value_is_no_label_or_group(tmp_path, mark):
    examples = open_set(table(tmp_path, f"path,label,group\na.png,EU,1\nb.png,{mark},{mark}"))
    assert [(e.label, e.group) for e in examples] == [("EU", "1"), (None, None)]
    assert list(Classes(["AS", "EU"]).numbers(examples)) == [1, UNLABELLED]
    assert list(Classes([mark, "EU"]).numbers(examples)) == [1, 0]


def test_nan_in_an_npz_is_no_label(tmp_path):
    np.savez(tmp_path / "set.npz", images=IMAGES, labels=[1, np.nan, 0])
    numbers = Classes(["cat", "dog"]).numbers(open_set(tmp_path / "set.npz"))
    assert list(numbers) == [1, UNLABELLED, 0]


def test_a_review_table_is_read_without_warnings(tmp_path, caplog):
    header = "path,label,predicted,decision,confidence,gamma,reasons,familiarity,version,options"
    rows = "a.png,,7,7,0.95,0.9,,0.5,ab,samples=9\nb.png,1,7,,0.5,0.9,ambiguous,0.5,ab,samples=9"
    assert labels(table(tmp_path, f"{header}\n{rows}")) == [None, "1"]
    assert not caplog.records


@pytest.mark.parametrize(
    "glob", ["raw", "raw/", "raw/*", "*/raw/*", "**/raw/**", "cat/**/b.png", "b.*", "set/cat/raw"]
)
def test_exclude_means_the_same_in_folders_and_tables(tmp_path, glob):
    root = tmp_path / "raw/all/set"  # Folders above the set are not matched.
    touch(root, "cat/a.png", "cat/raw/b.png")
    listing = table(root.parent, "set/cat/a.png,cat\nset/cat/raw/b.png,cat")
    for data in (root, listing):
        assert [e.source.name for e in open_set(data, Selection(glob))] == ["a.png"]


@pytest.mark.parametrize(
    ("pattern", "groups"),
    [
        (r"^([^_]+)_", ["p1", "p2"]),
        (r"p\d", ["p1", "p2"]),
        (r"/(day\d)/", ["day1", "day1"]),
        (r"([^/]+)/[^/]+$", ["day1", "day1"]),
    ],
)
def test_group_by_means_the_same_in_folders_and_tables(tmp_path, pattern, groups):
    names = ["set/cat/day1/p1_a.png", "set/dog/day1/p2_a.png"]
    touch(tmp_path, *names)
    for data in (tmp_path / "set", table(tmp_path, "\n".join(names))):
        assert [e.group for e in open_set(data, Selection(group_by=pattern))] == groups


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        ({"group_by": "*_1"}, "not a regular expression"),
        ({"group_by": r"^p\d"}, r"no group in .*b\.png"),
        ({"group_by": "png"}, "has the group 'p1'"),
        ({"exclude": ["*.png"]}, "no images .* --exclude"),
        ({"exclude": [""]}, "needs a pattern"),
    ],
)
def test_a_wrong_selection_is_explained(tmp_path, selection, cause):
    with pytest.raises(DataError, match=cause):
        labels(table(tmp_path, "path,group\np1.png,p1\nb.png,\n"), **selection)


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
    data, calibration = validation_beside([tmp_path / "a", tmp_path / "b/seg_train"], None)
    assert data == [tmp_path / "a/Training", tmp_path / "b/seg_train"]
    assert calibration == [tmp_path / "a/Validation", tmp_path / "b/seg_val"]
    assert validation_beside(tmp_path / "a", "mine") == ([tmp_path / "a/Training"], "mine")
    assert validation_beside(tmp_path / "c/train", None)[1] is None
    assert validation_beside([tmp_path / "b/seg_train", tmp_path / "b/seg_val"], None)[1] is None


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("{}/x.jpg", "{}/x.png"),
        ("{}/x.png", "{}/x_mask.png"),
        ("{}/x.png", "{}/x_mask_1.png"),
        ("{}/x.jpg", "{}/mask-x.png"),
        ("{}/x.png", "{}/masks/x.png"),
        ("{}/images/x.png", "{}/masks/x.png"),
        ("images/{}/x.jpg", "Masks/{}/x.png"),
    ],
)
def test_masks_are_refused_with_an_exclude_that_works(tmp_path, photo, mask):
    touch(tmp_path, *(name.format(label) for name in (photo, mask) for label in ("bad", "ok")))
    with pytest.raises(DataError, match="2 files that look like masks") as refusal:
        open_set(tmp_path)
    globs = re.findall(r"--exclude '?([^' ]+?)'?\.? ", str(refusal.value))
    found = [(e.source, e.label) for e in open_set(tmp_path, Selection(globs))]
    assert found == [(tmp_path / photo.format(label), label) for label in ("bad", "ok")]


def test_downloads_that_share_a_name_are_not_masks(tmp_path):
    touch(tmp_path, "1.jpg", "2.jpg", "3.jpg", "1.png", "man_mask.png")
    assert len(open_set(tmp_path)) == 5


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
        {"metadata.jsonl": '{"file_name": "a.png", "label": "cat"}'},
        {"labels.xlsx": "PK"},
        {"labels.csv": "id,label\na,cat"},
        {"labels.csv": "elsewhere/z.png,cat"},
        {"out.csv": "file,class,confidence\na.png,cat,0.9"},
        {"ann.csv": "a.png,cat", "bob.csv": "a.png,dog"},
    ],
)
def test_a_label_file_that_cannot_be_used_is_named(tmp_path, files):
    touch(tmp_path, "a.png")
    for name, text in files.items():
        table(tmp_path, text, name)
    with pytest.raises(DataError, match=f"--exclude {max(files)}"):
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
