import unicodedata

import pytest

from demur.errors import DataError
from demur.images.labels import Classes

CLASSES = Classes(
    ["tench, Tinca tinca", "English springer", "crane", "crane", "café"],
    ["n1", "n2", "n3", "n4", "n5"],
)


@pytest.mark.parametrize(
    "expected",
    [
        {"English springer": 1, "café": 4},
        {"n4": 3, "n1": 0},
        {"0": 0, "3": 3},
        {"Tench": 0, "english_springer": 1, unicodedata.normalize("NFD", "café"): 4},
    ],
)
def test_labels_are_read_as_people_spell_them(expected):
    assert CLASSES.indices(set(expected)) == expected


def test_a_name_is_preferred_to_a_number():
    assert Classes(["1", "2", "0"]).indices({"0", "1"}) == {"0": 2, "1": 0}


@pytest.mark.parametrize("label", ["crane", "dog", "5"])
def test_an_unknown_or_ambiguous_label_is_named(label):
    with pytest.raises(DataError, match=repr(label)):
        CLASSES.indices({label})
