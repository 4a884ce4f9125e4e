"""Generate independent random outlines for the retrieval benchmarks."""

import numpy as np


def generate_shapes(count: int, rng: np.random.Generator, point_count: int = 64) -> np.ndarray:
    """Return `(count, point_count, 2)` blobs, stars, polygons and rods, none self-intersecting."""

    def sample_uniform(low: float, high: float, columns: int = 1) -> np.ndarray:
        return low + (high - low) * rng.random((count, columns), np.float32)

    angles = np.linspace(0, 2 * np.pi, point_count, endpoint=False, dtype=np.float32)
    harmonics = np.arange(2, 18, dtype=np.float32)
    amplitudes = harmonics ** -sample_uniform(0.3, 2) * sample_uniform(
        0.01, 1, 16
    ) ** sample_uniform(1, 8)
    amplitudes *= sample_uniform(0.03, 0.6) / np.linalg.norm(amplitudes, axis=1, keepdims=True)
    phases, waves = sample_uniform(0, 2 * np.pi, 16), np.outer(harmonics, angles)
    radii = np.exp(
        amplitudes * np.cos(phases) @ np.cos(waves) + amplitudes * np.sin(phases) @ np.sin(waves)
    )
    side_angle = 2 * np.pi / np.floor(sample_uniform(3, 9))
    side_positions = angles / side_angle + sample_uniform(0, 1)
    radii /= np.where(
        sample_uniform(0, 1) < 0.3,
        np.cos((side_positions - np.floor(side_positions) - 0.5) * side_angle),
        1,
    )
    x, y = radii * np.cos(angles), radii * np.sin(angles) * np.exp(-1.8 * sample_uniform(0, 1) ** 2)
    bend = sample_uniform(0, 1) ** 2
    for _ in range(3):  # A sinusoidal shear, then a rotation by 90 degrees.
        x, y = (
            -y
            - bend
            * sample_uniform(0, 0.7)
            * np.sin(sample_uniform(0.5, 2.5) * x + sample_uniform(0, 7)),
            x,
        )
    size = sample_uniform(8, 80)
    return np.stack(
        [x * size + sample_uniform(200, 800), y * size + sample_uniform(200, 800)], axis=-1
    )
