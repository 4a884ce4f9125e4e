import cv2
import numpy as np
import pytest

from keras_ese.data import Dataset
from keras_ese.errors import DataError

IDS = np.zeros((30, 40), np.uint8)
IDS[2:10, 2:10], IDS[2:10, 10:18], IDS[2:10, 28:36], IDS[18:26, 2:10] = 1, 2, 3, 4
IDS[18:26, 20:28] = 5


@pytest.fixture
def load_areas(write_file, tmp_path, describe_instances):
    def load_areas(*masks):
        for index, mask in enumerate(masks):
            write_file(f"images/{index}.png", np.zeros(mask.shape[:2], np.uint8))
            write_file(f"masks/{index}.png", mask)
        dataset = Dataset.load(tmp_path)
        assert not dataset.faults
        return [
            sorted(row[-1] for row in describe_instances(dataset, index))
            for index in range(len(masks))
        ]

    return load_areas


@pytest.mark.parametrize(("foreground", "stray_value"), [(255, 1), (255, 254), (1, 2)])
@pytest.mark.parametrize("position", [(5, 5), (29, 39)])
def test_load_binary_masks_with_stray_pixel_keeps_objects(
    load_areas, foreground, stray_value, position
):
    mask = (IDS > 0) * np.uint8(foreground)
    corrupt_mask = mask.copy()
    corrupt_mask[position] = stray_value
    assert load_areas(mask, corrupt_mask) == [[64, 64, 64, 128]] * 2


def test_load_color_codes_gives_one_instance_per_component(load_areas):
    colors = np.uint8([[0, 0, 0], [1, 0, 0], [2, 0, 0]])
    assert load_areas(colors[np.array([0, 1, 2, 1, 1, 2])[IDS]]) == [[64] * 5]


def test_load_occluded_instance_keeps_its_pieces_together(load_areas):
    assert load_areas(np.uint8([0, 1, 2, 1, 0, 0])[IDS]) == [[64, 128]]


def test_load_interpolated_colors_gives_original_objects(load_areas):
    colors = np.uint8([[0, 0, 0], [250, 0, 0], [0, 250, 0], [0, 0, 99], [9, 200, 200], [90] * 3])
    (areas,) = load_areas(cv2.resize(colors[IDS], None, fx=2.5, fy=2.5))
    assert areas == pytest.approx([400] * 5, rel=0.1)
    pixels = colors[IDS]
    pixels[28, 38] = 200
    with pytest.raises(DataError, match="nearest-neighbour"):
        load_areas(cv2.resize(pixels, None, fx=2.5, fy=2.5))


def test_load_cellpose_flows_are_not_images(write_file, tmp_path):
    for name in ("a.tif", "a_masks.tif", "a_flows.tif"):
        write_file(name, IDS)
    dataset = Dataset.load(tmp_path)
    assert [len(sample.labels) for sample in dataset] == [5] and not dataset.faults
