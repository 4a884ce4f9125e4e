"""Contour features: invariant features, and features that encode mirroring and rotation.

Every function takes the output of `compute_contours`. Stored indexes contain vectors computed from
these features, so any numerical change requires a new descriptor name.
"""

from functools import cache

import numpy as np

from retrieval.descriptors.contours import (
    CONTOUR_POINT_COUNT,
    compute_squared_magnitude,
    get_next_points,
)

# At each scale s, point i is the apex of a triangle with points i - s and i + s.
_TRIANGLE_SCALES = (2, 4, 8, 16, 32, 48)
# Frequency bands widen with frequency, so that contours with 9 and 10 lobes have similar features.
_BAND_EDGES = (0, 1, 2, 3, 4, 5, 6, 8, 11, 16, 24, 40)
_RING_BAND_EDGES = _BAND_EDGES[:-2]
# Sorted values are averaged in rank bins, which are narrowest at the extremes.
_RANK_BIN_EDGES = (0, 4, 20, 48, 80, 108, 124, CONTOUR_POINT_COUNT)
# The boundaries of concentric rings, in units of the root-mean-square radius of the region.
_RING_RADII = np.array([0.3, 0.7, 1.1, 1.5, 2.0], np.float32)
# The fraction of a shape's log aspect ratio that is removed before the ring features are computed.
_ELONGATION_CORRECTION = 0.7


def compute_invariant_features(contours: np.ndarray) -> list[np.ndarray]:
    """Compute features that are invariant to rotation, mirroring and the start point.

    Returns:
        Five feature blocks, each of shape `(count, feature_count)`.
    """
    areas, sines, length_differences = _compute_triangle_features(contours)
    sorted_areas = areas.transpose(2, 0, 1).copy()
    sorted_areas.sort()
    bin_sizes = np.diff(_RANK_BIN_EDGES).astype(np.float32)
    blocks = [
        _compute_band_spectra(np.square(np.maximum(sines, 0))),  # Convex corners.
        _compute_band_spectra(np.maximum(-areas, 0)),  # Concavities.
        _compute_band_spectra(length_differences),  # Changes of curvature.
        sorted_areas @ (_build_pooling_matrix(_RANK_BIN_EDGES).T / bin_sizes),
        _compute_ring_spectra(contours),
    ]
    return [block.reshape(len(contours), -1) for block in blocks]


def compute_chirality_features(contours: np.ndarray) -> np.ndarray:
    """Compute `(count, 16)` features that are invariant to rotation and negated by mirroring."""
    areas, _, length_differences = _compute_triangle_features(contours)[:, 2:]
    products = np.einsum("apn,bpn->nab", length_differences, areas).reshape(-1, 16)
    return _compress_magnitude(products / CONTOUR_POINT_COUNT, 0.003)


def compute_orientation_features(contours: np.ndarray) -> np.ndarray:
    """Compute `(count, 8)` complex moments whose phases follow the rotation of the shape.

    A horizontal flip conjugates them.
    """
    directions = 1j * contours / (np.abs(contours) + 1e-6)
    moments = _compute_powers(directions, 9)[1:] * compute_squared_magnitude(contours)
    return _compress_magnitude(moments.mean(axis=-1).T, 0.05)


def _compress_magnitude(values: np.ndarray, epsilon: float) -> np.ndarray:
    """Take the square root of the magnitude, but stay linear near 0 to avoid amplifying noise."""
    return values / np.sqrt(np.abs(values) + epsilon)


def _compute_triangle_features(contours: np.ndarray) -> np.ndarray:
    """Compute signed area, apex sine and edge length difference as `(3, scale, point, count)`."""
    point_count, padding = CONTOUR_POINT_COUNT, _TRIANGLE_SCALES[-1]
    spacing = np.abs(get_next_points(contours) - contours).mean(axis=1)
    padded = contours.T[np.arange(-padding, point_count + padding) % point_count] / spacing
    points = np.stack([padded.real, padded.imag])
    features = np.empty((3, len(_TRIANGLE_SCALES), point_count, len(contours)), np.float32)
    areas, sines, length_differences = features
    for index, scale in enumerate(_TRIANGLE_SCALES):
        # The outgoing edge of triangle i is the incoming edge of triangle i + scale.
        edge_ends = points[:, padding : padding + point_count + scale]
        x, y = (edge_ends - points[:, padding - scale : padding + point_count]) / scale
        lengths = np.sqrt(x * x + y * y)
        areas[index] = x[:point_count] * y[scale:] - y[:point_count] * x[scale:]
        sines[index] = areas[index] / (lengths[:point_count] * lengths[scale:] + 1e-3)
        length_differences[index] = lengths[:point_count] - lengths[scale:]
    return features


def _compute_band_spectra(signals: np.ndarray) -> np.ndarray:
    """Compute `(count, scale, band)` square-root amplitudes of `(scale, point, count)` signals."""
    frequency_count = _BAND_EDGES[-1]
    squares = np.square(_build_dft_matrix() @ signals)
    power_spectra = squares[:, :frequency_count] + squares[:, frequency_count:]
    band_energies = _build_pooling_matrix(_BAND_EDGES) @ power_spectra
    return np.sqrt(np.sqrt(band_energies) + 0.02).transpose(2, 0, 1)


def _compute_ring_spectra(contours: np.ndarray) -> np.ndarray:
    """Compute `(count, band, ring)` square-root amplitudes of the region's coverage of rings."""
    elongation = np.square(contours).mean(axis=1, keepdims=True)
    magnitude = np.minimum(np.abs(elongation), 0.9999)
    axis_ratio = ((1 - magnitude) / (1 + magnitude)) ** (_ELONGATION_CORRECTION / 2)
    correction = (1 - axis_ratio) / (1 + axis_ratio) * elongation / (magnitude + 1e-9)
    points = contours - correction * contours.conj()
    # The area integrals are evaluated along the contour (Green's theorem), so the two edges of a
    # thin slit or protrusion cancel.
    next_points = get_next_points(points)
    cross_products = (points.conj() * next_points).imag
    twice_area = np.maximum(cross_products.sum(axis=1, keepdims=True), 1e-6)
    first_moment = ((points + next_points) * cross_products).sum(axis=1, keepdims=True)
    centroid = first_moment / (3 * twice_area)
    # The argument of a sector is the angle that its edge subtends at the centroid.
    sectors = (points - centroid).conj() * (next_points - centroid)
    midpoints = (points + next_points) / 2 - centroid
    radii = np.abs(midpoints) + 1e-6
    second_moment = np.abs((sectors.imag * radii * radii).sum(axis=1, keepdims=True))
    rms_radius = np.sqrt(second_moment / (2 * twice_area) + 1e-9)
    radial_offsets = (radii / rms_radius)[:, None] - _RING_RADII[:-1, None]
    ring_fractions = (radial_offsets / np.diff(_RING_RADII)[:, None]).clip(0, 1)
    coverage = ring_fractions * np.angle(sectors)[:, None]
    basis = _compute_powers(midpoints / radii, _RING_BAND_EDGES[-1]).transpose(1, 0, 2)
    harmonics = basis @ coverage.transpose(0, 2, 1).astype(np.complex64) / (2 * np.pi)
    band_energies = _build_pooling_matrix(_RING_BAND_EDGES) @ compute_squared_magnitude(harmonics)
    return np.sqrt(np.sqrt(band_energies) + 0.01)


def _compute_powers(values: np.ndarray, power_count: int) -> np.ndarray:
    """Stack `values**0` to `values**(power_count - 1)` on a new first axis."""
    powers = np.ones((power_count, *values.shape), values.dtype)
    for exponent in range(1, power_count):
        np.multiply(powers[exponent - 1], values, out=powers[exponent])
    return powers


@cache
def _build_dft_matrix() -> np.ndarray:
    """Build the low-frequency rows of the discrete Fourier transform: cosines, then sines."""
    angle_step = 2 * np.pi / CONTOUR_POINT_COUNT
    angles = np.outer(np.arange(_BAND_EDGES[-1]), np.arange(CONTOUR_POINT_COUNT)) * angle_step
    return (np.vstack([np.cos(angles), np.sin(angles)]) / CONTOUR_POINT_COUNT).astype(np.float32)


@cache
def _build_pooling_matrix(bin_edges: tuple[int, ...]) -> np.ndarray:
    """Build a matrix that sums the elements between consecutive `bin_edges`."""
    return np.eye(len(bin_edges) - 1, dtype=np.float32).repeat(np.diff(bin_edges), axis=1)
