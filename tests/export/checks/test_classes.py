from dataclasses import replace

import pytest

import demur
from demur.datasets.classes import Classes
from demur.datasets.sets import open_set
from demur.errors import DataError
from demur.export.checks.classes import candidate_classes, new_classes
from demur.export.fitting.sets import Sets

pytestmark = pytest.mark.usefixtures("few_stand_ins")


def sets_labelled(folder, *labels):
    rows = [f"{row}.png,{label}" for row, label in enumerate(labels * 40)]
    (folder / "set.csv").write_text("\n".join(["path,label", *rows]), "utf-8")
    return Sets(open_set(folder / "set.csv"), None)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["cat", "cat", "Cat", "h\u00e9ron", "he\u0301ron"], ["cat", "h\u00e9ron"]),
        (["0", "0.0", "10.0", "2"], ["0", "2", "10"]),
        (["cat", "dog", "#N/A", "-", "(Foreign)"], ["cat", "dog"]),
    ],
)
def test_a_new_head_has_one_class_for_each_thing_meant(tmp_path, labels, expected):
    assert new_classes(sets_labelled(tmp_path, *labels), None).names == expected


@pytest.mark.parametrize(
    ("labels", "cause"), [(["a", "A", "b"], "only in case"), (["None", "rust"], "may be a class")]
)
def test_doubtful_labels_are_classes_only_when_named(tmp_path, labels, cause):
    sets = sets_labelled(tmp_path, *labels)
    with pytest.raises(DataError, match=f"{cause}.*`labels`"):
        new_classes(sets, None)
    classes = new_classes(sets, Classes(labels))
    assert [labels[n] for n in classes.indices_of(sets.data)] == [e.label for e in sets.data]


def test_a_class_that_is_named_like_a_missing_value_is_learnt(tmp_path):
    sets = sets_labelled(tmp_path, "EU", "NA")
    assert set(new_classes(sets, Classes(["EU", "NA"])).indices_of(sets.data)) == {0, 1}


def nested_sets(folder, tops, inner):
    for top in tops:
        for name in inner:
            (folder / top / name).mkdir(parents=True)
            for number in range(20):
                (folder / top / name / f"{number}.png").touch()
    return Sets(open_set(folder), None)


def test_folders_that_hold_the_same_folders_are_classes_only_when_named(tmp_path):
    sets = nested_sets(tmp_path, ["lernen", "probe"], ["cat", "dog"])
    with pytest.raises(DataError, match=r"'lernen', 'probe'.*may be splits.*`labels`"):
        new_classes(sets, None)
    assert new_classes(sets, Classes(["lernen", "probe"])).names == ["lernen", "probe"]


def test_class_folders_may_be_divided_by_date(tmp_path):
    sets = nested_sets(tmp_path, ["cat", "dog"], ["2023", "2024-05-01"])
    assert new_classes(sets, None).names == ["cat", "dog"]


@pytest.mark.parametrize("mixed", [False, True])
def test_a_trained_network_names_its_outputs_once_each(mlp_onnx, mnist, tmp_path, mixed):
    names = ["A", "Bee", "a", "bee", *"cdefgh"]
    if mixed:
        names = [f"{letter}x" for letter in "abcdefghij"]
    examples = [replace(example, label=names[int(example.label)]) for example in mnist[1000:1300]]
    if mixed:
        examples[::9] = [replace(e, label=e.label.upper()) for e in examples[::9]]
    bundle = demur.export_bundle(mlp_onnx, examples, tmp_path / "bundle", unseen=True)
    assert bundle.manifest.labels == names


THOUSAND = [f"class {number}" for number in range(1000)]
SYNSETS = [f"n{number:08}" for number in range(1000)]


@pytest.mark.parametrize(
    ("names", "outputs", "first"),
    [
        (Classes(THOUSAND, SYNSETS), 1001, 1),
        (Classes(["background", *THOUSAND], ["n99999999", *SYNSETS]), 1001, 1),
        (Classes(["__background__", *THOUSAND], ["n99999999", *SYNSETS]), 1000, 0),
    ],
)
def test_a_background_class_comes_before_imagenets(tmp_path, names, outputs, first):
    sets = sets_labelled(tmp_path, SYNSETS[0])
    (classes,) = candidate_classes(sets, names, outputs)
    assert len(classes.names) == outputs
    assert classes.indices({SYNSETS[0]}) == {SYNSETS[0]: first}
    assert classes.names[first] == "class 0"


@pytest.mark.parametrize(
    ("names", "goldfish"),
    [(None, 2), (THOUSAND, 2), (["background", *THOUSAND], 2), ([*THOUSAND, "background"], 1)],
)
def test_synsets_are_found_among_1001_outputs(tmp_path, names, goldfish):
    pytest.importorskip("timm")
    sets = sets_labelled(tmp_path, "n01443537")
    (classes,) = candidate_classes(sets, names and Classes(names), 1001)
    assert classes.indices(sets.labels) == {"n01443537": goldfish}


@pytest.mark.parametrize("names", [None, Classes(THOUSAND)])
def test_numbers_may_or_may_not_count_the_background(tmp_path, names):
    candidates = candidate_classes(sets_labelled(tmp_path, "0", "7"), names, 1001)
    assert [classes.indices({"7"})["7"] for classes in candidates] == [7, 8]


def test_names_numbered_from_one_are_tried_in_both_orders(tmp_path):
    ids = [str(number) for number in range(1, 12)]
    names = Classes([f"flower {text}" for text in ids], ids)
    candidates = candidate_classes(sets_labelled(tmp_path, *ids), names, 11)
    assert [classes.indices({"2"})["2"] for classes in candidates] == [1, 3]
    assert candidates[1].names[3] == "flower 2"


def test_a_number_means_the_same_in_every_part_of_a_set(tmp_path):
    names = Classes(["cat", "dog", "owl"], ["1", "2", "3"])
    assert new_classes(sets_labelled(tmp_path, "0", "1", "2"), names).indices({"1"}) == {"1": 1}
    assert new_classes(sets_labelled(tmp_path, "1", "2", "3"), names).indices({"1"}) == {"1": 0}
    with pytest.raises(DataError, match="name no class"):
        names.indices({"0", "1"})
