"""Write small sets, and read back what was found in them."""

import zipfile

import numpy as np

from demur.datasets.selection import Selection
from demur.datasets.sets import open_set

IMAGES = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def listed(path, folder):
    return [(e.source.relative_to(folder).as_posix(), e.label) for e in open_set(path)]


def table(folder, text, name="set.csv"):
    (folder / name).write_text(text, "utf-8")
    return folder / name


def labels(data, **selection):
    return [example.label for example in open_set(data, Selection(**selection))]


def write(folder, files):
    """Write text files, and empty images for the names that map to nothing."""
    touch(folder, *files)
    for name, text in files.items():
        (folder / name).write_text(text or "", "utf-8")


def zipped(path, files, **options):
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, content in files.items():
            archive.writestr(name, content or "")
    return path


def named(examples):
    return [(example.source.name, example.label) for example in examples]
