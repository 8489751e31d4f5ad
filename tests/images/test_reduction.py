from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from demur.errors import UnprocessableError
from demur.images.decoding import EncodedImage
from demur.images.preprocessing import Preprocessing
from tests.files import encoded

FITS = [{"fit": "stretch"}, {"fit": "crop", "resize": 54}, {"fit": "pad"}]


@pytest.fixture(scope="module")
def waves():
    """Seven pixels short of whole blocks. A shift of two pixels changes it by five levels."""
    y, x = np.ogrid[:1297, :1633]
    levels = 128 + 60 * np.sin(x / 25) + 60 * np.sin(y / 25)
    return Image.fromarray(levels.astype(np.uint8))


def reduced(**fields):
    return Preprocessing(48, 48, reduced_decoding=True, **fields)


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("fields", FITS)
def test_the_picture_stays_in_place(waves, turn, fields):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = turn
    file, reading = encoded(waves, "JPEG", quality=95, exif=exif), reduced(**fields)
    assert max(reading.picture(file).size) == 205
    full = replace(reading, reduced_decoding=False).pixels(file).astype(int)
    assert np.abs(reading.pixels(file) - full).mean() < 0.7


@pytest.mark.parametrize(
    ("mode", "options"), [("RGB", {"progressive": True}), ("CMYK", {}), ("RGB", {})]
)
def test_every_kind_of_jpeg_is_reduced_and_a_cut_one_refused(waves, mode, options):
    file = encoded(waves.convert(mode), "JPEG", **options)
    assert reduced().picture(file).size == (205, 163)
    assert np.abs(reduced().pixels(file) - reduced().pixels(waves).astype(int)).mean() < 1.5
    with pytest.raises(UnprocessableError, match="cut off"):
        reduced().pixels(file[: len(file) // 2])


def test_a_cut_file_that_was_closed_again_is_refused(waves):
    file = encoded(waves, "JPEG")
    with pytest.raises(UnprocessableError, match="stops before"):
        reduced().pixels(file[: len(file) // 2] + b"\xff\xd9")


def test_small_photos_other_formats_and_large_inputs_are_decoded_in_full(waves):
    small = waves.resize((1600, 1200))
    assert reduced().picture(encoded(small, "JPEG")).size == small.size
    assert reduced().picture(encoded(waves)).size == waves.size
    large = Preprocessing(224, 224, reduced_decoding=True)
    assert large.picture(encoded(waves, "JPEG")).size == waves.size


def test_a_bundle_may_reduce_smaller_photos_and_keep_less_detail(waves):
    file = encoded(waves.resize((1280, 720)), "JPEG", quality=95)
    full = Preprocessing(224, 224)
    reading = replace(full, reduced_decoding=True, unreduced_pixels=0, oversampling=1.4)
    assert reading.picture(file).size == (640, 360)
    assert np.abs(reading.pixels(file) - full.pixels(file).astype(int)).mean() < 0.7
    small = encoded(waves.resize((500, 375)), "JPEG")
    assert np.array_equal(reading.pixels(small), full.pixels(small))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_reduced_jpeg_is_charged_for_what_its_decoder_holds(progressive):
    file = encoded(Image.new("RGB", (4000, 3000), "teal"), "JPEG", progressive=progressive)
    whole = Preprocessing(32, 32).decoding_memory(EncodedImage(file))
    reduced = Preprocessing(32, 32, reduced_decoding=True).decoding_memory(EncodedImage(file))
    coefficients = 6 * 4000 * 3000 if progressive else 0
    assert whole == 12 * 4000 * 3000
    assert reduced == 12 * 500 * 375 + 2 * len(file) + coefficients
