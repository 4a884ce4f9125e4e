"""An in-memory cache of training images and their outlines, resized to the network's scale."""

from typing import NamedTuple

import cv2
import numpy as np

from keras_ese.data import Dataset, Sample
from keras_ese.inference.channel_selection import read_sample_input
from keras_ese.inference.model_info import InputScaling
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.pieces import merge_pieces

# Once the cache holds this many bytes, the remaining images are decoded on every access.
_MAX_CACHE_BYTES = 2 << 30


class ResizedSample(NamedTuple):
    """An image and its annotations, in network pixels.

    Attributes:
        pixels: Array of shape `(height, width, channels)`, in the dtype of the image file.
        levels: The intensities that normalization maps to 0 and 1, from `measure_levels`.
        outlines: One polygon per instance.
        boxes: Array of shape `(instance_count, 4)`, as `(left, top, right, bottom)`.
        labels: The model's label for each instance, of shape `(instance_count,)`.
        crowd_regions: The polygons of the regions that the loss ignores.
    """

    pixels: np.ndarray
    levels: np.ndarray
    outlines: Polygons
    boxes: np.ndarray
    labels: np.ndarray
    crowd_regions: Polygons


class SampleCache:
    """The `ResizedSample` of each image in a dataset, loaded on first access.

    Args:
        dataset: The training images.
        label_map: The model's label for each class of `dataset`.
        scaling: The input preprocessing of the model.
        pieces: The `merge_pieces` mode for instances that consist of several polygons.

    Attributes:
        image_sizes: The `(width, height)` of each resized image, of shape `(image_count, 2)`.
    """

    def __init__(
        self, dataset: Dataset, label_map: np.ndarray, scaling: InputScaling, pieces: str
    ) -> None:
        self._dataset = dataset
        self._label_map = label_map
        self._scaling = scaling
        self._pieces = pieces
        self._cached_samples: dict[int, ResizedSample] = {}
        self._cached_bytes = 0
        self.image_sizes = np.array([self._compute_resized_size(sample) for sample in dataset])

    def __getitem__(self, index: int) -> ResizedSample:
        sample = self._cached_samples.get(index)
        if sample is None:
            sample = self._load_sample(self._dataset[index])
            if self._cached_bytes < _MAX_CACHE_BYTES:
                self._cached_samples[index] = sample
                self._cached_bytes += sample.pixels.nbytes + sample.outlines.points.nbytes
        return sample

    def _compute_resized_size(self, sample: Sample) -> tuple[int, int]:
        factor = self._scaling.compute_resize_factor(sample.height, sample.width)
        return max(1, int(sample.width * factor + 0.5)), max(1, int(sample.height * factor + 0.5))

    def _load_sample(self, sample: Sample) -> ResizedSample:
        pixels = read_sample_input(self._scaling, sample).pixels
        levels = self._scaling.measure_levels(pixels)
        width, height = self._compute_resized_size(sample)
        if (height, width) != pixels.shape[:2]:
            # Bilinear without antialiasing, so that training has the inference graph's aliasing.
            pixels = cv2.resize(pixels, (width, height)).reshape(height, width, -1)
        outlines, labels, crowd_regions = [], [], []
        annotations = zip(sample.pieces(), sample.labels, sample.crowd, strict=True)
        for pieces, label, is_crowd in annotations:
            if is_crowd:
                crowd_regions += pieces
                continue
            merged = merge_pieces([_chamfer_pixel_corners(piece) for piece in pieces], self._pieces)
            outlines += merged
            labels += [label] * len(merged)
        resize_transform = np.array([[width / sample.width, 0, 0], [0, height / sample.height, 0]])
        polygons = Polygons.from_arrays(outlines).transform(resize_transform)
        return ResizedSample(
            pixels=pixels,
            levels=levels,
            outlines=polygons,
            boxes=polygons.compute_boxes(),
            labels=self._label_map[np.array(labels, int)],
            crowd_regions=Polygons.from_arrays(crowd_regions).transform(resize_transform),
        )


def _chamfer_pixel_corners(outline: np.ndarray) -> np.ndarray:
    """Cut half a pixel off each corner of an outline that follows pixel edges; keep any other."""
    edges = np.roll(outline, -1, axis=0) - outline
    has_diagonal_edge = (edges[:, 0] * edges[:, 1]).any()
    if has_diagonal_edge or (outline % 1).any():
        return outline
    # The result covers the same pixel centers, but diagonal boundaries are no longer jagged.
    half_steps = np.sign(edges) / 2
    return np.stack([outline + half_steps, outline + edges - half_steps], axis=1).reshape(-1, 2)
