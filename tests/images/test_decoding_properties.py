import warnings

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from demur.errors import DemurError
from demur.images.preprocessing import Preprocessing
from tests.files import encoded, handmade_png, lossless_forms

GREY = np.random.default_rng(0).integers(0, 256, (24, 32), np.uint8)
FILES = lossless_forms(GREY) | {
    "JPEG": encoded(GREY, "JPEG"),
    "JPEG progressive": encoded(Image.fromarray(GREY).convert("RGB"), "JPEG", progressive=True),
}
files = st.sampled_from(sorted(FILES)).map(FILES.get)
INPUT = Preprocessing(24, 32)


def pixels_or_refusal(file):
    try:
        # Pillow remarks on damaged metadata, which must not count as a failure here.
        with warnings.catch_warnings(action="ignore"):
            return INPUT.pixels(file)
    except DemurError as error:
        assert 400 <= error.status < 500
        return None


@settings(max_examples=1000)
@given(files, st.floats(0, 1))
def test_a_cut_off_file_is_refused_or_whole(file, share):
    found = pixels_or_refusal(file[: int(share * len(file))])
    assert found is None or (found == INPUT.pixels(file)).all()


@settings(max_examples=1500)
@given(files, st.dictionaries(st.integers(0, 400), st.integers(0, 255), min_size=1, max_size=6))
def test_a_corrupt_file_is_refused_or_read(file, changes):
    corrupt = bytearray(file)
    for place, value in changes.items():
        corrupt[place % len(file)] = value
    found = pixels_or_refusal(bytes(corrupt))
    assert found is None or found.shape == INPUT.shape


@given(
    arrays(np.uint16, array_shapes(min_dims=2, max_dims=2, max_side=19)),
    st.sampled_from([1, 2, 4, 8, 16]),
    st.booleans(),
)
def test_any_grey_png_is_scaled_to_the_full_range(deep, depth, interlaced):
    levels = deep >> (16 - depth)
    found = np.asarray(INPUT.picture(handmade_png(levels, depth, interlaced)))
    assert np.abs(found - levels / (2**depth - 1) * 255).max() <= 0.5


@given(arrays(np.uint8, (5, 7, 4)), st.integers(0, 255))
def test_transparency_is_a_weighted_mean_with_the_background(pixels, background):
    opacity = pixels[..., 3:] / 255
    found = Preprocessing(5, 7, background=background).pixels(encoded(pixels))
    assert np.abs(found - (opacity * pixels[..., :3] + (1 - opacity) * background)).max() <= 1
