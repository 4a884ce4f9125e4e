"""Bases that compress a signature to a few coefficients.

Each basis is a matrix of shape `(coefficient_count, sample_count)`, whose rows are functions
sampled at evenly spaced angles from 0 to 2π.
"""

from collections.abc import Callable

import numpy as np


def build_chebyshev_basis(coefficient_count: int, sample_count: int) -> np.ndarray:
    """Build the Chebyshev polynomials, with the angle mapped to the range -1 to 1 (ESE-Seg)."""
    x = 2 * np.arange(sample_count) / sample_count - 1
    return np.polynomial.chebyshev.chebvander(x, coefficient_count - 1).T


def build_polynomial_basis(coefficient_count: int, sample_count: int) -> np.ndarray:
    """Build the monomials, with the angle mapped to the range -1 to 1."""
    x = 2 * np.arange(sample_count) / sample_count - 1
    return np.vander(x, coefficient_count, increasing=True).T


def build_fourier_basis(
    coefficient_count: int, sample_count: int, frequency: float = 1.0
) -> np.ndarray:
    """Build a constant, then the cosine and sine of each harmonic of `frequency` cycles per 2π."""
    row_indices = np.arange(coefficient_count)[:, None]
    angles = 2 * np.pi * np.arange(sample_count) / sample_count
    harmonics = (row_indices + 1) // 2
    is_sine = (row_indices % 2 == 0) & (row_indices > 0)
    return np.cos(harmonics * frequency * angles - is_sine * np.pi / 2)


def build_sample_basis(coefficient_count: int, sample_count: int) -> np.ndarray:
    """Build a periodic linear interpolation matrix. It is the identity for equal counts."""
    positions = np.arange(sample_count) * coefficient_count / sample_count
    distances = np.abs(np.arange(coefficient_count)[:, None] - positions)
    return np.maximum(1 - np.minimum(distances, coefficient_count - distances), 0)


FIXED_BASES: dict[str, Callable[[int, int], np.ndarray]] = {
    "chebyshev": build_chebyshev_basis,
    "polynomial": build_polynomial_basis,
    "fourier": build_fourier_basis,
    "samples": build_sample_basis,
}
BASES = ("eigen", *FIXED_BASES, "box")


def fit_eigen_basis(coefficient_count: int, vectors: np.ndarray) -> np.ndarray:
    """Compute the leading right singular vectors of a set of signatures (Eigencontours).

    A small smoothness prior fills the null space of `vectors` with low-frequency functions, so
    that a basis fitted on a few shapes still generalizes to other shapes.

    Args:
        coefficient_count: The number of basis vectors.
        vectors: The flattened signatures, of shape `(shape_count, sample_count)`.

    Returns:
        Orthonormal rows, of shape `(coefficient_count, sample_count)`.
    """
    sample_count = vectors.shape[1]
    indices = np.arange(sample_count)
    distances = np.abs(indices[:, None] - indices)
    smoothness_prior = np.exp(-8 * np.minimum(distances, sample_count - distances) / sample_count)
    covariance = vectors.T @ vectors / len(vectors) + 1e-7 * smoothness_prior
    eigenvectors = np.linalg.eigh(covariance).eigenvectors  # By ascending eigenvalue.
    basis = eigenvectors[:, ::-1][:, :coefficient_count].T
    # An eigenvector's sign is arbitrary, and differs between linear algebra libraries.
    dominant_components = basis[np.arange(coefficient_count), np.abs(basis).argmax(axis=1)]
    return basis * np.sign(dominant_components)[:, None]
