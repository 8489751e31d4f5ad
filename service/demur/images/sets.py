"""Open a set of images in whichever form it is kept."""

from os import PathLike
from pathlib import Path

from demur.errors import DataError
from demur.images.arrays import read_idx, read_npz
from demur.images.example import Example
from demur.images.folders import read_folder
from demur.images.tables import read_table

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

Data = str | PathLike[str] | list[Example]


def open_set(data: Data) -> list[Example]:
    """List a set's images without decoding them."""
    examples = data if isinstance(data, list) else _read(Path(data))
    if not all(isinstance(example, Example) for example in examples):
        raise DataError("A set is a path, or a list of demur.images.example.Example.")
    if not examples:
        raise DataError(f"There are no images in {data}.")
    return examples


def _read(path: Path) -> list[Example]:
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if path.is_dir():
        if idx := sorted(path.glob("*idx3*")):
            raise DataError(f"{path} holds IDX files: name the images file, such as {idx[-1]}.")
        return read_folder(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_table(path)
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    if "idx" in path.name or "ubyte" in path.name:
        return read_idx(path)
    raise DataError(
        f"{path} is not a set of images: give a folder, a .csv, an .npz or an IDX images file."
    )
