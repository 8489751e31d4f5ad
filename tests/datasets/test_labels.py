import unicodedata
from pathlib import Path

import pytest

from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN, UNLABELLED, class_counts, usual_spellings
from demur.errors import DataError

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


def examples(*labels):
    return [Example(str(row), Path(f"{row}.png"), label) for row, label in enumerate(labels)]


def test_foreign_is_never_a_class():
    assert list(CLASSES.indices_of(examples(FOREIGN, "café", None))) == [UNLABELLED, 4, UNLABELLED]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a", "A", "cat"], {"a": 0, "A": 1, "Cat": 2}),
        (["cat", "dog"], {"0": 0, "0.0": 0, "1.0": 1}),
        (["-1", "1"], {"-1.0": 0, "1.0": 1}),
    ],
)
def test_spellings_may_be_mixed(names, expected):
    assert Classes(names).indices(set(expected)) == expected


def respelt(*labels):
    usual = usual_spellings(labels)
    return [usual[label] for label in labels]


def test_each_label_takes_its_commonest_spelling():
    first = ["cat", "cat", "0.0", "h\u00e9ron", "a", "B-"]
    second = ["Cat", "0", "he\u0301ron", "A", "B"]
    assert respelt(*first, *second) == [
        *["cat", "cat", "0", "h\u00e9ron", "a", "B-"],
        *["cat", "0", "h\u00e9ron", "A", "B"],
    ]


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("cat", "cat."),
        ("cat", "cat\0"),
        ("cat", "\u200bcat"),
        ("cat", "\x1b[32mcat\x1b[0m"),
        ("10", "1.000000000000000000e+01"),
        ("0", "\uff10"),
    ],
)
def test_a_stray_spelling_is_no_class_of_its_own(usual, other):
    assert set(respelt(usual, usual, other)) == {usual}
    assert Classes(["dog", usual]).indices({"dog", other}) == {"dog": 0, other: 1}


def test_labels_that_only_look_alike_stay_apart():
    labels = ["1.1", "1.10", "1", "-1", "1e00", "C", "C+", "C-", "."]
    assert respelt(*labels) == labels


def test_classes_are_counted_in_one_short_line():
    counted = class_counts(examples("dog", "cat", "cat", None, FOREIGN, "foreign"))
    assert counted == "6 images: cat 2, dog 1, foreign 1, unlabelled 1, (foreign) 1"
    many = class_counts(examples(*map(str, range(1000)), *map(str, range(999))))
    assert "980 more classes" in many
    assert many.endswith("999 1")
