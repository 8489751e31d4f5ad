"""Read sets that are kept as arrays: IDX files and NumPy archives."""

import gzip
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.datasets.cells import with_label
from demur.datasets.example import Example
from demur.errors import DataError
from demur.images.sources import is_image_shape

_NPZ_ERRORS = (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error)
"""What NumPy raises for a file that is damaged, or is no archive."""

# An IDX file holds these bytes, a byte for the rank, a big-endian length for each axis, and data.
_IDX_UNSIGNED_BYTES = b"\x00\x00\x08"
_IDX_SHAPE_OFFSET = 4


def read_npz(path: Path) -> list[Example]:
    """Read an archive with the array `images`, and maybe `labels`."""
    images, labels = load_npz(path, "labels")
    return _examples(path, images, labels)


def load_npz(path: Path, *names: str) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Return an archive's array `images`, and the first of some other arrays that it has.

    Raises:
        DataError: The archive is damaged, or its arrays have other names.
    """
    try:
        with np.load(path, allow_pickle=False) as archive:
            found = [name for name in names if name in archive]
            may_be_misnamed = not found and len(archive) > 1
            if "images" not in archive or may_be_misnamed:
                raise DataError(
                    f"{path} needs an array `images`, and maybe `{names[0]}`; it has "
                    f"{archive.files}."
                )
            return archive["images"], archive[found[0]] if found else None
    except _NPZ_ERRORS as error:
        raise DataError(
            f"{path} is not a readable .npz archive ({error}): save it again with numpy.savez, "
            "from arrays of numbers or text."
        ) from error


def read_idx(path: Path) -> list[Example]:
    """Read an IDX images file, and the labels file beside it if that is named as MNIST's is."""
    images = _read_idx_array(path)
    labels_name = path.name.replace("images", "labels").replace("idx3", "idx1")
    labels_path = path.with_name(labels_name)
    if labels_path == path or not labels_path.exists():
        return _examples(path, images, None)
    return _examples(path, images, _read_idx_array(labels_path))


def _read_idx_array(path: Path) -> NDArray[np.uint8]:
    try:
        data = path.read_bytes()
        if path.suffix == ".gz":
            data = gzip.decompress(data)
        if not data.startswith(_IDX_UNSIGNED_BYTES):
            raise ValueError("it does not begin as an IDX array of bytes does")
        rank = data[len(_IDX_UNSIGNED_BYTES)]
        shape = np.frombuffer(data, ">u4", count=rank, offset=_IDX_SHAPE_OFFSET)
        values = np.frombuffer(data, np.uint8, offset=_IDX_SHAPE_OFFSET + shape.nbytes)
        return values.reshape(shape)
    except (OSError, ValueError, EOFError, IndexError, zlib.error) as error:
        raise DataError(
            f"{path} is not a readable IDX file ({error}): download it again."
        ) from error


def _examples(path: Path, images: NDArray[Any], labels: NDArray[Any] | None) -> list[Example]:
    if images.dtype != np.uint8 or not is_image_shape(images.shape[1:]):
        raise DataError(
            f"The images in {path} must be uint8, shaped NHW or NHWC; they are {images.dtype}, "
            f"shaped {images.shape}."
        )
    examples = [Example(f"{path}[{row}]", image) for row, image in enumerate(images)]
    if labels is None:
        return examples
    cells = _labels_as_text(path, labels, len(images))
    return [with_label(example, cell) for example, cell in zip(examples, cells, strict=True)]


def _labels_as_text(path: Path, labels: NDArray[Any], count: int) -> list[str]:
    if labels.shape not in ((count,), (count, 1)):
        raise DataError(
            f"{path} has {count} images but labels shaped {labels.shape}: give one class an image."
        )
    is_float_or_bool = labels.dtype.kind in "fb"
    if is_float_or_bool and (labels == labels.round()).all():
        labels = labels.astype(int)
    return [str(label) for label in labels.ravel().astype(str)]
