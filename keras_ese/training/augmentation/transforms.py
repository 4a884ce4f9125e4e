"""Geometric and photometric augmentation. One affine transform maps pixels and outlines alike."""

from dataclasses import dataclass

import cv2
import numpy as np

from keras_ese.inference.model_info import INTENSITY_LIMITS, InputScaling
from keras_ese.training.sample_cache import ResizedSample


@dataclass(frozen=True)
class Augmenter:
    """A sampler and renderer of random crops. The defaults disable every augmentation.

    Attributes:
        scaling: The input preprocessing of the model.
        crop_size: The width and height of a crop, in network pixels.
        flip: Whether half of the crops are flipped horizontally.
        rotation: The maximum rotation in degrees. 180 means that images have no fixed orientation.
        zoom: The maximum factor by which a crop is scaled up or down.
        color: The strength of color jitter.
    """

    scaling: InputScaling
    crop_size: int
    flip: bool = False
    rotation: float = 0
    zoom: float = 1
    color: float = 0

    def sample_affine_transform(
        self, sample: ResizedSample, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample an affine matrix of shape `(2, 3)` from `sample` to crop coordinates."""
        linear = self._sample_linear_transform(rng)
        image_size = np.array(sample.pixels.shape[1::-1])
        half_extent = np.abs(np.linalg.inv(linear)).max(axis=1) * self.crop_size / 2
        half_extent = np.minimum(half_extent, image_size / 2)
        center = rng.uniform(0, image_size)
        # Center half of the crops near an instance: uniform crops rarely contain sparse instances.
        if len(sample.boxes) and rng.random() < 0.5:
            box = sample.boxes[rng.integers(len(sample.boxes))]
            center = (box[:2] + box[2:]) / 2 + rng.uniform(-0.7, 0.7, 2) * half_extent
        margin = self.crop_size / 10 if self.zoom > 1 else 0
        center = np.clip(center, half_extent - margin, image_size - half_extent + margin)
        translation = (self.crop_size / 2 - linear @ center).round()
        return np.column_stack([linear, translation])

    def render_crop(
        self,
        sample: ResizedSample,
        transform: np.ndarray,
        rng: np.random.Generator,
        output_size: tuple[int, int] | None = None,
    ) -> np.ndarray:
        """Normalize, color-jitter and warp the pixels of `sample`.

        Args:
            sample: The source image.
            transform: Affine matrix of shape `(2, 3)` from `sample` to output coordinates.
            rng: The source of randomness.
            output_size: `(width, height)` in pixels. Both default to `crop_size`.

        Returns:
            A float32 array of shape `(height, width, channels)`, with 0 outside the source image.
        """
        width, height = output_size or (self.crop_size, self.crop_size)
        linear, translation = transform[:, :2], transform[:, 2]
        corners = np.array([[0, 0], [0, height], [width, 0], [width, height]])
        source_corners = (corners - translation) @ np.linalg.inv(linear).T
        left, top = (source_corners.min(axis=0) - 1).clip(0).astype(int)
        right, bottom = (source_corners.max(axis=0) + 2).astype(int)
        image = self._normalize_pixels(sample.pixels[top:bottom, left:right], sample.levels)
        if self.color:
            image = self._jitter_color(image, rng)
        # OpenCV's origin is the center of the first pixel, not its corner.
        translation = translation + linear @ (left + 0.5, top + 0.5) - 0.5
        crop = cv2.warpAffine(image, np.column_stack([linear, translation]), (width, height))
        return crop.reshape(height, width, -1)

    def generate_background(self, rng: np.random.Generator) -> np.ndarray:
        """Simulate an empty image after contrast stretching: strong noise on uneven illumination.

        Returns:
            A float32 array of shape `(crop_size, crop_size, channels)`.
        """
        shape = (self.crop_size, self.crop_size, self.scaling.channels)
        noise = rng.standard_normal(shape, np.float32)
        noise = cv2.GaussianBlur(noise, (5, 5), rng.uniform(0.1, 0.8))
        illumination = cv2.resize(rng.standard_normal((2, 2), np.float32), shape[:2])
        image = noise.reshape(shape) / noise.std() + rng.uniform(0, 1) * illumination[..., None]
        low, high = np.percentile(image, [1, 99.9])
        return ((image - low) / (high - low)).astype(np.float32)

    def _sample_linear_transform(self, rng: np.random.Generator) -> np.ndarray:
        """Sample the `(2, 2)` product of a flip, a per-axis scale and a rotation."""
        angle = np.radians(rng.uniform(-self.rotation, self.rotation))
        scales = np.ones(2)
        # Interpolation smooths noise and moves outlines off the pixel grid, so some crops skip it.
        is_pixel_aligned = rng.random() < (0.1 if self.scaling.long_side else 0.4)
        if is_pixel_aligned:
            angle = rng.integers(4) * np.pi / 2 if self.rotation == 180 else 0
        else:
            scales = self.zoom ** (rng.uniform(-1, 1) + rng.uniform(-0.3, 0.3, 2))
        if self.flip and rng.random() < 0.5:
            scales[0] *= -1
        cosine, sine = np.cos(angle), np.sin(angle)
        return (scales[:, None] * np.array([[cosine, -sine], [sine, cosine]])).round(9)

    def _normalize_pixels(self, pixels: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Convert `pixels` to the model's channel count, and map `levels` to 0 and 1."""
        image = pixels.astype(np.float32)
        if image.shape[-1] != self.scaling.channels:
            image = image.repeat(3, -1) if image.shape[-1] == 1 else image.mean(-1, keepdims=True)
        low, high = levels
        intensity_range = np.where(high > low, high - low, np.maximum(abs(low), 1))
        image -= low
        image *= 1 / intensity_range
        return image.clip(*INTENSITY_LIMITS, out=image)

    def _jitter_color(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        gain, offset, saturation, gamma = self.color * rng.uniform(-1, 1, 4)
        if self.scaling.channels == 3 and not self.scaling.per_channel:
            color_matrix = np.eye(3) + 0.5 * saturation * (np.eye(3) - 1 / 3)
            color_matrix *= 1.4**gain * (1 + 0.08 * self.color * rng.uniform(-1, 1, (3, 1)))
            image = cv2.transform(image, np.column_stack([color_matrix, np.full(3, 0.08 * offset)]))
            return image if self.scaling.intensity != "fixed" else image.clip(0, 1, out=image)
        if self.scaling.channels > 1:  # Stains vary independently, and do not mix as colors do.
            gain, offset = self.color * rng.uniform(-1, 1, (2, self.scaling.channels))
        if rng.random() < 0.5:
            image = cv2.pow(np.maximum(image + 0.1, 1e-3), 1.3**gamma).reshape(image.shape) - 0.1
        image = image * np.float32(1.8**gain) + np.float32(0.1 * offset)
        if rng.random() < 0.2:
            noise = rng.standard_normal(image.shape, np.float32)
            image += noise * (0.04 * self.color * rng.random())
        return image
