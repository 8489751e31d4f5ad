import pytest

from demur.datasets.classes import Classes
from demur.datasets.labels import UNLABELLED
from demur.datasets.sets import open_set
from demur.errors import DataError
from tests.datasets.small_sets import labels, listed, table, touch


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nx/a.png,cat\nx/b.png,dog\n",
        "x/a.png,cat\nx/b.png,dog",
        "\ufeffFile;Class\r\nx\\a.png;cat\r\n;\r\nx\\b.png;dog\r\n",
        "label\tpath\ncat\tx/a.png\ndog\tx/b.png\n",
        'My pets,,\n\nid, "path", "label"\n1, "x/a.png", "cat"\n2, "x/b.png", "dog"\n',
        "```csv\npath,label\nx/a.png,cat\nx/b.png,dog\n```",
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
        (b"\n", "is empty"),
        (b"id,label\n1,cat\n", "no column of image paths"),
        ("a.png,café\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_unclear_table_is_explained(tmp_path, content, cause):
    (tmp_path / "set.csv").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        open_set(tmp_path / "set.csv")


@pytest.mark.parametrize(
    "rows",
    [
        "b.png,cat\nb.png,dog",
        "b.png,cat;dog",
        "b.png,cat|owl",
        'b.png,"cat, dog"',
        "b.png,cat dog",
        "b.png,cat,dog",
        'b.png,"{""choices"": [""cat"", ""dog""]}"',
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


@pytest.mark.parametrize("mark", ["NA", "n/a", "#N/A", "NaN", "NULL", "-", "?", "#REF!"])
def test_a_mark_for_a_missing_value_is_no_label_or_group(tmp_path, mark):
    examples = open_set(table(tmp_path, f"path,label,group\na.png,EU,1\nb.png,{mark},{mark}"))
    assert [(e.label, e.group) for e in examples] == [("EU", "1"), (None, None)]
    assert list(Classes(["AS", "EU"]).indices_of(examples)) == [1, UNLABELLED]
    assert list(Classes([mark, "EU"]).indices_of(examples)) == [1, 0]


def test_a_review_table_is_read_without_warnings(tmp_path, caplog):
    header = "path,label,predicted,decision,confidence,gamma,reasons,familiarity,version,options"
    rows = "a.png,,7,7,0.95,0.9,,0.5,ab,samples=9\nb.png,1,7,,0.5,0.9,ambiguous,0.5,ab,samples=9"
    assert labels(table(tmp_path, f"{header}\n{rows}")) == [None, "1"]
    assert not caplog.records


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.png 0\nb.png  1 \n", [("a.png", "0"), ("b.png", "1")]),
        ("# Pets\n0 a.png\n1 b.png", [("a.png", "0"), ("b.png", "1")]),
        ("path label\na.png cat\nb.png dog", [("a.png", "cat"), ("b.png", "dog")]),
        ("a.png cat\nb.png Great Dane", [("a.png", "cat"), ("b.png", "Great Dane")]),
        ("my pets/c 1.png 0\nb.png 1", [("my pets/c 1.png", "0"), ("b.png", "1")]),
        ("my pets/c 1.png\n", [("my pets/c 1.png", None)]),
        ("big cat, a.png", [("a.png", "big cat")]),
    ],
)
def test_columns_may_be_parted_by_spaces(tmp_path, text, expected):
    touch(tmp_path, "a.png", "b.png", "my pets/c 1.png")
    assert listed(table(tmp_path, text, "list.txt"), tmp_path) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("filename, cat, dog, owl\na.png, 1, 0, 0\nb.png, 0, 1, 0", ["cat", "dog"]),
        ("id,image,MEL,NV\n1,a.png,0.0,1.0\n2,b.png,1.0,0.0", ["NV", "MEL"]),
        ("filename,no,yes\na.png,1,0\nb.png,0,1", ["no", "yes"]),
        ("path,group,ok,bad\na.png,1,TRUE,FALSE\nb.png,0,FALSE,FALSE", ["ok", None]),
        ("filename,Unlabeled,cat\na.png,1,0\nb.png,0,1", [None, "cat"]),
        ("path,label,blurred\na.png,1,0\nb.png,0,1", ["1", "0"]),
        ("path,cat,dog\na.png,1.0E+00,n/a\nb.png,,\uff11", ["cat", "dog"]),
        ("path,cat\na.png,1\nb.png,0", ["1", "0"]),
    ],
)
def test_a_column_for_each_class(tmp_path, text, expected):
    assert labels(table(tmp_path, text)) == expected
