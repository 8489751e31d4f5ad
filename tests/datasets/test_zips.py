import os
import signal
import subprocess
import sys
import tempfile
import zipfile

import pytest

from demur.datasets import zips
from demur.datasets.classes import Classes
from demur.datasets.sets import open_set
from demur.errors import DataError
from tests.datasets.small_sets import labels, named, zipped

PETS = {"cat/1.png": None, "dog/2.png": None}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_images_and_messages_are_named_by_their_path_through_the_zip(tmp_path):
    archive = zipped(tmp_path / "set.zip", {"train/cat/1.png": "pixels", "test/cat/2.png": None})
    (example,) = open_set(archive / "train")
    assert example.name == str(archive / "train/cat/1.png")
    assert example.source.read_text() == "pixels"
    with pytest.raises(DataError, match=f"^{archive} holds splits"):
        open_set(archive)


def test_a_zipped_flat_folder_is_no_class(tmp_path):
    assert labels(zipped(tmp_path / "set.zip", {"holiday/1.png": None})) == [None]


def test_a_zip_of_one_class_folder_has_that_class_if_it_is_known(tmp_path):
    examples = open_set(zipped(tmp_path / "set.zip", {"dog/1.png": None}))
    assert list(Classes(["cat", "dog"]).indices_of(examples)) == [1]


def test_a_zip_from_windows(tmp_path):
    archive = zipped(tmp_path / "SET.ZIP", {"pets\\cat\\1.png": None, "pets\\dog\\2.png": None})
    assert named(open_set(archive)) == [("1.png", "cat"), ("2.png", "dog")]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_names_whose_encoding_is_not_stated(tmp_path, encoding):
    name = "héron".encode(encoding)
    placeholder = "x" * len(name)
    archive = zipped(tmp_path / "set.zip", {"cat/1.png": None, f"{placeholder}/2.png": None})
    archive.write_bytes(archive.read_bytes().replace(placeholder.encode(), name))
    assert labels(archive) == ["cat", "héron"]


def test_a_zip_that_has_changed_is_read_again(tmp_path):
    assert labels(zipped(tmp_path / "set.zip", PETS)) == ["cat", "dog"]
    assert labels(zipped(tmp_path / "set.zip", PETS | {"owl/3.png": None})) == ["cat", "dog", "owl"]


@pytest.mark.parametrize("name", ["../3.png", "a/../../3.png", "..\\3.png", "{}/3.png", "C:/3.png"])
def test_nothing_is_written_outside(tmp_path, temporary, name):
    archive = zipped(tmp_path / "set.zip", PETS | {name.format(tmp_path): None})
    with pytest.raises(DataError, match="outside itself"):
        open_set(archive)
    assert sorted(tmp_path.rglob("*")) == [archive, temporary]


def test_a_link_in_a_zip_leads_nowhere(tmp_path):
    (tmp_path / "private.png").write_text("private")
    link = zipfile.ZipInfo("1.png")
    link.external_attr = 0o120777 << 16
    (example,) = open_set(zipped(tmp_path / "set.zip", {link: str(tmp_path / "private.png")}))
    assert example.source.read_text() != "private"


def test_a_table_in_a_zip_leads_nowhere_outside(tmp_path):
    (tmp_path / "private.png").touch()
    archive = zipped(tmp_path / "set.zip", {"set.csv": f"{tmp_path}/private.png,cat"})
    with pytest.raises(DataError, match="outside itself"):
        open_set(archive / "set.csv")


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("MOST_FILES", 1, "more than 1 files"),
        ("_BYTES_ALWAYS_ALLOWED", 1000, "over 100 times its size"),
        ("_SHARE_OF_FREE_SPACE", 0, "no room"),
    ],
)
def test_a_zip_beyond_the_limits_is_refused(tmp_path, temporary, monkeypatch, limit, value, cause):
    monkeypatch.setattr(zips, limit, value)
    files = dict.fromkeys(PETS, "0" * 10**6)
    with pytest.raises(DataError, match=f"{cause}.*unpack it yourself"):
        open_set(zipped(tmp_path / "set.zip", files, compression=zipfile.ZIP_DEFLATED))
    assert not list(temporary.iterdir())


def test_a_damaged_file_leaves_nothing_behind(tmp_path, temporary):
    archive = zipped(tmp_path / "set.zip", PETS | {"owl/3.png": "pixels"})
    archive.write_bytes(archive.read_bytes().replace(b"pixels", b"pixies"))
    with pytest.raises(DataError, match="not a whole zip"):
        open_set(archive)
    assert not list(temporary.iterdir())


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("signal.raise_signal(signal.SIGTERM)", 128 + signal.SIGTERM)],
)
def test_nothing_is_left_when_the_command_ends(tmp_path, temporary, ending, status):
    program = (
        "import signal, sys\n"
        "from pathlib import Path\n"
        "from demur.datasets.zips import locate\n"
        "from demur.system.spelling import command_line_spelling\n"
        "with command_line_spelling():\n"
        "    print(locate(Path(sys.argv[1])).path)\n"
        f"{ending}\n"
    )
    command = [sys.executable, "-c", program, zipped(tmp_path / "set.zip", PETS)]
    environment = os.environ | {"TMPDIR": str(temporary)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == status
    assert done.stdout.startswith(str(temporary))
    assert not list(temporary.iterdir())
