import io

import numpy as np
import pytest
from PIL import Image

from demur.errors import DemurError
from demur.images.preprocessing import Preprocessing
from demur.system.spelling import command_line_spelling
from tests.files import encoded


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize(
    ("source", "resized", "corner"),
    [((375, 500), (341, 256), (58, 16)), ((120, 90), (256, 341), (16, 58))],
)
def test_cropping_equals_resizing_then_cutting_out_the_centre(source, resized, corner):
    left, top = corner
    whole = np.asarray(Image.fromarray(noise(*source)).resize(resized, Image.BILINEAR), int)
    found = Preprocessing(224, 224, fit="crop", resize=256).pixels(noise(*source))
    assert np.abs(found - whole[top : top + 224, left : left + 224]).max() <= 1


def test_padding_keeps_the_shape_on_the_background():
    found = Preprocessing(8, 8, fit="pad", background=9).pixels(np.full((4, 16), 200, np.uint8))
    assert found[:, 0, 0].tolist() == [9, 9, 9, 200, 200, 9, 9, 9]


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("source", [(1, 1), (1, 60_000), (60_000, 1), (224, 224)])
def test_any_shape_fits(fit, source):
    assert Preprocessing(224, 224, fit=fit).pixels(noise(*source)).shape == (224, 224, 3)


@pytest.mark.parametrize(
    ("fields", "keyword"),
    [
        ({"std": (0.0,)}, "std"),
        ({"std": (float("nan"),)}, "std"),
        ({"mean": (0.5, 0.5)}, "mean"),
        ({"fit": "crop", "resize": 4}, "resize"),
        ({"fit": "pad", "resize": 9}, "resize"),
        ({"colour": "cmyk"}, "colour"),
    ],
)
def test_impossible_settings_are_refused_in_the_callers_spelling(fields, keyword):
    with pytest.raises(DemurError, match=f"`{keyword}`"):
        Preprocessing(8, 8, **fields)
    with command_line_spelling(), pytest.raises(DemurError, match=f"--{keyword}"):
        Preprocessing(8, 8, **fields)


def test_an_array_of_the_right_size_is_copied_as_it_is():
    source = noise(8, 8)
    found = Preprocessing(8, 8).pixels(source[:, ::-1])
    source[:] = 0
    assert found.flags.c_contiguous and np.array_equal(found, noise(8, 8)[:, ::-1])


def test_any_buffer_is_a_file_and_other_things_are_named():
    reading, file = Preprocessing(8, 8), encoded(noise(8, 8))
    for kind in (bytearray, memoryview):
        assert np.array_equal(reading.pixels(kind(file)), noise(8, 8))
    with pytest.raises(DemurError, match="of type BytesIO"):
        reading.pixels(io.BytesIO(file))
    with pytest.raises(DemurError, match="is not a path"):
        reading.pixels(file.decode("latin-1"))


def test_a_stored_crop_that_is_not_square_zooms_as_it_did_when_it_was_calibrated():
    whole = np.asarray(Image.fromarray(noise(101, 202)).resize((400, 200), Image.BILINEAR), int)
    found = Preprocessing(100, 200, fit="crop").pixels(noise(101, 202))
    assert np.abs(found - whole[50:150, 100:300]).max() <= 1


@pytest.mark.parametrize("colour", ["grey", "rgb"])
@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("source", [(1, 1), (1, 60_000), (60_000, 1), (20, 30)])
def test_any_shape_fits_a_box(colour, fit, source):
    reading = Preprocessing(20, 30, colour, fit, resize_box=(18, 34), padding=(1, 2, 3))
    assert reading.pixels(noise(*source)).shape == reading.shape
