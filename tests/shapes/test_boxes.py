import numpy as np
import pytest

from keras_ese.shapes.boxes import is_on_border

IMAGE_SIZE = (20, 30)


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([1, 1, 29, 19], False),
        ([0.5, 1, 29, 19], True),
        ([1, 0.5, 29, 19], True),
        ([1, 1, 29.5, 19], True),
        ([1, 1, 29, 19.5], True),
        ([-5, 5, 10, 10], True),
    ],
)
def test_is_on_border_flags_boxes_within_one_pixel_of_any_side(box, expected):
    assert is_on_border(np.array([box]), IMAGE_SIZE).tolist() == [expected]


def test_is_on_border_without_boxes_returns_empty_array():
    assert is_on_border(np.empty((0, 4)), IMAGE_SIZE).shape == (0,)
