import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from keras_ese.pipelines.outlining.tracing import predict_outlines, select_crop


def make_box(*bounds):
    return shapely.get_coordinates(shapely.box(*bounds))[:4]


@pytest.mark.parametrize(("dtype", "foreground"), [(np.uint8, 255), (np.uint16, 900)])
def test_small_objects_in_large_gray_image_are_traced_in_one_crop(predictor, dtype, foreground):
    image = np.full((1500, 2000, 1), 20, dtype)
    rows, columns = np.ogrid[0.5:1500, 0.5:2000]
    centers = [(1960, 700), (1985, 705)]
    for x, y in centers:
        image[np.hypot(columns - x, rows - y) < 8] = foreground
    boxes = [make_box(x - 10, y - 10, x + 10, y + 10) for x, y in centers]
    outlines = predict_outlines(image, boxes, predictor.predict_logits)
    assert predictor.call_count == 1
    for (outline,), center in zip(outlines, centers, strict=True):
        assert np.hypot(*(outline - center).T) == pytest.approx(8, abs=0.6)


@given(st.integers(1, 9000), st.integers(1, 9000), st.lists(st.floats(0, 1), min_size=4))
def test_crop_contains_box(height, width, fractions):
    image_size = np.array([width, height])
    box_size = np.array(fractions[:2]) ** 3 * image_size
    origin = (image_size - box_size) * fractions[2:4]
    crop = np.array(select_crop(np.r_[origin, origin + box_size], height, width))
    assert (crop[:2] >= 0).all() and (crop[:2] <= origin).all()
    assert (crop[2:] <= image_size).all() and (crop[2:] >= origin + box_size - 1e-6).all()


@pytest.mark.parametrize("brightness", [0, 255])
@pytest.mark.parametrize(
    "box",
    [
        np.array([[30, 10], [50, 30], [40, 40], [20, 20]]),
        make_box(-10, 40, 20, 70),
        make_box(5, 5, 55, 5.1),
    ],
)
def test_uniform_logits_give_the_box_clipped_to_the_image(predictor, box, brightness):
    image = np.full((60, 60, 3), brightness, np.uint8)
    ((outline,),) = predict_outlines(image, [box], predictor.predict_logits)
    expected = shapely.Polygon(box) & shapely.box(0, 0, 60, 60)
    assert (shapely.Polygon(outline) ^ expected).area < 0.03 * expected.area
