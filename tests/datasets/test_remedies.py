"""Each refusal about data names a remedy. These tests follow it, and the set then opens."""

import re
import shlex
import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from demur.datasets.class_names import read_names
from demur.datasets.selection import Selection
from demur.datasets.sets import open_set
from demur.errors import DataError
from demur.export.checks.classes import candidate_classes, new_classes
from demur.export.fitting.sets import open_sets
from demur.system.spelling import command_line_spelling
from tests.datasets.small_sets import IMAGES, write, zipped

PETS = ["set/cat/1.png", "set/dog/2.png"]
FLAT = ["set/1.png", "set/2.png"]
TRAIN = ["set/train/cat/1.png", "set/train/dog/2.png"]
GOOD_TABLE = "path,label\n1.png,cat\n2.png,dog"
SPLIT_TABLE = "path,label,split\n1.png,cat,{0}\n2.png,dog,{0}\n3.png,cat,{1}"
TABLE = "set/labels.csv"
LABEL_STUDIO_JSON = '[{"file_upload": "1.png", "data": {"image": "1.png"}, "annotations": []}]'
IDX = "set/train-images-idx3-ubyte"


@dataclass
class Command:
    """What the user types. With `outputs` the network is trained, and otherwise its head is new."""

    data: list[str] = field(default_factory=lambda: ["set"])
    calibration: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    group_by: str | None = None
    labels: str | None = None
    outputs: int | None = None
    unseen: bool = True

    def classes(self):
        read = partial(open_set, selection=Selection(self.exclude, self.group_by))
        sets = open_sets(self.data, self.calibration or None, self.unseen, read)
        names = self.labels and read_names(self.labels)
        if self.outputs is None:
            classes = new_classes(sets, names)
        else:
            classes = candidate_classes(sets, names, self.outputs)[0]
        assert all(file.exists() for example in sets.examples for file in example.files)
        return [classes.names[index] for index in classes.indices_of(sets.data) if index >= 0]


def paste(flag):
    """Add each value that the message gives for an option."""

    def remedy(command, message):
        values = re.findall(rf"--{flag} ('[^']+'|\S*[^\s.,])", message)
        getattr(command, flag).extend(shlex.split(" ".join(values)))

    return remedy


def give(pattern):
    """Give the path that the message names, in place of the set."""

    def remedy(command, message):
        command.data = [re.search(pattern, message)[1]]

    return remedy


def change(files=None, remove=(), **options):
    def remedy(command, message):
        for name in remove:
            Path(name).unlink()
        write(Path(), files or {})
        vars(command).update(options)

    return remedy


def save_idx(*_):
    Path("set").mkdir(exist_ok=True)
    header = np.array([0x803, 2, 4, 5], ">u4").tobytes()
    Path(IDX).write_bytes(header + IMAGES[:2].tobytes())
    Path("set/train-labels-idx1-ubyte").write_bytes(np.array([0x801, 2], ">u4").tobytes() + b"\0\1")


def save_npz(**arrays):
    return lambda *_: np.savez("set.npz", **arrays)


def save_zip(path="set.zip", extra=()):
    return lambda *_: zipped(path, dict.fromkeys([*PETS, *extra]))


def save_zip_that_leads_out(*_):
    write(Path(), dict.fromkeys(PETS))
    rows = [f"{Path(name).absolute()},{Path(name).parent.name}" for name in PETS]
    zipped("set.zip", {"labels.csv": "\n".join(rows)})


def unpack(archive, folder):
    def remedy(command, message):
        shutil.unpack_archive(archive, folder)

    return remedy


def files(*names, **texts):
    return change(dict.fromkeys(names) | {f"set/{name}.csv": text for name, text in texts.items()})


def steps(*remedies):
    def remedy(command, message):
        for step in remedies:
            step(command, message)

    return remedy


def flat_table(text):
    return steps(files(*FLAT, labels=text), change(data=[TABLE]))


def names_file(text, **options):
    return change({"names.txt": text}, labels="names.txt", **options)


REWRITE = change({TABLE: GOOD_TABLE})
LIST_CLASSES = names_file("cat\ndog")
TRAINED = change(outputs=2, unseen=False)
GOOD_NPZ = save_npz(images=IMAGES[:2], labels=["cat", "dog"])
AS_NPZ = change(data=["set.npz"])
AS_ZIP = change(data=["set.zip"])

# What the message says: how the set is made, and how the user follows the remedy.
REFUSALS = {
    "There is a test split": (
        steps(files(*TRAIN, "set/test set/cat/3.png"), TRAINED),
        lambda command, message: paste("calibration")(command, message.partition("add")[2]),
    ),
    "There is a test split.*labels.csv": (
        steps(flat_table(SPLIT_TABLE.format("train", "test")), files("set/3.png"), TRAINED),
        lambda command, message: paste("calibration")(command, message.partition("add")[2]),
    ),
    "Write train, val or test": (
        steps(flat_table(SPLIT_TABLE.format(0, 1)), files("set/3.png")),
        change({TABLE: SPLIT_TABLE.format("train", "val")}),
    ),
    "Label Studio's full export: export it as CSV": (
        steps(files(*FLAT), change({"set/project.json": LABEL_STUDIO_JSON})),
        change({TABLE: GOOD_TABLE}, remove=["set/project.json"]),
    ),
    "set does not exist": (change(), files(*PETS)),
    "no images in set that --exclude": (
        steps(files(*PETS), change(exclude=["*.png"])),
        change(exclude=[]),
    ),
    "--exclude needs a pattern": (
        steps(files(*PETS, "set/cat/3_mask.png"), change(exclude=[""])),
        lambda command, message: change(exclude=re.findall("'(.+)'", message))(command, message),
    ),
    "not a regular expression": (
        steps(files("set/cat/part1_a.png", "set/dog/part2_a.png"), change(group_by="*_")),
        lambda command, message: change(group_by=message.split("'")[-2])(command, message),
    ),
    "must hold an object for each image": (
        steps(files(*FLAT), change({"set/metadata.jsonl": '["1.png", "cat"]'})),
        change({"set/metadata.jsonl": '{"f": "1.png", "label": 0}\n{"f": "2.png", "label": 1}'}),
    ),
    "not a readable IDX file.*download it again": (
        steps(files(IDX), change(data=[IDX])),
        save_idx,
    ),
    "save it again with numpy.savez": (steps(files("set.npz"), AS_NPZ), GOOD_NPZ),
    "outside itself.*unpack it yourself": (
        steps(save_zip_that_leads_out, change(data=["set.zip/labels.csv"])),
        steps(unpack("set.zip", "unpacked"), change(data=["unpacked/labels.csv"])),
    ),
    "keep them in val/": (steps(files(*TRAIN), TRAINED), files("set/val/cat/3.png")),
    "pass --unseen": (steps(files(*PETS), TRAINED), change(unseen=True)),
    "val is laid out differently.* no labels": (
        steps(files(*TRAIN, "set/val/3.png"), TRAINED),
        paste("calibration"),
    ),
    "val is laid out differently.*put a CSV": (
        steps(files(*TRAIN, "set/val/3.png"), TRAINED),
        change({"set/val/labels.csv": "path,label\n3.png,cat"}),
    ),
    "val is laid out differently.*'day1'.*Sort it": (
        steps(files(*TRAIN, "set/val/day1/3.png"), TRAINED),
        change({"set/val/cat/3.png": None}, remove=["set/val/day1/3.png"]),
    ),
    "laid out differently from the calibration set": (
        files("set/train/1.png", "set/train/2.png", "set/val/cat/3.png"),
        change({"set/train/labels.csv": GOOD_TABLE}),
    ),
    "holds splits": (
        files("set/val/cat/1.png", "set/val/dog/2.png", "set/eval/cat/3.png", "set/eval/dog/4.png"),
        give(r"such as (\S+),"),
    ),
    "may be splits": (
        files(*(f"set/{top}/{name}/1.png" for top in "ab" for name in ("cat", "dog"))),
        change(data=["set/a"], calibration=["set/b"]),
    ),
    "has only 'cat'": (files(PETS[0]), files(PETS[1])),
    "outside them.*Move those": (files(*PETS, *FLAT), change(remove=FLAT)),
    "outside them.*leave the folders out": (
        files(*FLAT, "set/thumbs/3.png", labels=GOOD_TABLE),
        paste("exclude"),
    ),
    "outside them.*instead of the folder": (
        files(*FLAT, "set/thumbs/3.png", labels=GOOD_TABLE),
        give(r"or give (\S+) instead"),
    ),
    "look like masks": (files(*PETS, "set/cat/1_mask.png"), paste("exclude")),
    "could hold the folder's labels": (
        files(*FLAT, a=GOOD_TABLE, b="1.png,dog", c="1.png,owl"),
        paste("exclude"),
    ),
    "cannot be used. Save it as a CSV": (
        files(*FLAT, "set/labels.xlsx"),
        change({TABLE: GOOD_TABLE}),
    ),
    "holds predictions": (files(*FLAT, labels="file,class,confidence\n1.png,cat,0.9"), REWRITE),
    "lead to none of the images": (files(*FLAT, labels="x/9.png,cat"), REWRITE),
    "contradicts.*keep to the folders": (files(*PETS, labels="1.png,dog"), paste("exclude")),
    "contradicts.*Give that file": (
        files("set/a/1.png", "set/a/2.png", "set/b/3.png", labels=GOOD_TABLE),
        give(r"^(\S+) contradicts"),
    ),
    "no column of image paths.*put the images there": (
        steps(files(labels="id,label\n1,cat\n2,dog"), change(data=[TABLE])),
        files("set/photos/1.png", "set/photos/2.png"),
    ),
    "images are in photos.zip, unpack it there": (
        steps(
            files(labels="id,label\n1,cat\n2,dog"), save_zip("set/photos.zip"), change(data=[TABLE])
        ),
        unpack("set/photos.zip", "set"),
    ),
    "on a server": (
        steps(files(labels="s3://pets/1.png,cat\ns3://pets/2.png,dog"), change(data=[TABLE])),
        files(*FLAT),
    ),
    "could be .* or": (
        steps(
            files("set/big/1.png", "set/big/2.png", "set/small/1.png", labels=GOOD_TABLE),
            change(data=[TABLE]),
        ),
        paste("exclude"),
    ),
    "head the one to use `path`": (
        flat_table("a,b,label\n1.png,2.png,cat\n2.png,1.png,dog"),
        change({TABLE: "path,b,label\n1.png,2.png,cat\n2.png,1.png,dog"}),
    ),
    "calls just one of them `label`": (
        flat_table("path,class,category\n1.png,cat,pet\n2.png,dog,pet"),
        change({TABLE: "path,label,category\n1.png,cat,pet\n2.png,dog,pet"}),
    ),
    "line 3 has 'blurred' in column 4": (
        flat_table("path,cat,dog,notes\n1.png,1,0,\n2.png,0,1,blurred"),
        change({TABLE: "path,cat,dog\n1.png,1,0\n2.png,0,1"}),
    ),
    "is empty": (flat_table(""), REWRITE),
    "holds one object a line": (
        steps(files(*FLAT), change({"set/metadata.jsonl": '[\n{"file_name": "1.png"}\n]'})),
        change({"set/metadata.jsonl": '{"f": "1.png", "label": 0}\n{"f": "2.png", "label": 1}'}),
    ),
    "names no image file": (flat_table(f"{GOOD_TABLE}\nTotal,2"), REWRITE),
    "has several labels, .'cat', 'dog'": (
        flat_table("path,cat,dog\n1.png,1,1\n2.png,0,1"),
        change({TABLE: "path,cat,dog\n1.png,1,0\n2.png,0,1"}),
    ),
    "has several labels, 'cat;dog'": (flat_table("1.png,cat;dog\n2.png,dog"), REWRITE),
    "has two labels": (
        flat_table(f"{GOOD_TABLE}\n3.png,cat\n3.png,dog"),
        change(exclude=["3.png"]),
    ),
    "is in two groups": (
        flat_table("path,label,group\n1.png,cat,a\n1.png,cat,b\n2.png,dog,c"),
        change({TABLE: "path,label,group\n1.png,cat,a\n1.png,cat,a\n2.png,dog,c"}),
    ),
    "save it as UTF-8": (
        steps(flat_table(""), lambda *_: Path(TABLE).write_text(GOOD_TABLE, "utf-16")),
        REWRITE,
    ),
    "may stand for no label": (
        steps(flat_table(f"{GOOD_TABLE}\n3.png,None"), files("set/3.png")),
        change({TABLE: f"{GOOD_TABLE}\n3.png,"}),
    ),
    "write it with brackets": (
        files(*PETS, "set/foreign/3.png"),
        lambda *_: Path("set/foreign").rename("set/(foreign)"),
    ),
    "differ only in case": (files("set/a/1.png", "set/A/2.png"), names_file("a\nA")),
    "finds no group": (steps(files(*PETS), change(group_by="1")), change(group_by=r"\d")),
    "leave out either the option": (
        steps(flat_table("path,label,group\n1.png,cat,a\n2.png,dog,b"), change(group_by=r"\d")),
        change(group_by=None),
    ),
    "but the network has 3 outputs": (
        steps(files(*PETS), change(outputs=3)),
        names_file("cat\ndog\nowl"),
    ),
    "class names for 3 network outputs": (
        steps(files(*PETS), names_file("cat\ndog", outputs=3)),
        change(outputs=None),
    ),
    "name no class of the model": (
        steps(files(*PETS), names_file("a\nb", outputs=2)),
        LIST_CLASSES,
    ),
    "one name a line": (steps(files(*PETS), names_file("{")), LIST_CLASSES),
    "is one image": (steps(files(*PETS), change(data=[PETS[0]])), change(data=["set"])),
    "holds IDX files": (save_idx, give(r"such as (\S+)\.$")),
    "but it holds .*: name that": (
        steps(files("set/notes.txt"), save_zip("set/pets.zip")),
        give(r"holds (\S+): name"),
    ),
    "unpack it, and give the folder": (
        steps(files("set.tgz"), change(data=["set.tgz"])),
        steps(files(*PETS), change(data=["set"])),
    ),
    "parquet cannot be read: save its images as files": (
        files("set/data/train-00000.parquet"),
        files(*PETS),
    ),
    "download or make it again": (steps(files("set.zip"), AS_ZIP), save_zip()),
    "outside itself": (steps(save_zip(extra=["../3.png"]), AS_ZIP), save_zip()),
    "needs an array `images`": (steps(save_npz(x=IMAGES), AS_NPZ), GOOD_NPZ),
    "must be uint8": (steps(save_npz(images=IMAGES / 255), AS_NPZ), GOOD_NPZ),
    "one class an image": (steps(save_npz(images=IMAGES, labels=np.eye(3)), AS_NPZ), GOOD_NPZ),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_the_remedy_of_a_refusal_works(tmp_path, monkeypatch, cause):
    monkeypatch.chdir(tmp_path)
    make, remedy = REFUSALS[cause]
    command = Command()
    make(command, "")
    with command_line_spelling(), pytest.raises(DataError, match=cause) as refusal:
        command.classes()

    remedy(command, str(refusal.value))
    assert command.classes() in (["cat", "dog"], ["0", "1"], ["A", "a"])
