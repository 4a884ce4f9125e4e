import numpy as np
from PIL import Image

from keras_ese.imaging.figures import save_titled_images


def test_save_titled_images_resizes_images_to_common_size(tmp_path):
    small_image = np.full((10, 10, 3), (255, 0, 0), np.uint8)
    large_image = Image.new("RGB", (900, 900), (0, 0, 255))
    save_titled_images([("small", small_image), ("large", large_image)], tmp_path / "grid.png")
    pixels = np.asarray(Image.open(tmp_path / "grid.png"))
    red_count = (pixels == (255, 0, 0)).all(axis=-1).sum()
    blue_count = (pixels == (0, 0, 255)).all(axis=-1).sum()
    assert red_count == blue_count > 10 * 10
