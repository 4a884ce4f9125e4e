"""The descriptor, which maps polygons to the vectors that an index stores."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from keras_ese.common.validation import validate_choice
from keras_ese.errors import ConfigError
from keras_ese.shapes.codec import Codec, Encoded
from keras_ese.shapes.geometry import Polygons
from retrieval.descriptors.contours import compute_contours
from retrieval.descriptors.features import (
    compute_chirality_features,
    compute_invariant_features,
    compute_orientation_features,
)
from retrieval.thread_limits import limit_to_one_thread

DESCRIPTOR_NAMES = ("invariant", "coefficients")
SENSITIVITY_OPTIONS = ("mirroring", "rotation", "size")
# The leading dimensions of an invariant vector. The features for `sensitive_to` follow them.
SHAPE_DIMENSIONS = 128

# The intermediate arrays for this many polygons fit in the CPU cache.
_CHUNK_SIZE = 128
# These weights are relative to a distance of about 1.4 between unrelated shapes.
_MIRRORING_WEIGHT = 0.7
_ROTATION_WEIGHT = 0.7
_SIZE_WEIGHT = 1.0
# The harmonics kept of the radial and tangential components of the decoded points. A tangential
# displacement moves a point along the outline and hardly changes the shape, so it has less weight.
_RADIAL_HARMONIC_COUNT = 24
_TANGENTIAL_HARMONIC_COUNT = 8
_TANGENTIAL_WEIGHT = 0.3


@dataclass(frozen=True)
class Descriptor:
    """The configuration that determines the vectors of an index.

    Attributes:
        name: One of `DESCRIPTOR_NAMES`.
        sensitive_to: The subset of `SENSITIVITY_OPTIONS` that affects the vectors, in that order.
        codec: The codec of the `"coefficients"` descriptor, or None for `"invariant"`.
    """

    name: str
    sensitive_to: tuple[str, ...]
    codec: Codec | None

    @classmethod
    def from_options(
        cls, name: str, sensitive_to: tuple[str, ...], codec: Codec | None
    ) -> Descriptor:
        """Create a descriptor in canonical form, so that equivalent options compare equal.

        Args:
            name: One of `DESCRIPTOR_NAMES`.
            sensitive_to: Any of `SENSITIVITY_OPTIONS`, in any order. `"coefficients"` is always
                sensitive to mirroring and rotation.
            codec: Required for `"coefficients"`, and ignored for `"invariant"`.

        Raises:
            ConfigError: If an option is unknown, or if a required `codec` is missing.
        """
        validate_choice("descriptor", name, DESCRIPTOR_NAMES)
        for option in sensitive_to:
            validate_choice("`sensitive_to` option", option, SENSITIVITY_OPTIONS)
        if name == "invariant":
            codec = None
        elif codec is None:
            raise ConfigError(
                "descriptor='coefficients' requires `codec`. Received: codec=None. Pass the "
                "model's codec, such as `codec=instances.codec`."
            )
        else:
            sensitive_to += ("mirroring", "rotation")
        sorted_options = tuple(option for option in SENSITIVITY_OPTIONS if option in sensitive_to)
        return cls(name, sorted_options, codec)

    def get_config(self) -> dict[str, Any]:
        """Return the JSON-serializable configuration that an index stores."""
        codec_config = self.codec.get_config() if self.codec else None
        return {"name": self.name, "sensitive_to": self.sensitive_to, "codec": codec_config}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Descriptor:
        """Create a descriptor from the output of `get_config`."""
        codec = Codec.from_config(config["codec"]) if config["codec"] else None
        return cls(config["name"], tuple(config["sensitive_to"]), codec)

    def __str__(self) -> str:
        # Shards store this string, so it must not change.
        codec = f" of codec {self.codec.fingerprint}" if self.codec else ""
        return f"{self.name}{codec}, sensitive to {', '.join(self.sensitive_to) or 'shape alone'}"

    @limit_to_one_thread()
    def compute_vectors(
        self, polygons: Polygons, areas: np.ndarray, encoded: Encoded | None = None
    ) -> np.ndarray:
        """Compute the descriptor vector of each polygon.

        Args:
            polygons: Polygons with positive areas, in pixels.
            areas: `(count,)` areas in square pixels, multiplied by `pixel_size**2`.
            encoded: A model's predicted encoding of `polygons` with this descriptor's codec. By
                default, the `"coefficients"` descriptor encodes the polygons.

        Returns:
            A float16 array of shape `(count, dimensions)`, or `(0, 0)` if there are no polygons.
        """
        vector_chunks = []
        for start in range(0, len(polygons), _CHUNK_SIZE):
            rows = slice(start, start + _CHUNK_SIZE)
            point_counts, first_point = polygons.counts[rows], polygons.starts[start]
            points = polygons.points[first_point : first_point + point_counts.sum()]
            chunk = Polygons(points, point_counts)
            if self.codec is None:
                blocks = self._compute_contour_blocks(compute_contours(chunk))
            else:
                columns = (
                    [array[rows] for array in encoded] if encoded else self.codec.encode(chunk)
                )
                blocks = [_compute_weighted_harmonics(self.codec.decode(*columns), chunk)]
            if "size" in self.sensitive_to:
                blocks.append(_compute_size_features(areas[rows, None]))
            vector_chunks.append(np.hstack(blocks).astype(np.float16))
        return np.vstack(vector_chunks) if vector_chunks else np.empty((0, 0), np.float16)

    def validate_vectors(self, vectors: Any, shape_count: int) -> np.ndarray:
        """Convert vectors that were computed elsewhere to float16, as an index stores them.

        Raises:
            ConfigError: Unless `vectors` has one row of finite values for each shape.
        """
        expected_shape = shape_count, self._dimension_count
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(vectors, np.float16)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"`vectors` must be an array of numbers: {error}") from error
        if array.shape != expected_shape and (shape_count or array.size):
            raise ConfigError(
                f"`vectors` must have the shape {expected_shape}. Received: shape={array.shape}."
            )
        if not np.isfinite(array).all():
            raise ConfigError("`vectors` has a value that is NaN, or too large for float16.")
        return array

    def replace_sizes(self, vectors: np.ndarray, areas: np.ndarray) -> np.ndarray:
        """Return the vectors that the same polygons have if their `(count,)` areas are `areas`."""
        if "size" not in self.sensitive_to or not len(vectors):
            return vectors
        return np.column_stack([vectors[:, :-1], _compute_size_features(areas)]).astype(np.float16)

    @cached_property
    def _dimension_count(self) -> int:
        triangle = Polygons.from_arrays([np.array([[0.0, 0.0], [9.0, 0.0], [0.0, 9.0]])])
        return self.compute_vectors(triangle, triangle.compute_areas()).shape[1]

    def _compute_contour_blocks(self, contours: np.ndarray) -> list[np.ndarray]:
        """Compute the invariant block, then the blocks for mirroring and rotation if enabled."""
        projection = _load_projection()
        vectors = np.hstack(compute_invariant_features(contours)) @ projection[:-1] + projection[-1]
        blocks = [vectors / np.linalg.norm(vectors, axis=1, keepdims=True)]
        is_mirror_sensitive = "mirroring" in self.sensitive_to
        if is_mirror_sensitive:
            blocks.append(_MIRRORING_WEIGHT * compute_chirality_features(contours))
        if "rotation" in self.sensitive_to:
            moments = _ROTATION_WEIGHT * compute_orientation_features(contours)
            blocks += [moments.real, moments.imag if is_mirror_sensitive else np.abs(moments.imag)]
        return blocks


def _compute_size_features(areas: np.ndarray) -> np.ndarray:
    return _SIZE_WEIGHT * np.log(areas) / 2


@cache
def _load_projection() -> np.ndarray:
    """Load the PCA matrix fitted to the features of random shapes. Its last row is the bias."""
    return np.load(Path(__file__).with_name("projection.npy")).astype(np.float32)


def _compute_weighted_harmonics(decoded_points: np.ndarray, polygons: Polygons) -> np.ndarray:
    """Map decoded outlines linearly to vectors whose L2 distance follows outline distance."""
    # Raw coefficients are relative to the bounding box, so they lack its aspect ratio. Decoding
    # restores the ratio, and weights each coefficient by the displacement that it causes.
    sizes = np.sqrt(polygons.compute_areas())
    normalized = (decoded_points - polygons.compute_centroids()[:, None]) / sizes[:, None, None]
    point_count = decoded_points.shape[1]
    phase_factors = np.exp(-2j * np.pi * np.arange(point_count) / point_count)
    components = (normalized[..., 0] + 1j * normalized[..., 1]) * phase_factors
    basis = phase_factors[:, None] ** np.arange(_RADIAL_HARMONIC_COUNT) / point_count
    radial = components.real @ basis
    tangential = _TANGENTIAL_WEIGHT * components.imag @ basis[:, :_TANGENTIAL_HARMONIC_COUNT]
    # A self-intersecting polygon can have an area near 0, which would overflow float16.
    return np.hstack([radial, tangential]).view(np.float64).clip(-100, 100)
