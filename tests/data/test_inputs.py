import numpy as np
import pytest
from PIL import Image
from skimage import data

from keras_ese.data.inputs import find_inputs


def make_photo(kind):
    pixels = data.astronaut()[::2, ::2].copy()
    if kind == "white_background":
        return np.pad(pixels, [(200, 200), (200, 200), (0, 0)], constant_values=255)
    if kind == "dark_field":
        return np.pad(pixels[:60, :60, 0], 150)
    return pixels


def make_mask(kind):
    y, x = np.mgrid[:256, :256]
    is_inside = (x % 32 - 16) ** 2 + (y % 32 - 16) ** 2 < 80
    ids = is_inside * (1 + x // 32 + y // 32 * 8)
    match kind:
        case "binary":
            return np.uint8(is_inside * 255)
        case "empty":
            return np.zeros((256, 256), np.uint8)
        case "color":
            return np.uint8(ids[..., None] * [37, 91, 53] % 256)
    return np.uint16(ids)


def list_input_names(directory):
    return sorted(path.name for path in find_inputs([directory]))


@pytest.mark.parametrize("kind", ["natural", "white_background", "dark_field"])
@pytest.mark.parametrize("name", ["face_mask.jpg", "face_mask.png", "bottle_label.jpg"])
def test_find_inputs_keeps_photo_named_like_mask(tmp_path, name, kind):
    for filename in ("face.jpg", name):
        Image.fromarray(make_photo(kind)).save(tmp_path / filename)
    assert list_input_names(tmp_path) == sorted(["face.jpg", name])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("face_mask.png", "binary"),
        ("face_mask.jpg", "binary"),
        ("face_mask.png", "empty"),
        ("face_mask.jpg", "empty"),
        ("face_mask.png", "color"),
        ("face_label.tif", "ids"),
    ],
)
def test_find_inputs_skips_mask_beside_its_image(tmp_path, name, kind):
    Image.fromarray(make_photo("natural")).save(tmp_path / "face.jpg")
    Image.fromarray(make_mask(kind)).save(tmp_path / name)
    assert list_input_names(tmp_path) == ["face.jpg"]


def test_find_inputs_keeps_unreadable_file_named_like_mask(tmp_path):
    Image.fromarray(make_photo("natural")).save(tmp_path / "face.jpg")
    (tmp_path / "face_mask.png").write_text("not an image")
    assert list_input_names(tmp_path) == ["face.jpg", "face_mask.png"]
