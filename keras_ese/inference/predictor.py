"""The base class of all runtimes, which decodes, tiles and downscales images for inference."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from keras_ese.common.concurrency import prefetch_map
from keras_ese.errors import ConfigError
from keras_ese.imaging.decoding import ImageSource
from keras_ese.inference.channel_selection import ModelInput, read_model_input
from keras_ese.inference.detection_limit import is_near_limit, run_below_limit
from keras_ese.inference.downscaling import run_downscaled
from keras_ese.inference.model_info import InputScaling, ModelInfo
from keras_ese.inference.tiling import Columns, requires_tiling, run_tiled
from keras_ese.results.instances import COLUMN_NAMES, Instances
from keras_ese.results.source_image import read_measured_channels

# The value of `levels` for which the inference graph measures the levels of its input.
AUTO_LEVELS = np.full(2, np.nan, np.float32)


def create_auto_levels(scaling: InputScaling) -> np.ndarray:
    """Repeat `AUTO_LEVELS` to the shape `scaling.levels_shape`."""
    return np.resize(AUTO_LEVELS, scaling.levels_shape)


class ImageRequest(NamedTuple):
    """An image, with the `page` and `channels` arguments of `Predictor.segment`."""

    source: ImageSource
    page: int | None
    channels: Sequence[int] | None


class Predictor:
    """A model that segments images. Each runtime is a subclass that provides `info` and `run`.

    Attributes:
        info: The model's classes, codec, preprocessing and default score threshold.
    """

    info: ModelInfo
    # Below this resize factor, `run_downscaled` is faster than resizing in the inference graph.
    downscale_threshold = 0.4

    def run(self, pixels: np.ndarray, min_score: float, levels: np.ndarray) -> Columns:
        """Run the inference graph once, without tiling.

        Args:
            pixels: The selected channels of the image, of shape `(height, width, channels)`.
            min_score: The score threshold.
            levels: The intensities to normalize to 0 and 1, or the result of `create_auto_levels`.

        Returns:
            An array for each of `COLUMN_NAMES`, with one row per detection and no padding.
        """
        raise NotImplementedError

    @overload
    def segment(  # type: ignore[overload-overlap]
        self,
        images: ImageSource,
        min_score: float | None = None,
        *,
        channels: Sequence[int] | None = None,
        page: int | None = None,
    ) -> Instances: ...

    @overload
    def segment(
        self,
        images: Iterable[ImageSource],
        min_score: float | None = None,
        *,
        channels: Sequence[int] | None = None,
        page: int | None = None,
    ) -> list[Instances]: ...

    def segment(
        self,
        images: Any,
        min_score: float | None = None,
        *,
        channels: Sequence[int] | None = None,
        page: int | None = None,
    ) -> Instances | list[Instances]:
        """Detect and outline the objects in one image or in several.

        Images may have any size. Large images are tiled or downscaled automatically.

        Args:
            images: One image, as a path, the bytes of an image file, a Pillow image, or an array
                of shape `(height, width)` or `(height, width, channels)` in RGB order. For several
                images, an iterable of those, or an array of rank 4.
            min_score: The score threshold, from 0 to 1. The default is `info.min_score`, which
                `MaskAP` tunes on the validation set.
            channels: The zero-based channels to segment. The default is the selection that the
                model was trained with, or else the whole image. For a grayscale stack without
                `page`, they index the pages.
            page: The zero-based page to read. It is required for a multi-page file.

        Returns:
            The `Instances` of one image, or a list of them for several images. Coordinates are in
            pixels of the original image.

        Raises:
            ImageError: If an image cannot be read, or its channels do not suit the model, such as
                several stains for a one-channel model.
            ConfigError: If `min_score` is out of range.
            ModelError: If even the smallest tile has more objects than `info.max_detections`.

        Example:
            ```python
            instances = model.segment("cells.png", min_score=0.5)
            print(len(instances), instances.areas)
            ```
        """
        if min_score is not None and not 0 <= min_score <= 1:
            raise ConfigError(f"`min_score` must be from 0 to 1. Received: min_score={min_score}.")
        if _is_image_batch(images):
            requests = (ImageRequest(image, page, channels) for image in images)
            return self._segment_many(requests, min_score)
        return self._segment_one(ImageRequest(images, page, channels), min_score)

    def _segment_one(self, image: ImageRequest, min_score: float | None) -> Instances:
        return self._segment_input(image, self._read_input(image), min_score)

    def _segment_many(
        self, images: Iterable[ImageRequest], min_score: float | None
    ) -> list[Instances]:
        decoded_images = prefetch_map(lambda image: (image, self._read_input(image)), images)
        return [
            self._segment_input(image, model_input, min_score)
            for image, model_input in decoded_images
        ]

    def _read_input(self, image: ImageRequest) -> ModelInput:
        return read_model_input(self.info.scaling, *image)

    def _resolve_min_score(self, min_score: float | None) -> float:
        """Return `min_score`, or the model's default if it is `None`."""
        return self.info.min_score if min_score is None else min_score

    def _segment_input(
        self, image: ImageRequest, model_input: ModelInput, min_score: float | None
    ) -> Instances:
        """Segment `model_input`, which was decoded from `image`."""
        pixels, channels = model_input
        detections = self._detect_all(pixels, self._resolve_min_score(min_score))
        source = image.source
        if not isinstance(source, str | Path | bytes):
            source = read_measured_channels(source, None, channels)
        height, width = pixels.shape[:2]
        return self._build_instances(
            ImageRequest(source, image.page, channels), detections, (height, width)
        )

    def _detect_all(self, pixels: np.ndarray, min_score: float) -> Columns:
        """Run the inference graph on `pixels`, with tiling or downscaling if required."""
        scaling = self.info.scaling
        height, width = pixels.shape[:2]
        resize_factor = scaling.compute_resize_factor(height, width)

        def run_complete(region: np.ndarray, levels: np.ndarray) -> Columns:
            detections = self.run(region, min_score, levels)
            if not is_near_limit(detections, self.info, region.shape[:2]):
                return detections
            levels = scaling.measure_levels(pixels)
            return run_below_limit(
                lambda tile: self.run(tile, min_score, levels), region, self.info, detections
            )

        if requires_tiling(self.info, height, width):
            levels = scaling.measure_levels(pixels)
            detections = run_tiled(lambda tile: run_complete(tile, levels), pixels, self.info)
        elif scaling.long_side and resize_factor < self.downscale_threshold:
            levels = scaling.measure_levels(pixels)
            detections = run_downscaled(
                lambda resized: run_complete(resized, levels), pixels, scaling.long_side
            )
        else:
            detections = run_complete(pixels, create_auto_levels(scaling))
        return detections

    def _build_instances(
        self, image: ImageRequest, detections: Columns, image_size: tuple[int, int]
    ) -> Instances:
        """Combine the detections with the model's metadata and the image's path or content."""
        source: Any = image.source
        is_path = isinstance(source, str | Path)
        return Instances(
            **{name: detections[name] for name in COLUMN_NAMES},
            codec=self.info.codec,
            class_names=self.info.class_names,
            category_ids=self.info.category_ids,
            image_size=image_size,
            source=Path(source) if is_path else None,
            image=None if is_path else source,
            page=image.page,
            channels=None if image.channels is None else tuple(image.channels),
        )


def _is_image_batch(images: object) -> bool:
    if isinstance(images, str | bytes) or not isinstance(images, Iterable):
        return False
    return not hasattr(images, "shape") or len(images.shape) >= 4
