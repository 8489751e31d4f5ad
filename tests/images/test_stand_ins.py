from itertools import islice

import numpy as np
import pytest

from demur.images.stand_ins import self_test_images, stand_ins

SHAPES = [(28, 28, 1), (32, 32, 3), (20, 44, 3), (4, 6, 1), (230, 40, 1)]
EVERY_KIND = 14


def familiar(shape):
    return list(np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8))


def first(pictures):
    return np.array(list(islice(pictures, EVERY_KIND)))


@pytest.mark.parametrize("tiny", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_stand_ins_have_the_familiar_shape_and_are_always_the_same(shape, tiny):
    pictures = first(stand_ins(familiar(shape), tiny))
    assert pictures.shape == (EVERY_KIND, *shape)
    assert pictures.dtype == np.uint8
    assert len(np.unique(pictures, axis=0)) == EVERY_KIND
    assert np.array_equal(pictures, first(stand_ins(familiar(shape), tiny)))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_self_test_images_have_the_shape_asked_for_and_are_always_the_same(shape):
    pictures = first(self_test_images(shape))
    assert pictures.shape == (EVERY_KIND, *shape)
    assert pictures.dtype == np.uint8
    assert np.array_equal(pictures, first(self_test_images(shape)))


def test_marks_are_in_the_ink_and_on_the_paper_of_the_familiar_images():
    page = np.full((28, 28, 3), (250, 240, 200), np.uint8)
    page[6:22, 12:16] = (20, 30, 160)
    for mark in islice(stand_ins([page], tiny=True), 3):
        colours = mark.reshape(-1, 3).tolist()
        assert max(colours) == colours[0] == [250, 240, 200]
        assert min(colours) == [20, 30, 160]


def test_a_blank_familiar_image_can_be_a_template():
    pictures = first(stand_ins([np.zeros((28, 28, 1), np.uint8)], tiny=True))
    assert pictures.shape == (EVERY_KIND, 28, 28, 1)
