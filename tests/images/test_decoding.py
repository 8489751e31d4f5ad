import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from demur.errors import DemurError
from demur.images.preprocessing import Preprocessing
from tests.files import encoded

COLOUR = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
GREY = np.ascontiguousarray(COLOUR[..., 0])


def seen(source, background=255):
    return np.asarray(Preprocessing(1, 1, background=background).picture(source))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "WEBP"])
def test_lossless_formats_give_the_same_pixels(kind):
    assert (seen(encoded(COLOUR, kind, lossless=True)) == COLOUR).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(kind, orientation):
    ramp = np.add.outer(np.arange(24) * 7, np.arange(32) * 2).astype(np.uint8)
    stored = Image.fromarray(ramp).convert("RGB")
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    upright = np.asarray(ImageOps.exif_transpose(stored), int)
    found = seen(encoded(stored, kind, exif=stored.getexif().tobytes()))
    assert np.abs(found - upright).mean() < 3


def test_broken_metadata_does_not_reject_good_pixels():
    file = encoded(COLOUR, exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")
    assert (seen(file) == COLOUR).all()


@pytest.mark.parametrize("background", [0, 255])
@pytest.mark.parametrize("pixels", [COLOUR, GREY])
def test_colours_under_transparency_stay_hidden(pixels, background):
    opacity = np.zeros_like(GREY)
    opacity[:6] = 255
    found = seen(encoded(np.dstack([pixels, opacity])), background)
    assert (found[:6] == pixels[:6]).all()
    assert (found[6:] == background).all()


def test_a_transparent_palette_entry_shows_the_background():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 200, 10, 10])
    assert (seen(encoded(image, transparency=1)) == 255).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_agree_with_eight(kind):
    assert (seen(encoded(GREY.astype(np.uint16) * 257, kind)) == GREY).all()


def test_cmyk_is_read_as_colour():
    flat = Image.new("RGB", (16, 16), (200, 30, 90))
    assert np.abs(seen(encoded(flat.convert("CMYK"), "JPEG")) - np.asarray(flat, int)).max() < 4


@pytest.mark.parametrize(
    ("file", "code"),
    [
        (b"", "empty_image"),
        (b"<html>Not found</html>", "not_an_image"),
        (encoded(COLOUR, "PPM"), "not_an_image"),
        (encoded(COLOUR, "JPEG")[:-60], "damaged_image"),
        (encoded(COLOUR)[:-100], "damaged_image"),
        (encoded(Image.new("1", (10_000, 8_500))), "too_many_pixels"),
        (encoded(Image.new("1", (20_000, 10_000))), "too_many_pixels"),
        (encoded(GREY.astype(np.float32), "TIFF"), "ambiguous_levels"),
        (GREY / 255, "not_an_image"),
        ("missing.png", "unreadable_file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(file, code):
    with pytest.raises(DemurError) as caught:
        seen(file)
    assert caught.value.code == code
