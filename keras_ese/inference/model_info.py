"""The metadata that is stored with a model in every format: classes, codec and preprocessing."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from keras_ese.inference.robust_levels import measure_robust_levels
from keras_ese.shapes.codec import Codec

# The "levels" of an image are the two intensities that normalization maps to 0 and 1. They are
# measured on a square grid of pixels with this side length.
LEVEL_SAMPLE_GRID_SIZE = 128
# For "stretch": the fractions of the sampled values below the low level and above the high level.
LEVEL_TAIL_FRACTIONS = (0.01, 0.001)
# Dark values are frequent, so a strided subsample is sufficient for the low percentile.
LOW_PERCENTILE_STRIDE = 13
# For "fixed": the maximum values of float, 8-bit, 12-bit and 16-bit images.
BIT_DEPTH_MAX_VALUES = (1.0, 255.0, 4095.0, 65535.0)
# Normalized intensities are clipped, so that very bright debris does not dominate the activations.
INTENSITY_LIMITS = (-1.0, 4.0)
# `max_detections` is a limit per this many pixels of network input.
DETECTION_AREA = 512 * 512


@dataclass(frozen=True)
class InputScaling:
    """The resizing and normalization that convert an image to the network input.

    Attributes:
        long_side: If set, every image is resized so that its longer side has this many pixels.
        scale: If `long_side` is not set, every image is resized by this factor.
        channels: The channel count of the network input.
        intensity: `"fixed"` divides by the maximum value of the image's bit depth. `"stretch"`
            maps the 1st and 99.9th percentiles of each image to 0 and 1. `"robust"` maps the
            background to 0 and the brightest objects to 1, and ignores artifacts.
        per_channel: Whether each channel is a stain that is normalized with its own levels.
        source_channels: The channels that were selected from the training images, if any. They
            are the default selection in inference.
        channels_are_pages: Whether `source_channels` index the pages of a grayscale stack.
    """

    long_side: int | None = None
    scale: float = 1.0
    channels: int = 3
    intensity: Literal["fixed", "stretch", "robust"] = "fixed"
    per_channel: bool = False
    source_channels: tuple[int, ...] | None = None
    channels_are_pages: bool = False

    @property
    def converts_channels(self) -> bool:
        """Whether the inference graph takes both grayscale and RGB, and converts between them."""
        return self.channels in (1, 3) and not self.per_channel

    @property
    def levels_shape(self) -> tuple[int, ...]:
        """The shape of the levels: `(2,)`, or `(2, channels)` if `per_channel` is true."""
        return (2, self.channels) if self.per_channel else (2,)

    def create_plane_scaling(self) -> InputScaling:
        """Create the scaling that normalizes one channel of a `per_channel` input."""
        return replace(self, channels=1, per_channel=False)

    def compute_resize_factor(self, height: int, width: int) -> float:
        """Compute the ratio of the network input's size to the size of the original image."""
        return self.long_side / max(height, width) if self.long_side else self.scale

    def measure_levels(self, pixels: np.ndarray) -> np.ndarray:
        """Measure the intensities that normalization maps to 0 and 1, as the inference graph does.

        Args:
            pixels: The image, of shape `(height, width, channels)`.

        Returns:
            The low and the high level, as a float32 array of shape `levels_shape`.
        """
        if self.per_channel:
            planes = np.split(pixels, self.channels, axis=2)
            return np.stack(list(map(self.create_plane_scaling().measure_levels, planes)), axis=1)
        if self.intensity == "robust":
            resize_factor = self.compute_resize_factor(*pixels.shape[:2])
            return measure_robust_levels(pixels, resize_factor, self.channels)
        rows, columns = (
            np.arange(LEVEL_SAMPLE_GRID_SIZE) * length // LEVEL_SAMPLE_GRID_SIZE
            for length in pixels.shape[:2]
        )
        sample = pixels[rows[:, None], columns].astype(np.float32)
        if self.intensity == "fixed":
            max_value = sample.max()
            high_level = next(
                (limit for limit in BIT_DEPTH_MAX_VALUES if max_value <= limit), max_value
            )
            return np.array([0, high_level], np.float32)

        if self.channels == 1:
            values = sample.mean(axis=-1).ravel()
        else:
            values = np.broadcast_to(sample, (*sample.shape[:2], self.channels)).ravel()
        strided_values = values[::LOW_PERCENTILE_STRIDE]
        low_fraction, high_fraction = LEVEL_TAIL_FRACTIONS
        low_level = np.sort(strided_values)[int(low_fraction * len(strided_values))]
        high_level = np.sort(values)[-1 - int(high_fraction * len(values))]
        return np.array([low_level, high_level])


@dataclass(frozen=True)
class ModelInfo:
    """The metadata that is required to run a model and to interpret its outputs.

    Attributes:
        class_names: The name of each class, indexed by label.
        category_ids: The id of each class in the training annotations, indexed by label.
        codec: The codec that decodes predicted coefficients to polygons.
        scaling: The preprocessing of input images.
        min_score: The default score threshold.
        max_detections: The maximum number of detections that one pass of the inference graph
            returns per 512 x 512 pixels of network input, or `None` if it has no limit.
            `segment` divides an image that approaches the limit into tiles.
        largest_object: The longest side of any training object, in pixels of the network input.
            Tiles overlap by more than this length.
    """

    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]
    codec: Codec
    scaling: InputScaling = InputScaling()
    min_score: float = 0.3
    max_detections: int | None = None
    largest_object: int = 128

    def map_class_names(self, class_names: Sequence[str]) -> np.ndarray:
        """Map the class names of a dataset to the labels of this model.

        If the dataset and the model each have one class, they match regardless of their names.

        Returns:
            An int32 array with one label per name, or -1 where the model has no such class.
        """
        if len(class_names) == len(self.class_names) == 1:
            return np.zeros(1, np.int32)
        label_by_name = {name: label for label, name in enumerate(self.class_names)}
        return np.array([label_by_name.get(name, -1) for name in class_names], np.int32)

    def get_config(self) -> dict[str, Any]:
        """Return the metadata as a JSON-serializable dictionary."""
        # Default channel fields are omitted, so that stored fingerprints of this config stay valid.
        scaling = {
            name: value
            for name, value in asdict(self.scaling).items()
            if value or name not in ("per_channel", "source_channels", "channels_are_pages")
        }
        return vars(self) | {
            "class_names": list(self.class_names),
            "category_ids": list(self.category_ids),
            "codec": self.codec.get_config(),
            "scaling": scaling,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> ModelInfo:
        """Create the metadata from the output of `get_config`."""
        source_channels = tuple(config["scaling"].get("source_channels", ())) or None
        deserialized_fields: dict[str, Any] = {
            "class_names": tuple(config["class_names"]),
            "category_ids": tuple(config["category_ids"]),
            "codec": Codec.from_config(config["codec"]),
            "scaling": InputScaling(**config["scaling"] | {"source_channels": source_channels}),
        }
        return cls(**(config | deserialized_fields))
