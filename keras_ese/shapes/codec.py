"""The codec, which encodes outlines as a few coefficients and decodes them."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from keras_ese.common.validation import validate_choice
from keras_ese.errors import ConfigError, DataError, ShapeError
from keras_ese.shapes import bases
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.signatures import (
    CENTERS,
    SIGNATURES,
    compute_ray_directions,
    compute_signatures,
)

type Outlines = Polygons | Sequence[np.ndarray] | np.ndarray

# Larger datasets are subsampled, because more shapes do not change the basis.
_MAX_FITTED_SHAPES = 20_000
# The intermediate arrays of this many shapes fit in the CPU cache.
_ENCODE_BATCH_SIZE = 512


@runtime_checkable
class HasOutlines(Protocol):
    """A source of outlines, such as a `Dataset`."""

    def outlines(self, pieces: str = ...) -> list[np.ndarray]: ...


class Encoded(NamedTuple):
    """A batch of encoded outlines.

    Attributes:
        centers: `(count, 2)` x and y coordinates, in pixels.
        scales: `(count, 2)` x and y scale factors, in pixels.
        coefficients: `(count, num_coefficients)` weights of the basis vectors.
    """

    centers: np.ndarray
    scales: np.ndarray
    coefficients: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Codec:
    """A linear shape model: `points = center + scale * (mean + coefficients @ basis)`.

    To encode an outline, the codec samples it at `num_points` points, normalizes their position
    and size, and projects the result, which is called the signature, onto the basis.

    Attributes:
        mean: The mean shape, of shape `(num_points, 2)`.
        basis: The basis vectors, of shape `(num_coefficients, num_points, 2)`.
        signature: How an outline is sampled. `"outline"` spaces points evenly along the perimeter
            and normalizes them by the bounding box. `"radial"` casts rays at evenly spaced angles
            and normalizes them by the box's diagonal. `"box_radial"` casts rays after normalizing
            the box to a unit square.
        basis_name: The `basis` argument of `fit`, or `"custom"` for a matrix.
        center: The origin of the rays of a radial signature. `"inner"` is the point farthest from
            the boundary, and `"centroid"` is the center of mass.

    Example:
        ```python
        import keras_ese as ese

        dataset = ese.draw_scenes(20)
        codec = ese.Codec.fit(dataset, num_coefficients=16)
        centers, scales, coefficients = codec.encode(dataset.outlines())
        polygons = codec.decode(centers, scales, coefficients)
        ```
    """

    mean: np.ndarray
    basis: np.ndarray
    signature: str = "outline"
    basis_name: str = "custom"
    center: str = "inner"

    def __post_init__(self) -> None:
        validate_choice("signature", self.signature, SIGNATURES)
        validate_choice("center", self.center, CENTERS)
        for name in ("mean", "basis"):
            object.__setattr__(self, name, np.array(getattr(self, name), np.float32))
        if self.mean.shape[1:] != (2,) or self.basis.shape[1:] != self.mean.shape:
            raise ConfigError(
                "`mean` must have shape (points, 2), and `basis` (coefficients, points, 2). "
                f"Received: mean.shape={self.mean.shape}, basis.shape={self.basis.shape}."
            )

    @classmethod
    def fit(
        cls,
        shapes: HasOutlines | Outlines,
        basis: str | np.ndarray = "eigen",
        num_coefficients: int = 32,
        *,
        signature: str | None = None,
        num_points: int | None = None,
        center: str = "inner",
        subtract_mean: bool = True,
        pieces: str = "join",
    ) -> Codec:
        """Create a codec for a set of shapes.

        Args:
            shapes: A `Dataset`, or a list of polygons of shape `(point_count, 2)`, in pixels.
            basis: `"eigen"` learns the basis from `shapes` by principal component analysis.
                `"chebyshev"`, `"fourier"`, `"polynomial"` and `"samples"` are fixed bases. `"box"`
                decodes every object as its bounding box. A matrix of shape `(coefficients, rays)`
                or `(coefficients, points, 2)` is used as given, and determines
                `num_coefficients` and `num_points`.
            num_coefficients: The number of coefficients per outline.
            signature: `"outline"`, `"radial"` or `"box_radial"`. The default is `"outline"` for
                the eigen basis and for a matrix of points, and `"radial"` otherwise.
            num_points: The number of points of a decoded outline. The default is 48 to 128,
                depending on the perimeters of `shapes`, and at least twice the number of
                coefficients per axis. For `"samples"`, it is the number of coefficients per axis.
            center: The origin of the rays of a radial signature: `"inner"` or `"centroid"`.
            subtract_mean: Whether the eigen basis models the differences from the mean shape.
            pieces: How a dataset's objects with several disconnected pieces become outlines:
                `"join"`, `"split"`, `"largest"` or `"dilate"`.

        Returns:
            The fitted codec.

        Raises:
            ConfigError: If an argument is unknown or out of range.
            DataError: If `shapes` is empty.
            ShapeError: If a polygon has fewer than 3 points or a non-finite coordinate.
        """
        if not isinstance(basis, str):
            return cls._from_matrix(np.asarray(basis, float), signature, center)
        validate_choice("basis", basis, bases.BASES)
        if basis == "box":
            square = Polygons.from_arrays(np.array([[(0, 0), (1, 0), (1, 1), (0, 1)]]))
            _, _, points = compute_signatures(square, "outline", center, 8)
            return cls(points[0], np.zeros((1, 8, 2)), "outline", basis, center)

        signature = signature or ("outline" if basis == "eigen" else "radial")
        validate_choice("signature", signature, SIGNATURES)
        polygons = _sample_polygons(shapes, pieces)
        is_radial = signature != "outline"
        axis_count = 1 if is_radial else 2
        coefficients_per_axis = math.ceil(num_coefficients / axis_count)
        if num_points is None and basis == "samples":
            num_points = coefficients_per_axis
        elif num_points is None:
            num_points = max(_select_point_count(polygons), 2 * coefficients_per_axis)
        if num_points < 4 or not 1 <= num_coefficients <= axis_count * num_points:
            raise ConfigError(
                f"A codec requires 4 or more points, and 1 to {axis_count * num_points} "
                f"coefficients for this number of points. Received: num_points={num_points}, "
                f"num_coefficients={num_coefficients}."
            )

        mean = np.zeros((num_points, 2))
        if basis in bases.FIXED_BASES:
            matrix = bases.FIXED_BASES[basis](coefficients_per_axis, num_points)
            if not is_radial:  # Each basis function is applied to x, then to y.
                matrix = np.kron(matrix, np.eye(2))[:num_coefficients]
        else:
            _, _, points = compute_signatures(polygons, signature, center, num_points)
            if subtract_mean:
                mean = points.mean(axis=0)
            vectors = points - mean
            if is_radial:
                vectors = (vectors * compute_ray_directions(num_points)).sum(axis=-1)
            matrix = bases.fit_eigen_basis(num_coefficients, vectors.reshape(len(vectors), -1))
        matrix = matrix.reshape(num_coefficients, num_points, axis_count)
        if is_radial:
            matrix = matrix * compute_ray_directions(num_points)
        return cls(mean, matrix, signature, basis, center)

    @classmethod
    def _from_matrix(cls, matrix: np.ndarray, signature: str | None, center: str) -> Codec:
        signature = signature or ("outline" if matrix.ndim == 3 else "radial")
        is_radial = signature != "outline"
        has_valid_axes = matrix.ndim == 2 if is_radial else matrix.shape[2:] == (2,)
        has_valid_shape = has_valid_axes and len(matrix) >= 1 and matrix.shape[1] >= 4
        if not has_valid_shape or not np.isfinite(matrix).all():
            expected_shape = "(coefficients, rays)" if is_radial else "(coefficients, points, 2)"
            raise ConfigError(
                f"For signature={signature!r}, `basis` must have finite values and the shape "
                f"{expected_shape}, with a second axis of 4 or more; this is {matrix.shape}."
            )
        if is_radial:
            matrix = matrix[..., None] * compute_ray_directions(matrix.shape[1])
        return cls(np.zeros(matrix.shape[1:]), matrix, signature, "custom", center)

    @property
    def num_coefficients(self) -> int:
        """The number of coefficients per outline."""
        return len(self.basis)

    @property
    def num_points(self) -> int:
        """The number of points of a decoded outline."""
        return len(self.mean)

    @cached_property
    def projection(self) -> np.ndarray:
        """The pseudoinverse of the basis, of shape `(2 * num_points, num_coefficients)`.

        It maps the flattened `points - mean` to the least-squares coefficients.
        """
        return np.linalg.pinv(self.basis.reshape(len(self.basis), -1).astype(np.float64))

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for codecs whose coefficients are interchangeable."""
        header = f"{self.signature} {self.center} {self.basis.shape}".encode()
        return hashlib.sha256(header + self.mean.tobytes() + self.basis.tobytes()).hexdigest()[:16]

    def compute_signatures(self, polygons: Outlines) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sample and normalize outlines, without projecting them onto the basis.

        Args:
            polygons: Polygons of shape `(point_count, 2)`, in pixels.

        Returns:
            The centers `(count, 2)`, the scales `(count, 2)`, and the normalized points
            `(count, num_points, 2)` that the basis approximates.
        """
        return compute_signatures(
            Polygons.from_arrays(polygons), self.signature, self.center, self.num_points
        )

    def encode(self, polygons: Outlines) -> Encoded:
        """Encode outlines as centers, scales and coefficients.

        Args:
            polygons: Polygons of shape `(point_count, 2)`, in pixels. Their lengths may differ.

        Returns:
            A named tuple of float32 arrays: `centers` `(count, 2)`, `scales` `(count, 2)` and
            `coefficients` `(count, num_coefficients)`.

        Raises:
            ShapeError: If a polygon has fewer than 3 points or a non-finite coordinate.
        """
        polygons = Polygons.from_arrays(polygons)
        count = len(polygons)
        centers = np.empty((count, 2), np.float32)
        scales = np.empty((count, 2), np.float32)
        coefficients = np.empty((count, self.num_coefficients), np.float32)
        for start in range(0, count, _ENCODE_BATCH_SIZE):
            rows = np.arange(start, min(start + _ENCODE_BATCH_SIZE, count))
            centers[rows], scales[rows], points = self.compute_signatures(polygons.take(rows))
            coefficients[rows] = (points - self.mean).reshape(len(rows), -1) @ self.projection
        return Encoded(centers, scales, coefficients)

    def decode(
        self, centers: np.ndarray, scales: np.ndarray, coefficients: np.ndarray
    ) -> np.ndarray:
        """Decode centers, scales and coefficients to outlines.

        Args:
            centers: `(..., 2)` x and y coordinates, in pixels.
            scales: `(..., 2)` x and y scale factors, in pixels.
            coefficients: `(..., num_coefficients)` weights of the basis vectors.

        Returns:
            Polygons of shape `(..., num_points, 2)`, in pixels.

        Raises:
            ShapeError: If the last axis of `coefficients` is not of length `num_coefficients`.
        """
        if np.shape(coefficients)[-1:] != (self.num_coefficients,):
            raise ShapeError(
                f"`coefficients` must have shape (..., {self.num_coefficients}) for this codec. "
                f"Received: coefficients.shape={np.shape(coefficients)}."
            )
        points = self.mean + np.tensordot(coefficients, self.basis, axes=1)
        return np.asarray(centers)[..., None, :] + np.asarray(scales)[..., None, :] * points

    def get_config(self) -> dict[str, Any]:
        """Return the codec, including its arrays, as a JSON-serializable dictionary."""
        return {
            "signature": self.signature,
            "basis_name": self.basis_name,
            "center": self.center,
            "mean": self.mean.tolist(),
            "basis": self.basis.tolist(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Codec:
        """Create a codec from the output of `get_config`."""
        return cls(**config)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Codec) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return (
            f"Codec({self.signature}, {self.basis_name}, "
            f"{self.num_coefficients} coefficients, {self.num_points} points)"
        )


def _sample_polygons(shapes: HasOutlines | Outlines, pieces: str) -> Polygons:
    """Select at most `_MAX_FITTED_SHAPES` polygons, at a constant stride."""
    outlines = shapes.outlines(pieces) if isinstance(shapes, HasOutlines) else shapes
    polygons = Polygons.from_arrays(outlines)
    if not len(polygons):
        raise DataError("Fitting a codec requires labeled objects in `shapes`, but there are none.")
    stride = 1 + len(polygons) // _MAX_FITTED_SHAPES
    return polygons.take(np.arange(0, len(polygons), stride))


def _select_point_count(polygons: Polygons) -> int:
    """Select the default `num_points` from the upper quartile of the perimeters."""
    perimeter = np.percentile(polygons.compute_perimeters(), 75)
    if perimeter < 160:
        return 48
    return 64 if perimeter < 320 else 128
