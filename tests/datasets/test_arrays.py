import gzip
import struct

import numpy as np
import pytest

from demur.datasets.classes import Classes
from demur.datasets.labels import UNLABELLED
from demur.datasets.sets import open_set
from demur.errors import DataError
from tests.datasets.small_sets import IMAGES


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx_images_find_their_labels(tmp_path, suffix, pack):
    images = tmp_path / f"t-images-idx3-ubyte{suffix}"
    images.write_bytes(pack(struct.pack(">4I", 0x803, 3, 4, 5) + IMAGES.tobytes()))
    labels = tmp_path / f"t-labels-idx1-ubyte{suffix}"
    labels.write_bytes(pack(struct.pack(">2I", 0x801, 3) + bytes([7, 0, 7])))
    examples = open_set(images)
    assert [example.label for example in examples] == ["7", "0", "7"]
    assert (np.stack([example.source for example in examples]) == IMAGES).all()


@pytest.mark.parametrize("labels", [[1, 0, 2], [[1], [0], [2]], [1.0, 0.0, 2.0], ["1", "0", "2"]])
def test_npz_labels_of_any_type(tmp_path, labels):
    np.savez(tmp_path / "set.npz", images=IMAGES, labels=labels)
    assert [example.label for example in open_set(tmp_path / "set.npz")] == ["1", "0", "2"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": IMAGES}, "needs an array `images`"),
        ({"images": IMAGES, "y": [0, 1, 2]}, "it has ..images', 'y'"),
        ({"images": IMAGES / 255}, "must be uint8"),
        ({"images": np.zeros((2, 3, 8, 8), np.uint8)}, "NHW or NHWC"),
        ({"images": IMAGES, "labels": [1, 2]}, "one class an image"),
        ({"images": IMAGES, "labels": np.array([{}, {}, {}])}, "not a readable .npz"),
    ],
)
def test_a_wrong_npz_is_explained(tmp_path, arrays, cause):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(DataError, match=cause):
        open_set(tmp_path / "set.npz")


def test_nan_in_an_npz_is_no_label(tmp_path):
    np.savez(tmp_path / "set.npz", images=IMAGES, labels=[1, np.nan, 0])
    numbers = Classes(["cat", "dog"]).indices_of(open_set(tmp_path / "set.npz"))
    assert list(numbers) == [1, UNLABELLED, 0]
