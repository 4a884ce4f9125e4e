import numpy as np

from keras_ese.imaging.grid import draw_image_grid


def make_image(value, height=20, width=30):
    return np.full((height, width, 3), value, np.uint8)


def test_draw_image_grid_arranges_images_in_row_major_order_without_resizing():
    images = [make_image(10), make_image(20, height=5, width=8), make_image(30)]
    pixels = np.asarray(draw_image_grid(images, column_count=2))[..., 0]
    first, second, third = (np.argwhere(pixels == value) for value in (10, 20, 30))
    assert (len(first), len(second), len(third)) == (600, 40, 600)
    assert second[0, 0] == first[0, 0] and second[0, 1] > first[-1, 1]
    assert third[0, 1] == first[0, 1] and third[0, 0] > first[-1, 0]


def test_draw_image_grid_long_caption_is_cropped_to_its_cell():
    pixels = np.asarray(draw_image_grid([make_image(255)] * 2, 2, captions=["W" * 50, ""]))
    rows, columns = np.nonzero(pixels[..., 0] < 255)
    assert rows.min() >= 20
    assert columns.max() < pixels.shape[1] / 2


def test_draw_image_grid_without_images_draws_title():
    assert np.asarray(draw_image_grid([], 3, title="No matches")).min() < 128


def test_draw_image_grid_accented_letters_have_distinct_glyphs():
    first, second = (draw_image_grid([make_image(0)], 1, [caption]) for caption in "éü")
    assert first.tobytes() != second.tobytes()
