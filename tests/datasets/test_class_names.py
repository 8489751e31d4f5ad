import pytest

from demur.datasets.class_names import read_names
from demur.datasets.classes import Classes
from demur.errors import DataError
from tests.datasets.small_sets import table

NAMES = ["tench, Tinca tinca", "Great Dane", "owl"]


@pytest.mark.parametrize(
    "text",
    [
        "{0}\n{1}\n\n{2}\n",
        "\ufeff{0}\r\n{1} \r\n{2}",
        "0 {0}\n1 {1}\n2 {2}",
        "2 {2}\n0 {0}\n1 {1}",
        "0: {0}\n1:{1}\n2: {2}",
        "0\t{0}\n1\t{1}\n2\t{2}",
        "0,{0}\n1,{1}\n2,{2}",
        'ClassId,SignName\n0,"{0}"\n1,{1}\n2,{2}',
        "My classes\nname;id\n{0};0\n{1};1\n{2};2\n;",
        'id,colour,name\n0,red,"{0}"\n1,blue,{1}\n2,red,{2}',
        '```csv\nid,name\n0.0,"{0}"\n1.0,{1}\0\n2.0,{2}\n```',
        "# Classes\n0={0}\n1 = {1}\n2 -> {2}",
        'CLASSES = ["{0}", "{1}", "{2}"]',
        '[[1, "{1}"], [0, "{0}"], [2, "{2}"]]',
        '{{"class_to_idx": {{"{2}": 2, "{0}": 0, "{1}": 1}}}}',
        "{0} 0\n{1} 1\n{2} 2",
        "names:\n  0: {0}\n  1: {1}\n  2: '{2}'",
        '"{0}",{1},{2}',
        '["{0}", "{1}", "{2}"]',
        '{{"2": "{2}", "0": "{0}", "1": "{1}"}}',
        '{{"{2}": 2, "{0}": 0, "{1}": 1}}',
        '{{"0": ["n01440764", "{0}"], "1": ["n02109047", "{1}"], "2": ["n01622779", "{2}"]}}',
        '{{"model_type": "vit", "id2label": {{"0": "{0}", "1": "{1}", "2": "{2}"}}}}',
        '{{"tmVersion": "2.4", "labels": ["{0}", "{1}", "{2}"]}}',
        '[{{"id": 1, "name": "{1}"}}, {{"id": 0, "name": "{0}"}}, {{"id": 2, "name": "{2}"}}]',
        "{{0: '{0}',\n 1: '{1}',\n 2: '{2}'}}",
    ],
)
def test_names_as_they_are_published(tmp_path, text):
    assert read_names(table(tmp_path, text.format(*NAMES), "labels.txt")) == Classes(NAMES)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("{3} {0}\n{4} {1}\n{5} {2}", ["n01440764", "n02109047", "n01622779"]),
        ('{{"{3}": "{0}", "{4}": "{1}", "{5}": "{2}"}}', ["n01440764", "n02109047", "n01622779"]),
        ("{3} {0}\n{4} {1}\n{5} {2}", ["1", "2", "3"]),
        ("0 {3} {0}\n1 {4} {1}\n2 {5} {2}", ["n01440764", "n02109047", "n01622779"]),
        ("{3}. {0}\n{4}. {1}\n{5}. {2}", ["1", "2", "3"]),
        ("{3},{0}\n{4},{1}\n{5},{2}", ["10", "20", "100"]),
    ],
)
def test_the_ids_of_a_names_file_are_labels_too(tmp_path, text, ids):
    classes = read_names(table(tmp_path, text.format(*NAMES, *ids), "labels.txt"))
    assert classes.names == NAMES
    assert classes.indices(set(ids[:2])) == {ids[0]: 0, ids[1]: 1}


@pytest.mark.parametrize(
    "names",
    [
        ["1 euro", "2 euro"],
        ["10 cents", "50 pence"],
        ["0", "1", "2"],
        ["grade 0", "grade 1"],
        ["Apollo 1", "Gemini 2"],
        ["0-2", "3-9"],
        ["[background]", "cat"],
        ["label", "1 bottle", "cap"],
        ["apple, scab", "apple, rust"],
    ],
)
def test_names_that_only_look_numbered_stay_whole(tmp_path, names):
    assert read_names(table(tmp_path, "\n".join(names), "labels.txt")) == Classes(names)


@pytest.mark.parametrize("names", ["[no, cat]", "\n  - no\n  - cat", "\n  1: cat\n  0: no # Bare"])
def test_names_in_a_yaml_configuration(tmp_path, names):
    path = table(tmp_path, f"train: ../train\nnc: 2\nnames: {names}", "data.yaml")
    assert read_names(path) == Classes(["no", "cat"])


def test_folders_may_keep_the_ids_in_their_names():
    assert Classes(["Cat", "Dog"]).indices({"0 Cat", "1_dog"}) == {"0 Cat": 0, "1_dog": 1}
    cranes = Classes(["crane", "crane"], ["n02012849", "n03126707"])
    assert cranes.indices({"n03126707-crane"}) == {"n03126707-crane": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "holds no class names"),
        ('["cat", ""]', "without a name"),
        ('{"0": "cat", ', "not valid JSON"),
        ('{"model_type": "vit"}', "neither a list"),
        ('{"hidden_size": 768, "layers": 12, "heads": 12}', "the id 12 to both"),
        ("0,cat\n0,dog", "the id 0 to both"),
    ],
)
def test_an_unclear_names_file_is_explained(tmp_path, text, cause):
    with pytest.raises(DataError, match=f"{cause}.*one name a line"):
        read_names(table(tmp_path, text, "labels.txt"))
