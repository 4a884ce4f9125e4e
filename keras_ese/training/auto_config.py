"""Default model options from dataset statistics: input size, strides, refinement and limits."""

from dataclasses import replace
from typing import Any

import numpy as np

from keras_ese.data import Dataset
from keras_ese.errors import ConfigError, DataError
from keras_ese.imaging.metadata import read_image_metadata
from keras_ese.imaging.stains import find_stain_channels
from keras_ese.inference.model_info import DETECTION_AREA, InputScaling, ModelInfo
from keras_ese.models.backbones.hub import IMAGENET_PRESETS, is_hub_preset
from keras_ese.models.detectors import DETECTORS
from keras_ese.models.detectors.target_assignment import LEVEL_SPAN_RANGE
from keras_ese.models.model_weights import PRETRAINED_PATHS
from keras_ese.shapes.codec import Codec
from keras_ese.shapes.geometry import Polygons
from keras_ese.training.options import (
    DEFAULT_BACKBONE,
    MAX_DETECTIONS_LIMIT,
    ModelOptions,
    ResolvedModelOptions,
)

# The maximum numbers of images whose annotations are measured, and whose pixels are decoded.
_MAX_MEASURED_IMAGES = 1000
_MAX_DECODED_IMAGES = 16
# Images of many small instances keep their resolution if the median size is in this range.
_NATIVE_SIZE_RANGE = (10, 40)
# Other images are resized so that their smaller instances have this size in network pixels.
_SMALL_INSTANCE_TARGET_SIZE = 20
_LONG_SIDE_RANGE = (192, 640)


class DatasetStatistics:
    """The statistics that default options depend on, from a subsample of a dataset.

    Args:
        dataset: The training data.
        pieces: The `pieces` option, for instances with several connected components.

    Attributes:
        image_sizes: `(images, 2)` heights and widths, in pixels.
        instance_counts: `(images,)`.
        image_indices: `(instances,)`, the index of each instance's image.
        instance_sizes: `(instances,)` square roots of the areas, in pixels.
        box_sizes: `(instances, 2)` widths and heights, in pixels.
        channel_count: The most channels of a decoded image, or 1 if all have equal channels.
        has_stains: Whether the channels are different stains, not the colors of a photo.
        is_scientific: Whether the images are grayscale, stains or not 8-bit, as from a microscope.

    Raises:
        DataError: If the subsample has no instances.
    """

    def __init__(self, dataset: Dataset, pieces: str) -> None:
        dataset = dataset[:: 1 + len(dataset) // _MAX_MEASURED_IMAGES]
        outlines_by_image = [
            dataset[index : index + 1].outlines(pieces) for index in range(len(dataset))
        ]
        polygons = Polygons.from_arrays(
            [outline for outlines in outlines_by_image for outline in outlines]
        )
        if not len(polygons):
            raise DataError(
                f"None of the {len(dataset)} training images has a labelled object. "
                "Run `keras-ese check` on the dataset to see how its annotations are read."
            )
        boxes = polygons.compute_boxes()
        self.image_sizes = np.array([(sample.height, sample.width) for sample in dataset])
        self.instance_counts = np.array([len(outlines) for outlines in outlines_by_image])
        self.image_indices = np.repeat(np.arange(len(dataset)), self.instance_counts)
        self.instance_sizes = np.sqrt(polygons.compute_areas())
        self.box_sizes = boxes[:, 2:] - boxes[:, :2]
        images = [sample.image() for sample in dataset[:: 1 + len(dataset) // _MAX_DECODED_IMAGES]]
        is_grayscale = all((image[::4, ::4] == image[::4, ::4, :1]).all() for image in images)
        self.channel_count = 1 if is_grayscale else max(image.shape[2] for image in images)
        stain_counts = [len(find_stain_channels(image)) for image in images]
        self.has_stains = self.channel_count not in (1, 3) or bool(np.median(stain_counts) > 1)
        self.is_scientific = (
            is_grayscale or self.has_stains or any(image.dtype != np.uint8 for image in images)
        )

    def compute_resize_factors(self, scaling: InputScaling) -> np.ndarray:
        """Compute each image's ratio of network pixels to original pixels."""
        sizes = self.image_sizes.tolist()
        return np.array([scaling.compute_resize_factor(*size) for size in sizes])


def resolve_model_options(
    dataset: Dataset, codec: Codec | None, options: ModelOptions
) -> tuple[ResolvedModelOptions, ModelInfo]:
    """Set each unspecified option from the dataset.

    Args:
        dataset: The training data.
        codec: The model's codec, or `None` to fit the detector's default codec to `dataset`.
        options: The options that the user specified.

    Returns:
        The resolved options, and the metadata of the model to train.

    Raises:
        ConfigError: If options conflict with each other or with `codec`.
        DataError: If `dataset` has no instances.
    """
    statistics = DatasetStatistics(dataset, options.pieces)
    options = _resolve_pretrained(_resolve_input_options(options, statistics))
    scaling = _add_channel_selection(_create_input_scaling(options), dataset)
    resize_factors = statistics.compute_resize_factors(scaling)
    box_sizes = statistics.box_sizes * resize_factors[statistics.image_indices, None]
    resolved = _resolve_network_options(options, statistics, resize_factors)
    _validate_strides(resolved)
    resolved = _resolve_anchors(resolved, box_sizes)

    codec_options = DETECTORS[resolved.detector].default_codec_options
    codec = codec or Codec.fit(dataset, pieces=resolved.pieces, **codec_options)
    if resolved.shape_loss == "polar_iou" and codec.signature != "radial":
        raise ConfigError(
            "shape_loss='polar_iou' requires a codec with the radial signature. Received: "
            f"signature={codec.signature!r}. Use `Codec.fit(dataset, signature='radial')`."
        )
    info = ModelInfo(
        dataset.class_names,
        dataset.category_ids,
        codec,
        scaling,
        max_detections=resolved.max_detections,
        largest_object=int(box_sizes.max()) + 1,
    )
    return resolved, info


def _resolve_input_options(options: ModelOptions, statistics: DatasetStatistics) -> ModelOptions:
    """Set the input size, `channels`, `intensity` and `per_channel`."""
    if options.long_side and options.scale:
        raise ConfigError(
            "Set either `long_side` or `scale`, not both: each determines the input size. "
            f"Received: long_side={options.long_side}, scale={options.scale}."
        )
    if not (options.long_side or options.scale):
        options = options.with_defaults(**_select_input_size(statistics))
    options = options.with_defaults(
        channels=statistics.channel_count,
        intensity="robust" if statistics.is_scientific else "fixed",
    )
    is_adaptive = options.channels != 1 and options.intensity != "fixed"
    return options.with_defaults(per_channel=statistics.has_stains and is_adaptive)


def _select_input_size(statistics: DatasetStatistics) -> dict[str, float]:
    """Select `scale` for many small instances, whose pixel size is stable, or else `long_side`."""
    long_sides = statistics.image_sizes.max(axis=1)
    relative_sizes = statistics.instance_sizes / long_sides[statistics.image_indices]
    is_crowded = np.median(statistics.instance_counts) >= 20
    if np.median(relative_sizes) < 0.1 and (statistics.is_scientific or is_crowded):
        # The power of 2 nearest to 1 that brings the median size into the native range.
        median_size = np.median(statistics.instance_sizes)
        octaves = np.log2(np.clip(median_size, *_NATIVE_SIZE_RANGE) / median_size)
        return {"scale": float(2 ** (np.sign(octaves) * np.ceil(abs(octaves))))}
    long_side = max(_SMALL_INSTANCE_TARGET_SIZE / np.percentile(relative_sizes, 15), 256)
    long_side = np.clip(min(long_side, 1.5 * np.median(long_sides)), *_LONG_SIDE_RANGE)
    return {"long_side": int(round(long_side / 32) * 32)}


def _create_input_scaling(options: ModelOptions) -> InputScaling:
    assert options.channels and options.intensity  # Set by `_resolve_input_options`.
    return InputScaling(
        options.long_side,
        options.scale or 1.0,
        options.channels,
        options.intensity,
        bool(options.per_channel),
    )


def _add_channel_selection(scaling: InputScaling, dataset: Dataset) -> InputScaling:
    """Store the `channels` that `dataset` was loaded with, if all its samples have the same."""
    sample = dataset[0]
    if not sample.channels or len({tuple(other.channels or ()) for other in dataset}) > 1:
        return scaling
    is_whole_file = sample.page is None and sample.content is None
    return replace(
        scaling,
        source_channels=tuple(map(int, sample.channels)),
        channels_are_pages=is_whole_file and read_image_metadata(sample.path).page_count > 1,
    )


def _resolve_network_options(
    options: ModelOptions, statistics: DatasetStatistics, resize_factors: np.ndarray
) -> ResolvedModelOptions:
    """Set all remaining options except `anchors`."""
    sizes = statistics.instance_sizes * resize_factors[statistics.image_indices]
    small_size, median_size, large_size = np.percentile(sizes, [10, 50, 99])
    min_span, max_span = LEVEL_SPAN_RANGE
    min_stride = next((stride for stride in (16, 8) if small_size >= min_span * stride), 4)
    max_stride = next((stride for stride in (4, 8, 16) if large_size <= max_span * stride), 32)
    if options.long_side and small_size >= 12:  # On photos, stride 4 dominates the run time.
        min_stride = max(min_stride, 8)
    max_stride = max(min_stride, max_stride)

    image_areas = statistics.image_sizes.prod(axis=1) * resize_factors**2
    densities = statistics.instance_counts / np.maximum(image_areas / DETECTION_AREA, 1 / 4)
    detector_class = DETECTORS[options.detector]
    is_sgd = options.optimizer == "sgd"
    # The included weights come from photos, on which a lower rate preserves more of them.
    is_included = options.pretrained and (options.backbone or DEFAULT_BACKBONE) in PRETRAINED_PATHS
    is_fine_tuned = is_included and not statistics.is_scientific
    options = options.with_defaults(
        backbone=DEFAULT_BACKBONE,
        width=48 if options.backbone in (None, DEFAULT_BACKBONE) else 64,
        head_depth=detector_class.default_head_depth,
        shape_loss=detector_class.default_shape_loss,
        learning_rate=1e-2 if is_sgd else 4e-3 if is_fine_tuned else 8e-3,
        weight_decay=1e-4 if is_sgd else 0.05,
        strides=tuple(stride for stride in (4, 8, 16, 32) if min_stride <= stride <= max_stride),
        field_stride=2 if min_stride == 4 and median_size < 40 else 4,
        snap_steps=2 if large_size < 80 else 4,
        max_detections=int(
            np.clip(np.ceil(2 * densities.max() / 100) * 100, 300, MAX_DETECTIONS_LIMIT)
        ),
    )
    # The user's values are already validated.
    values: dict[str, Any] = dict(options)
    return ResolvedModelOptions.model_construct(**values)


def _resolve_pretrained(options: ModelOptions) -> ModelOptions:
    """Set and validate `pretrained`."""
    backbone = options.backbone or DEFAULT_BACKBONE
    has_weights = backbone in PRETRAINED_PATHS or is_hub_preset(backbone)
    if options.pretrained and not has_weights:
        names = ", ".join([*sorted(PRETRAINED_PATHS), *IMAGENET_PRESETS])
        raise ConfigError(
            f"backbone={backbone!r} has no pretrained weights. Omit `pretrained`, or use "
            f"one of these backbones: {names}."
        )
    return options.with_defaults(pretrained=has_weights)


def _validate_strides(options: ResolvedModelOptions) -> None:
    strides = list(options.strides)
    if strides != sorted(set(strides)) or strides[0] > 32:
        raise ConfigError(
            f"`strides` must rise strictly, and start at 32 or less. Received: strides={strides}."
        )
    max_stride = DETECTORS[options.detector].max_stride
    if max_stride is not None and strides[-1] > max_stride:
        raise ConfigError(
            f"detector={options.detector!r} supports no stride above {max_stride}. "
            f"Received: strides={strides}."
        )


def _resolve_anchors(options: ResolvedModelOptions, box_sizes: np.ndarray) -> ResolvedModelOptions:
    """Set and validate `anchors`, if the detector uses them."""
    detector_class = DETECTORS[options.detector]
    if not detector_class.uses_anchors:
        return options
    if options.anchors is None:
        sizes = detector_class.compute_default_anchors(options.strides, box_sizes)
        options = options.with_defaults(anchors=tuple(map(tuple, sizes.round(1).tolist())))
    anchor_count = len(options.anchors or ())
    if not anchor_count or anchor_count % len(options.strides):
        raise ConfigError(
            "`anchors` must have the same number of sizes, at least 1, for each stride. "
            f"Received: {anchor_count} anchors for strides={list(options.strides)}."
        )
    return options
