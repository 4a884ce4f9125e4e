"""The offline experiments of the ESE-Seg and Eigencontours papers, which need no network.

An *encoding* is the name of a signature and a basis, such as `"radial chebyshev"`.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_ese.common.progress import ProgressWrapper
from keras_ese.data import Dataset
from keras_ese.errors import DataError
from keras_ese.evaluation.reconstruction import (
    MAX_EVALUATED_SHAPES,
    GroundTruthShape,
    compute_mask_ious,
    sample_ground_truth_shapes,
)
from keras_ese.shapes.bases import build_fourier_basis
from keras_ese.shapes.codec import Codec
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.signatures import compute_ray_directions, compute_signatures

# ESE-Seg studies the noise sensitivity and the distributions of this many coefficients.
SENSITIVITY_COEFFICIENT_COUNT = 8
FITTED_FOURIER = "radial fourier, fitted frequency"
SENSITIVITY_ENCODINGS = (
    "radial chebyshev",
    "radial polynomial",
    "radial fourier",
    FITTED_FOURIER,
    "radial eigen",
)

_ENCODINGS = (
    "radial chebyshev",
    "radial polynomial",
    "radial fourier",
    FITTED_FOURIER,
    "radial samples",
    "radial eigen",
    "box_radial chebyshev",
    "box_radial eigen",
    "outline samples",
    "outline chebyshev",
    "outline eigen",
)
_RAY_COUNT = 360
_POINT_COUNTS = (8, 12, 20, 40, 90, 180, 360)
_VALUES_PER_POINT = {"radial": 1, "box_radial": 1, "outline": 2}
_COEFFICIENT_COUNTS = (4, 8, 12, 20, 36, 64)
_NOISE_LEVELS = (0.0, 0.05, 0.1, 0.2, 0.4)
_CANDIDATE_FREQUENCIES = np.linspace(0.3, 1.5, 25)
_MAX_TRAIN_SHAPES = 10_000
_MIN_TEST_SHAPE_AREA = 16
# Noise can move a vertex arbitrarily far, and rasterization time grows with the perimeter.
_CLIP_MARGIN_PIXELS = 2000


class EncodedShapes(NamedTuple):
    """The test shapes in one encoding.

    Attributes:
        coefficients: `(shape_count, coefficient_count)` vectors.
        decode: A function from such an array to `(shape_count, points, 2)` outlines.
    """

    coefficients: np.ndarray
    decode: Callable[[np.ndarray], np.ndarray]


class CodecStudy:
    """A comparison of encodings by the mask IoU of their reconstructions.

    Args:
        train_outlines: The `(points, 2)` polygons on which data-dependent bases are fitted.
        test_shapes: The shapes that are reconstructed and compared with their masks.
    """

    def __init__(
        self, train_outlines: Sequence[np.ndarray], test_shapes: Sequence[GroundTruthShape]
    ) -> None:
        self._train_outlines = Polygons.from_arrays(train_outlines)
        self._test_shapes = test_shapes
        self._test_outlines = Polygons.from_arrays([shape.outline for shape in test_shapes])

    @classmethod
    def from_path(cls, path: Path) -> CodecStudy:
        """Sample shapes from a dataset's `train` and `val` splits, or else from two halves of it.

        Raises:
            DataError: If the dataset cannot be loaded, or if either part has no usable shape.
        """
        train = Dataset.load(path, keep_missing=True)
        if {"train", "val"} <= set(Dataset.splits(path)):
            test = Dataset.load(path, "val", keep_missing=True)
        elif len(train) > 1:
            train, test = train.split(0.5)
        else:
            test = train
        train_shapes = sample_ground_truth_shapes(train, _MAX_TRAIN_SHAPES)
        test_shapes = sample_ground_truth_shapes(test, MAX_EVALUATED_SHAPES, _MIN_TEST_SHAPE_AREA)
        if not train_shapes or not test_shapes:
            raise DataError(
                f"{path} has too few objects for a study: {len(train_shapes)} to fit on, and "
                f"{len(test_shapes)} of {_MIN_TEST_SHAPE_AREA} pixels or more to evaluate on."
            )
        return cls([shape.outline for shape in train_shapes], test_shapes)

    def fit_codec(self, encoding: str, coefficient_count: int) -> Codec:
        """Fit the codec of a linear encoding on the training outlines."""
        signature, basis = encoding.split()
        return Codec.fit(
            self._train_outlines,
            basis,
            coefficient_count,
            signature=signature,
            num_points=None if basis == "samples" else _RAY_COUNT,
        )

    def encode_shapes(self, encoding: str, coefficient_count: int) -> EncodedShapes:
        """Encode each test shape as a vector of `coefficient_count` numbers."""
        if encoding == FITTED_FOURIER:
            return self._encode_with_fitted_frequency(coefficient_count)
        return self._encode_with_codec(self.fit_codec(encoding, coefficient_count))

    def compute_mean_iou(self, encoded: EncodedShapes) -> float:
        """Decode the test shapes and return their mean mask IoU, rounded to four decimals."""
        outlines = encoded.decode(encoded.coefficients).clip(
            -_CLIP_MARGIN_PIXELS, _CLIP_MARGIN_PIXELS + self._test_outlines.points.max()
        )
        return round(float(compute_mask_ious(self._test_shapes, list(outlines)).mean()), 4)

    def compute_report(self, progress: ProgressWrapper = iter) -> dict[str, Any]:
        """Run every experiment. `progress` is applied to the list of encodings.

        Returns:
            The number of test shapes, the mean IoU of their bounding boxes, and tables of mean IoU
            by point count, coefficient count and noise level (figures 5, 6 and 7 of ESE-Seg).
        """
        iou_by_coefficients = {
            encoding: {
                count: self.compute_mean_iou(self.encode_shapes(encoding, count))
                for count in _COEFFICIENT_COUNTS
                # Four coefficients are only two vertices, which enclose no area.
                if count >= 8 or encoding != "outline samples"
            }
            for encoding in progress(_ENCODINGS)
        }
        iou_by_points = {
            signature: {
                count: self.compute_mean_iou(
                    self.encode_shapes(f"{signature} samples", values_per_point * count)
                )
                for count in _POINT_COUNTS
            }
            for signature, values_per_point in _VALUES_PER_POINT.items()
        }
        boxes = self._encode_with_codec(Codec.fit(self._train_outlines, "box"))
        return {
            "shapes": len(self._test_shapes),
            "iou_of_boxes": self.compute_mean_iou(boxes),
            "iou_by_coefficients": iou_by_coefficients,
            "iou_by_points": iou_by_points,
            "iou_by_noise": {
                encoding: self._compute_iou_by_noise(encoding) for encoding in SENSITIVITY_ENCODINGS
            },
        }

    def _compute_iou_by_noise(self, encoding: str) -> dict[float, float]:
        """Add Gaussian noise to each coefficient, scaled by that coefficient's mean magnitude."""
        coefficients, decode = self.encode_shapes(encoding, SENSITIVITY_COEFFICIENT_COUNT)
        magnitudes = np.abs(coefficients).mean(axis=0)
        noise = np.random.default_rng(0).normal(size=coefficients.shape) * magnitudes
        return {
            level: self.compute_mean_iou(EncodedShapes(coefficients + level * noise, decode))
            for level in _NOISE_LEVELS
        }

    def _encode_with_codec(self, codec: Codec) -> EncodedShapes:
        centers, scales, coefficients = codec.encode(self._test_outlines)
        return EncodedShapes(coefficients, lambda vectors: codec.decode(centers, scales, vectors))

    def _encode_with_fitted_frequency(self, coefficient_count: int) -> EncodedShapes:
        """Encode each shape as a frequency and Fourier weights, which no linear codec decodes."""
        centers, scales, points = compute_signatures(
            self._test_outlines, "radial", "inner", _RAY_COUNT
        )
        radii = np.linalg.norm(points, axis=2)
        weight_count = coefficient_count - 1
        candidate_weights, errors = [], []
        for frequency in _CANDIDATE_FREQUENCIES:
            basis = build_fourier_basis(weight_count, _RAY_COUNT, frequency)
            weights = radii @ np.linalg.pinv(basis, rcond=1e-6)
            candidate_weights.append(weights)
            errors.append(np.square(weights @ basis - radii).sum(axis=1))
        best_indices = np.argmin(errors, axis=0)
        best_weights = np.array(candidate_weights)[best_indices, np.arange(len(best_indices))]

        def decode_vectors(vectors: np.ndarray) -> np.ndarray:
            decoded_radii = np.array(
                [
                    vector[1:] @ build_fourier_basis(weight_count, _RAY_COUNT, vector[0])
                    for vector in vectors
                ]
            )
            directions = compute_ray_directions(_RAY_COUNT)
            return centers[:, None] + scales[:, None] * decoded_radii[..., None] * directions

        coefficients = np.column_stack([_CANDIDATE_FREQUENCIES[best_indices], best_weights])
        return EncodedShapes(coefficients, decode_vectors)
