"""Measure how counts and areas change when something that is not tissue is added to an image.

python benchmarks/robustness.py MODEL DATA/nuclei --split train --images 60
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Iterator

import cv2
import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from scipy.spatial import KDTree

import keras_ese as ese

MARGIN = 128
# Each perturbation maps an 8-bit image to an image whose origin is unchanged.
type Perturbation = Callable[[np.ndarray], np.ndarray]


def add_scale_bar(image: np.ndarray) -> np.ndarray:
    """Draw a white bar in the bottom right corner."""
    image = image.copy()
    image[-16:-10, -90:-10] = 255
    return image


def add_captioned_scale_bar(image: np.ndarray) -> np.ndarray:
    """Draw a white bar below antialiased text, in a font that training does not use."""
    canvas = Image.fromarray(add_scale_bar(image)[..., 0])
    position = (canvas.width - 50, canvas.height - 20)
    ImageDraw.Draw(canvas).text(position, "20 um", 255, anchor="ms", font_size=16)
    return np.asarray(canvas)[..., None]


def saturate_column(image: np.ndarray) -> np.ndarray:
    """Set the middle column to the maximum."""
    image = image.copy()
    image[:, image.shape[1] // 8 * 4] = 255
    return image


def add_dust(image: np.ndarray) -> np.ndarray:
    """Add a blurred speck, 5 times as bright as the image's maximum, at the darkest location."""
    darkness = cv2.blur(image[..., 0].astype(np.float32), (41, 41))[20:-20, 20:-20]
    center = np.add(np.unravel_index(darkness.argmin(), darkness.shape), 20)
    distances = np.hypot(*(np.indices(image.shape[:2]) - center[:, None, None]))
    speck = ((7 - distances) / 2).clip(0, 1) * 5 * int(image.max())
    return (image + speck[..., None]).astype(np.uint16)


def add_zero_margin(image: np.ndarray) -> np.ndarray:
    """Pad a 16-bit copy that has a camera offset with zeros."""
    return np.pad(image + np.uint16(200), [(0, MARGIN), (0, MARGIN), (0, 0)])


PERTURBATIONS: dict[str, Perturbation] = {
    "scale_bar": add_scale_bar,
    "captioned_scale_bar": add_captioned_scale_bar,
    "saturated_column": saturate_column,
    "dust": add_dust,
    "zero_margin": add_zero_margin,
}


def isolate_object(image: np.ndarray, masks: np.ndarray, size: int) -> np.ndarray:
    """Put the object of median area in a `size` x `size` field of the image's background pixels."""
    mask = masks[np.argsort(masks.sum(axis=(1, 2)))[len(masks) // 2]]
    background = image[~masks.any(axis=0)]
    background = background[background[:, 0] <= np.percentile(background[:, 0], 75)]
    field = np.random.default_rng(0).choice(background, (1024, 1024))[:size, :size]
    rows, columns = np.nonzero(mask)
    field[rows - rows.min() + 16, columns - columns.min() + 16] = image[rows, columns]
    return field


def generate_pairs(sample: ese.data.Sample) -> Iterator[tuple[str, np.ndarray | None, np.ndarray]]:
    """Yield each case's name, reference image (`None` for the sample's own) and test image."""
    image = sample.image()
    for name, perturb in PERTURBATIONS.items():
        yield name, None, perturb(image)
    masks = coco_mask.decode(sample.rles()).transpose(2, 0, 1).astype(bool)
    yield "nearly_empty", isolate_object(image, masks, 128), isolate_object(image, masks, 768)


def compute_area_change(reference: ese.Instances, instances: ese.Instances) -> float:
    """Compute the median relative change in area of the reference's objects."""
    if not (len(reference) and len(instances)):
        return float(len(reference) > 0)
    nearest_indices = KDTree(instances.centers).query(reference.centers)[1]
    return abs(float(np.median(instances.areas[nearest_indices] / reference.areas)) - 1)


def generate_empty_jpegs() -> Iterator[bytes]:
    """Yield dark fields of noise, at several brightnesses and JPEG qualities."""
    rng = np.random.default_rng(0)
    for mean, deviation in [(1, 1), (3, 1), (5, 2), (10, 1.5), (10, 3), (20, 5)]:
        for quality in (30, 50, 75, 90):
            pixels = rng.normal(mean, deviation, (384, 384)).round().clip(0).astype(np.uint8)
            yield cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def measure_robustness(model: ese.Segmenter, samples: list[ese.data.Sample]) -> dict[str, object]:
    """Summarize the change in count and area for each case."""
    rows = defaultdict(list)
    for sample in samples:
        original = model.segment(sample.image())
        for name, reference_image, image in generate_pairs(sample):
            reference = original if reference_image is None else model.segment(reference_image)
            instances = model.segment(image)
            rows[name].append(
                (len(reference), len(instances), compute_area_change(reference, instances))
            )
    report: dict[str, object] = {}
    for name, values in rows.items():
        before, after, area_changes = np.array(values).T
        report[name] = {
            "total_counts": [int(before.sum()), int(after.sum())],
            "images_with_count_within_2%": int((abs(after - before) <= 0.02 * before).sum()),
            "images_with_area_within_5%": int((area_changes <= 0.05).sum()),
        }
    report["empty_jpeg_counts"] = [len(model.segment(data)) for data in generate_empty_jpegs()]
    return report


def main() -> None:
    """Print the report as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--split", default="train")
    parser.add_argument("--images", type=int, default=60)
    arguments = parser.parse_args()
    dataset = ese.Dataset.load(arguments.data, arguments.split)
    indices = np.linspace(0, len(dataset) - 1, arguments.images).astype(int).tolist()
    report = measure_robustness(ese.load(arguments.model), [dataset[index] for index in indices])
    print(json.dumps(report))


if __name__ == "__main__":
    main()
