"""Sets kept as arrays: IDX files and NumPy archives."""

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
from demur.images.preprocessing import is_image_shape

_IDX_UNSIGNED_BYTES = b"\x00\x00\x08"


def read_npz(path: Path) -> list[Example]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            if "images" not in archive or ("labels" not in archive and len(archive) > 1):
                raise DataError(
                    f"{path} needs an array `images`, and maybe `labels`; it has {archive.files}."
                )
            return _examples(path, archive["images"], archive.get("labels"))
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is not a readable .npz archive: {error}") from None


def read_idx(path: Path) -> list[Example]:
    """An images file, labelled by the file beside it that MNIST's naming points to."""
    labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    labelled = labels != path and labels.exists()
    return _examples(path, _idx_array(path), _idx_array(labels) if labelled else None)


def _idx_array(path: Path) -> NDArray[np.uint8]:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if not data.startswith(_IDX_UNSIGNED_BYTES):
            raise ValueError("it does not begin as an IDX array of bytes does")
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, ValueError, EOFError, IndexError, zlib.error) as error:
        raise DataError(f"{path} is not a readable IDX file: {error}") from None


def _examples(path: Path, images: NDArray[Any], labels: NDArray[Any] | None) -> list[Example]:
    if images.dtype != np.uint8 or not is_image_shape(images.shape[1:]):
        raise DataError(
            f"The images in {path} must be uint8, shaped NHW or NHWC; they are {images.dtype}, "
            f"shaped {images.shape}."
        )
    names = [""] * len(images) if labels is None else _label_names(path, labels, len(images))
    return [
        with_label(Example(f"{path}[{row}]", image), label)
        for row, (image, label) in enumerate(zip(images, names, strict=True))
    ]


def _label_names(path: Path, labels: NDArray[Any], count: int) -> list[str]:
    if labels.shape not in ((count,), (count, 1)):
        raise DataError(
            f"{path} has {count} images but labels shaped {labels.shape}: give one class an image."
        )
    if labels.dtype.kind in "fb" and (labels == labels.round()).all():
        labels = labels.astype(int)
    return [str(label) for label in labels.ravel().astype(str)]
