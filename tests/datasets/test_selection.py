import logging

import pytest

from demur.datasets.selection import Selection
from demur.datasets.sets import open_set
from demur.errors import DataError
from demur.system.spelling import command_line_spelling
from tests.datasets.small_sets import labels, table, touch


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
        ({"exclude": ["*.png"]}, "no images .* `exclude`"),
        ({"exclude": [""]}, "needs a pattern"),
    ],
)
def test_a_wrong_selection_is_explained(tmp_path, selection, cause):
    with pytest.raises(DataError, match=cause):
        labels(table(tmp_path, "path,group\np1.png,p1\nb.png,\n"), **selection)


def test_each_exclude_says_how_many_files_it_left_out(tmp_path, caplog):
    folder = tmp_path / "set"
    touch(folder, "cat/a.png", "cat/raw/b.png", "cat/raw/c.jpg", "notes.csv")
    listing = table(tmp_path, "set/cat/a.png\nset/cat/raw/b.png\n")
    with caplog.at_level(logging.INFO, "demur"), command_line_spelling():
        open_set([folder, listing], Selection(["raw", "*.jpg", "notes.csv", "rwa"]))
    assert caplog.messages == [
        f"--exclude raw leaves out 2 files of {folder}.",
        f"--exclude '*.jpg' leaves out 1 file of {folder}.",
        f"--exclude notes.csv leaves out 1 file of {folder}.",
        f"--exclude rwa matches no file in {folder}.",
        f"--exclude raw leaves out 1 file of {listing}.",
        f"--exclude '*.jpg' matches no file in {listing}.",
        f"--exclude notes.csv matches no file in {listing}.",
        f"--exclude rwa matches no file in {listing}.",
    ]
