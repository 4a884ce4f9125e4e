"""LabelMe and YOLO outputs show the pixels that were segmented."""

import cv2
import numpy as np
import pytest

from keras_ese.data import Dataset
from keras_ese.shapes.masks import decode_rles

READ_LABELME_FILES = """
import io, numpy, PIL.Image
from labelme._label_file import read_label_file
results = []
for path in sys.argv[1:]:
    annotation = read_label_file(filename=path)
    pixels = numpy.array(PIL.Image.open(io.BytesIO(annotation.image_data)).convert("L"))
    results.append([pixels.tolist(), numpy.array(annotation.shapes[0]["points"]).tolist()])
print(json.dumps(results))
"""


def assert_outline_encloses_object(pixels, polygon, path, value):
    rows, columns = np.nonzero(pixels > 70)
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert [*polygon.min(axis=0), *polygon.max(axis=0)] == pytest.approx(expected, abs=0.01), path
    # An image with more than 8 bits is stretched to the full range.
    assert np.median(pixels[rows, columns]) in (value, 254, 255), path


def test_labelme_opens_segmented_pixels(predicted_images, run_tool_script):
    paths = [next(directory.glob("labelme/*.json")) for _, directory, _ in predicted_images]
    results = run_tool_script("labelme", READ_LABELME_FILES, *paths)
    for (path, _, value), (pixels, polygon) in zip(predicted_images, results, strict=True):
        assert_outline_encloses_object(np.array(pixels), np.array(polygon), path, value)


def test_opencv_reads_segmented_pixels_of_yolo_images(predicted_images):
    for path, directory, value in predicted_images:
        (image_path,) = directory.glob("yolo/images/*")
        assert image_path.suffix in (".png", ".jpg") and not image_path.is_symlink()
        pixels = cv2.imread(image_path)[..., 0]
        row = np.loadtxt(directory / "yolo/labels" / f"{image_path.stem}.txt")
        polygon = row[1:].reshape(-1, 2) * pixels.shape[::-1]
        assert_outline_encloses_object(pixels, polygon, path, value)


@pytest.mark.parametrize("subdirectory", ["labelme", "yolo"])
def test_outputs_of_pages_and_channels_load_as_dataset(predicted_images, subdirectory):
    for path, directory, _ in predicted_images:
        (sample,) = Dataset.load(directory / subdirectory)
        assert np.array_equal(decode_rles(sample.rles())[0], sample.image()[..., 0] > 70), path
