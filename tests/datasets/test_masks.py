import re

import pytest

from demur.datasets.selection import Selection
from demur.datasets.sets import open_set
from demur.errors import DataError
from demur.system.spelling import command_line_spelling
from tests.datasets.small_sets import touch


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("{}/x.jpg", "{}/x.png"),
        ("{}/x.png", "{}/x_mask.png"),
        ("{}/x.png", "{}/x_mask_1.png"),
        ("{}/x.jpg", "{}/mask-x.png"),
        ("{}/x.png", "{}/masks/x.png"),
        ("{}/images/x.png", "{}/masks/x.png"),
        ("images/{}/x.jpg", "Masks/{}/x.png"),
    ],
)
def test_masks_are_refused_with_an_exclude_that_works(tmp_path, photo, mask):
    touch(tmp_path, *(name.format(label) for name in (photo, mask) for label in ("bad", "ok")))
    with (
        command_line_spelling(),
        pytest.raises(DataError, match="2 files that look like masks") as refusal,
    ):
        open_set(tmp_path)
    globs = re.findall(r"--exclude '?([^' ]+?)'?\.? ", str(refusal.value))
    found = [(e.source, e.label) for e in open_set(tmp_path, Selection(globs))]
    assert found == [(tmp_path / photo.format(label), label) for label in ("bad", "ok")]


def test_downloads_that_share_a_name_are_not_masks(tmp_path):
    touch(tmp_path, "1.jpg", "2.jpg", "3.jpg", "1.png", "man_mask.png")
    assert len(open_set(tmp_path)) == 5


def test_python_callers_get_the_exclude_as_a_keyword(tmp_path):
    touch(tmp_path, "x.png", "x_mask.png", "y.png", "gt-y.png")
    with pytest.raises(DataError, match=re.escape("exclude=['*_mask.png', 'gt-*.png']")):
        open_set(tmp_path)
