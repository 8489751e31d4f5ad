import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from demur.errors import DemurError, UnprocessableError
from demur.images.preprocessing import Preprocessing
from tests.files import encoded, handmade_png, lossless_forms, png_chunk, png_claiming

COLOUR = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
GREY = np.ascontiguousarray(COLOUR[..., 0])
FORMS = lossless_forms(GREY)
PHOTO = np.asarray(Image.fromarray(COLOUR).resize((160, 120)))
JPEG = encoded(PHOTO, "JPEG")


def with_repeated_scans(file):
    return file[:-2] + file[file.rindex(b"\xff\xda") : -2] * 200 + file[-2:]


def seen(source, background=255):
    return np.asarray(Preprocessing(1, 1, background=background).picture(source))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "WEBP"])
def test_lossless_formats_give_the_same_colours(kind):
    assert (seen(encoded(COLOUR, kind, lossless=True)) == COLOUR).all()


@pytest.mark.parametrize("form", FORMS)
def test_every_lossless_form_gives_the_same_picture(form):
    assert (np.atleast_3d(seen(FORMS[form])) == GREY[..., None]).all()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_kinds_of_jpeg(mode, options):
    for level in (60, 128):  # The second is what libjpeg fills missing parts with.
        file = encoded(Image.new("L", (40, 40), level).convert(mode), "JPEG", **options)
        for stored in (file, file + bytes(4096), file + b"\xff\xd8 a trailer \xff\xda"):
            assert np.abs(seen(stored).astype(int) - level).max() <= 1


def test_a_stereo_photo_gives_its_first_view():
    first, second = (Image.new("RGB", (16, 16), (level,) * 3) for level in (128, 10))
    assert (seen(encoded(first, "MPO", save_all=True, append_images=[second])) == 128).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF", "HEIF"])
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


@pytest.mark.parametrize(("depth", "channels"), [(1, 1), (2, 1), (4, 1), (8, 3), (16, 1), (16, 3)])
def test_a_transparent_colour_at_any_depth(depth, channels):
    key = {1: 1, 16: 0x1234}.get(depth, 2)
    levels = np.dstack([np.array([[key, 0]])] * channels)
    file = handmade_png(levels, depth, extra=png_chunk(b"tRNS", key.to_bytes(2) * channels))
    assert np.atleast_3d(seen(file, background=77))[0, :, 0].tolist() == [77, 0]


def test_twelve_bits_are_rescaled():
    # Three bytes hold black and white, and a fourth pads the row to what Pillow wrote.
    file = encoded(np.frombuffer(b"\x00\x0f\xff\x00", "<u2")[None], "TIFF")
    bits = struct.pack("<HHI", 258, 3, 1)
    assert seen(file.replace(bits + b"\x10", bits + b"\x0c")).tolist() == [[0, 255]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF", "HEIF"])
def test_a_profile_is_applied_whatever_its_name(kind):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_is_blue = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    flat = Image.new("RGB", (16, 16), (200, 90, 30))
    file = encoded(flat, kind, icc_profile=red_is_blue, lossless=True)
    assert np.abs(seen(file) - np.array([30, 90, 200])).max() < 4


@pytest.mark.parametrize(
    "chunk",
    [
        png_chunk(b"zTXt", b"History\0\0" + zlib.compress(bytes(3_000_000))),
        png_chunk(b"tEXt", b"Comment\0edited by hand", checksum=1),
        png_chunk(b"iCCP", b"name\0\0junk", checksum=1),
        png_chunk(b"pHYs", b"short"),
    ],
    ids=["long", "corrupt text", "corrupt profile", "short"],
)
@pytest.mark.parametrize("place", [33, -12])
def test_a_bad_png_comment_is_passed_over(chunk, place):
    file = encoded(COLOUR)
    assert (seen(file[:place] + chunk + file[place:]) == COLOUR).all()


def test_comments_do_not_pass_for_transparency_or_orientation():
    xmp = png_chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0tiff:Orientation="6"')
    file = handmade_png(COLOUR, 8, extra=xmp + png_chunk(b"tEXt", b"transparency\0none"))
    assert (seen(file) == COLOUR).all()


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
def test_tiffs_from_scientific_software(compression, byteorder):
    def written(*pages, **options):
        with tifffile.TiffWriter(file := io.BytesIO(), byteorder=byteorder) as writer:
            for page in pages:
                reduced = page is not pages[-1]
                writer.write(page, compression=compression, subfiletype=int(reduced), **options)
        return file.getvalue()

    planes = COLOUR.transpose(2, 0, 1).astype(np.uint16) * 257
    assert (seen(written(planes, photometric="rgb", planarconfig="separate")) == COLOUR).all()
    assert (seen(written(GREY / np.float32(255))) == GREY).all()
    assert (seen(written(GREY.astype(np.int32) * 257)) == GREY).all()
    assert (seen(written(GREY[::2, ::2], GREY)) == GREY).all()
    with pytest.raises(DemurError, match="signed"):
        seen(written(GREY.view(np.int8)))


def test_a_pillow_image_is_left_as_it_was():
    image = Image.new("RGBA", (2, 2), (1, 2, 3, 0))
    assert (seen(image) == 255).all()
    assert image.getpixel((0, 0)) == (1, 2, 3, 0)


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
        (encoded(COLOUR, "HEIF")[:100], "damaged_image"),
        (JPEG[:2000] + b"\xff\xd9", "damaged_image"),
        (JPEG[:2000].ljust(20_000, b"\0"), "damaged_image"),
        (with_repeated_scans(encoded(PHOTO, "JPEG", progressive=True)), "damaged_image"),
        (encoded(PHOTO)[:9000].ljust(90_000, b"\0"), "damaged_image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not_an_image"),
        (png_claiming(1, 70_000), "too_many_pixels"),
        (encoded(GREY.astype(np.int32), "TIFF"), "ambiguous_levels"),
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


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_half_a_file_is_refused_though_the_caller_told_pillow_to_accept_it(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    file = encoded(PHOTO, kind)
    with pytest.raises(DemurError, match="cut off"):
        seen(file[: len(file) // 2])
    assert seen(file).shape == PHOTO.shape
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


def test_the_callers_other_threads_may_read_half_a_file_meanwhile(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    half = JPEG[: len(JPEG) // 2]
    shapes = []

    def read_leniently():
        with pytest.raises(DemurError, match="cut off"):
            seen(half)
        return np.asarray(Image.open(io.BytesIO(half))).shape

    class Interrupted(io.BytesIO):
        past_the_header = False

        def read(self, size=-1):
            if self.past_the_header:
                with ThreadPoolExecutor(1) as pool:
                    shapes.append(pool.submit(read_leniently).result())
            return super().read(size)

    file = Interrupted(half)
    image = Image.open(file)
    file.past_the_header = True
    with pytest.raises(DemurError, match="cut off"):
        seen(image)
    assert set(shapes) == {PHOTO.shape}
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


def test_a_png_that_has_lost_its_palette_is_refused():
    file = encoded(Image.new("RGB", (8, 8), "teal").quantize())
    with pytest.raises(UnprocessableError, match="palette is missing"):
        Preprocessing(8, 8).pixels(file.replace(b"PLTE", b"pLTE"))
