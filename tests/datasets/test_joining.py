import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN
from demur.datasets.sets import open_set
from demur.errors import DataError
from tests.datasets.small_sets import IMAGES, labels, table, touch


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


def test_the_foreign_label_has_one_spelling(tmp_path):
    touch(tmp_path, "set/(Foreign)/a.png")
    np.savez(tmp_path / "set.npz", images=IMAGES[:1], labels=["(foreiGN)"])
    sets = [tmp_path / "set", table(tmp_path, "b.png,(FOREIGN)"), tmp_path / "set.npz"]
    assert labels(sets) == [FOREIGN] * 3


def test_foreign_without_brackets_is_a_doubtful_label(tmp_path):
    touch(tmp_path, "set/Foreign/a.png", "set/foreign_body/b.png")
    np.savez(tmp_path / "set.npz", images=IMAGES[:1], labels=["foreign"])
    listing = table(tmp_path, "c.png,FOREIGN\nd.png,(foreign)")
    examples = open_set([tmp_path / "set", listing, tmp_path / "set.npz"])
    doubts = {example.label: example.doubt for example in examples if example.doubt}
    assert list(doubts) == ["Foreign", "FOREIGN", "foreign"]
    assert all("with brackets: (foreign)" in doubt for doubt in doubts.values())


def test_a_set_of_the_wrong_type_is_told_where_example_is():
    with pytest.raises(DataError, match="A set is a path") as refusal:
        open_set(IMAGES)
    name = re.search(r"demur[\w.]+", str(refusal.value)).group()
    assert pkgutil.resolve_name(name) is Example
