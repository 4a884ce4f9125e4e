"""Training batches. Outlines are augmented first, and then encoded as targets."""

import itertools

import cv2
import numpy as np
import tensorflow as tf

from keras_ese.data import Dataset
from keras_ese.data.sample import IGNORE_LABEL
from keras_ese.errors import ConfigError, DataError
from keras_ese.inference.model_info import ModelInfo
from keras_ese.shapes.geometry import Polygons, compute_ragged_indices
from keras_ese.training.augmentation.artifacts import add_artifacts
from keras_ese.training.augmentation.copy_paste import Crop, paste_instance
from keras_ese.training.augmentation.flip_labels import compute_flipped_labels
from keras_ese.training.augmentation.transforms import Augmenter
from keras_ese.training.options import BatchOptions
from keras_ese.training.sample_cache import ResizedSample, SampleCache

type Batch = tuple[np.ndarray, dict[str, np.ndarray]]

# With this minimum, `epochs=30` is enough training even for a dataset of a few images.
_MIN_STEPS_PER_EPOCH = 50
# A clipped instance remains a target if it keeps this many pixels, or half of its area.
_MIN_CLIPPED_AREA = 6.0
# The fraction of crops that are synthetic background, unless the model has `intensity="fixed"`.
_BACKGROUND_CROP_PROBABILITY = 0.015
# With a median of at most this many instances per image, a batch has few targets without pasting.
_MAX_SPARSE_INSTANCE_COUNT = 2
_MAX_OUTLINE_POINTS = 192
_ARTIFACT_PROBABILITY = 0.25


class BatchGenerator:
    """A source of square crops and their targets. A batch depends only on the seed and its index.

    Args:
        dataset: The training images.
        info: The classes, codec and input preprocessing of the model.
        pieces: The `merge_pieces` mode for instances that consist of several polygons.
        finest_stride: The smallest stride of the model's detection maps, in network pixels.
        options: The requested options. Those that are `None` are derived from the data.

    Attributes:
        options: The options, with the derived values filled in.

    Raises:
        DataError: If `dataset` is empty, or has instances of a class that the model lacks.
        ConfigError: If `options.flip` is true and a left or right class has no counterpart.
    """

    def __init__(
        self,
        dataset: Dataset,
        info: ModelInfo,
        pieces: str,
        finest_stride: int,
        options: BatchOptions,
    ) -> None:
        if not len(dataset):
            raise DataError("`dataset` has no images. Pass a dataset with 1 or more images.")
        self._codec = info.codec
        self._finest_stride = finest_stride
        self._samples = SampleCache(dataset, _build_label_map(dataset, info), info.scaling, pieces)
        self._flipped_labels = compute_flipped_labels(info.class_names, options.flip_pairs)
        options = _resolve_augmentation_options(options, dataset, info, self._flipped_labels)
        self._augmenter = _create_augmenter(options, info)
        self._paste_count = options.paste if options.augment and options.paste else 0
        self._artifact_probability = options.artifacts if options.augment else 0

        # A large image contains many crops. The square root keeps small images from being rare.
        image_areas = self._samples.image_sizes.prod(axis=1)
        crops_per_image = np.maximum(image_areas / self._augmenter.crop_size**2, 1)
        sampling_weights = np.sqrt(crops_per_image)
        self._cumulative_probabilities = sampling_weights.cumsum()[:-1] / sampling_weights.sum()

        steps_per_epoch = int(np.ceil(crops_per_image.sum() / options.batch_size))
        if options.augment:
            steps_per_epoch = max(steps_per_epoch, _MIN_STEPS_PER_EPOCH)
        self.options = options.with_defaults(steps_per_epoch=steps_per_epoch)

    def as_tf_dataset(self, first_epoch: int = 0) -> tf.data.Dataset:
        """Create a dataset that yields one epoch of batches each time it is iterated.

        With `augment=True`, each iteration yields new batches. Otherwise all epochs are identical.

        Args:
            first_epoch: The index of the epoch that the first iteration yields.
        """
        step_count = self.options.steps_per_epoch or 0
        epoch_indices = itertools.count(first_epoch)
        images, targets = self.generate_batch(0)
        target_specs = {
            name: tf.TensorSpec((len(images), None, *values.shape[2:]), values.dtype)
            for name, values in targets.items()
        }
        batch_spec = (tf.TensorSpec(images.shape), target_specs)
        flat_specs = tf.nest.flatten(batch_spec)

        def start_epoch() -> np.int64:
            return np.int64(next(epoch_indices) * step_count if self.options.augment else 0)

        @tf.autograph.experimental.do_not_convert
        def list_batch_indices(_: tf.Tensor) -> tf.data.Dataset:
            first_index = tf.ensure_shape(tf.numpy_function(start_epoch, [], tf.int64), ())
            return tf.data.Dataset.range(first_index, first_index + step_count)

        @tf.autograph.experimental.do_not_convert
        def load_batch(batch_index: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            tensors = tf.numpy_function(
                lambda index: tf.nest.flatten(self.generate_batch(int(index))),
                [batch_index],
                [spec.dtype for spec in flat_specs],
            )
            for tensor, spec in zip(tensors, flat_specs, strict=True):
                tensor.set_shape(spec.shape)
            return tf.nest.pack_sequence_as(batch_spec, tensors)

        # `from_generator` would lower glibc's trim threshold for the whole process. Every large
        # tensor is then mapped and zeroed anew in each training step.
        dataset = tf.data.Dataset.range(1).flat_map(list_batch_indices).map(load_batch)
        return dataset.apply(tf.data.experimental.assert_cardinality(step_count)).prefetch(2)

    def generate_batch(self, batch_index: int) -> Batch:
        """Generate the batch with the given index.

        Returns:
            `(images, targets)`. `images` is a normalized float32 array of shape
            `(batch_size, crop_size, crop_size, channels)`. `targets` has the columns of
            `InstanceTargets`, each of shape `(batch_size, max_instance_count, ...)` and padded with
            -1, and `"ignored"`, a mask of the crowd regions at the finest stride, of shape
            `(batch_size, map_size, map_size, 1)`.
        """
        augmenter = self._augmenter
        batch_size, crop_size = self.options.batch_size, augmenter.crop_size
        map_size = crop_size // self._finest_stride
        rng = np.random.default_rng([self.options.seed, batch_index])
        images = np.empty(
            (batch_size, crop_size, crop_size, augmenter.scaling.channels), np.float32
        )
        ignore_masks = np.zeros((batch_size, map_size, map_size, 1), np.float32)
        outlines, labels = [], []
        for image_index in range(batch_size):
            crop = self._generate_crop(rng)
            for _ in range(self._paste_count):
                crop = paste_instance(crop, augmenter, *self._sample_source(rng), rng)
            if self._artifact_probability and rng.random() < self._artifact_probability:
                crop = add_artifacts(crop, rng)
            images[image_index] = crop.pixels
            outlines.append(crop.outlines)
            labels.append(crop.labels)
            for crowd_region in crop.crowd_regions:
                vertices = np.rint(crowd_region / self._finest_stride - 0.5).astype(np.int32)
                cv2.fillPoly(ignore_masks[image_index], [vertices], 1)
        return images, self._encode_targets(outlines, labels) | {"ignored": ignore_masks}

    def _generate_crop(self, rng: np.random.Generator) -> Crop:
        augmenter = self._augmenter
        uses_backgrounds = augmenter.color and augmenter.scaling.intensity != "fixed"
        if uses_backgrounds and rng.random() < _BACKGROUND_CROP_PROBABILITY:
            pixels = augmenter.generate_background(rng)
            return Crop(pixels, Polygons.from_arrays([]), np.zeros(0, int), [])
        sample, transform, labels = self._sample_source(rng)
        overlaps_crop = _find_boxes_in_crop(sample.boxes, transform, augmenter.crop_size)
        return Crop(
            pixels=augmenter.render_crop(sample, transform, rng),
            outlines=sample.outlines.take(overlaps_crop).transform(transform),
            labels=labels[overlaps_crop],
            crowd_regions=list(sample.crowd_regions.transform(transform)),
        )

    def _sample_source(
        self, rng: np.random.Generator
    ) -> tuple[ResizedSample, np.ndarray, np.ndarray]:
        """Return a random sample, a random transform, and the labels under that transform."""
        sample = self._samples[int(np.searchsorted(self._cumulative_probabilities, rng.random()))]
        transform = self._augmenter.sample_affine_transform(sample, rng)
        is_flipped = np.linalg.det(transform[:, :2]) < 0
        labels = self._flipped_labels[sample.labels] if is_flipped else sample.labels
        return sample, transform, labels

    def _encode_targets(
        self, outlines: list[Polygons], labels: list[np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Clip the outlines of each crop, and compute the padded columns of `InstanceTargets`."""
        crop_size = self._augmenter.crop_size
        unclipped = Polygons(
            np.concatenate([crop_outlines.points for crop_outlines in outlines]),
            np.concatenate([crop_outlines.counts for crop_outlines in outlines]),
        )
        polygons, instance_indices = unclipped.clip(crop_size, crop_size)
        areas = polygons.compute_areas()
        min_areas = np.clip(unclipped.compute_areas()[instance_indices] / 2, 0.1, _MIN_CLIPPED_AREA)
        is_target = areas > min_areas
        polygons = polygons.take(is_target).orient_clockwise()
        instance_indices = instance_indices[is_target]

        centers, scales, signatures = self._codec.compute_signatures(polygons)
        point_count = min(2 * self._codec.num_points, _MAX_OUTLINE_POINTS)
        columns = {
            "labels": np.concatenate(labels)[instance_indices],
            "boxes": polygons.compute_boxes(),
            "areas": areas[is_target],
            "centers": centers,
            "signatures": centers[..., None] + scales[..., None] * signatures.transpose(0, 2, 1),
            "outlines": polygons.resample(point_count).transpose(0, 2, 1),
        }
        batch_size = len(labels)
        image_indices = np.repeat(np.arange(batch_size), list(map(len, labels)))[instance_indices]
        return _pad_columns(columns, np.bincount(image_indices, minlength=batch_size))


def _build_label_map(dataset: Dataset, info: ModelInfo) -> np.ndarray:
    """Return the model's label for each class of `dataset`, matched by name."""
    label_map = info.map_class_names(dataset.class_names)
    labels = np.unique(np.concatenate([sample.labels for sample in dataset]))
    for label in labels[labels != IGNORE_LABEL]:
        if label_map[label] < 0:
            raise DataError(
                f"The model has no class {dataset.class_names[label]!r}, which `dataset` contains. "
                "To train on new classes, use Segmenter.for_dataset(dataset, start_from=model)."
            )
    return label_map


def _resolve_augmentation_options(
    options: BatchOptions, dataset: Dataset, info: ModelInfo, flipped_labels: np.ndarray
) -> BatchOptions:
    """Derive the crop size and the augmentation strengths that `options` leaves as `None`."""
    unpaired_classes = [info.class_names[label] for label in np.flatnonzero(flipped_labels < 0)]
    if options.flip and unpaired_classes:
        raise ConfigError(
            f"flip=True would mislabel {unpaired_classes[0]!r}, which has no mirrored class. "
            "Pair it with a class in `flip_pairs`, or set flip=False."
        )
    has_directional_classes = (flipped_labels != np.arange(len(flipped_labels))).any()
    is_sparse = np.median([len(sample.labels) for sample in dataset]) <= _MAX_SPARSE_INSTANCE_COUNT
    long_side = info.scaling.long_side
    crop_size = 0.8 * long_side if long_side else np.clip(1.25 * info.largest_object, 128, 512)
    return options.with_defaults(
        crop_size=int(np.ceil(crop_size / 32)) * 32,
        flip=not unpaired_classes,
        zoom=1.7 if is_sparse else 1.4,
        paste=int(is_sparse),
        artifacts=_ARTIFACT_PROBABILITY if info.scaling.intensity == "robust" else 0.0,
        rotation=10.0 if long_side or has_directional_classes else 180.0,
    )


def _create_augmenter(options: BatchOptions, info: ModelInfo) -> Augmenter:
    strengths = {"flip", "rotation", "zoom", "color"} if options.augment else set()
    return Augmenter(info.scaling, **options.model_dump(include={"crop_size", *strengths}))


def _find_boxes_in_crop(boxes: np.ndarray, transform: np.ndarray, crop_size: int) -> np.ndarray:
    """Return a boolean mask of the boxes whose bounds overlap the crop after `transform`."""
    linear, translation = transform[:, :2], transform[:, 2]
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2 @ linear.T + translation
    half_extents = (boxes[:, 2:] - boxes[:, :2]) / 2 @ np.abs(linear).T
    return (np.abs(centers - crop_size / 2) < half_extents + crop_size / 2).all(axis=1)


def _pad_columns(
    columns: dict[str, np.ndarray], instance_counts: np.ndarray
) -> dict[str, np.ndarray]:
    """Convert `(instance_count, ...)` arrays to `(batch_size, max_instance_count, ...)` arrays."""
    indices = compute_ragged_indices(instance_counts)
    leading_shape = (len(instance_counts), max(1, int(instance_counts.max())))
    padded_columns = {}
    for name, values in columns.items():
        dtype = np.int32 if name == "labels" else np.float32
        padded_columns[name] = np.full((*leading_shape, *values.shape[1:]), -1, dtype)
        padded_columns[name][indices] = values
    return padded_columns
