"""The `Dataset` class: a sequence of labeled images with their class names."""

import gc
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import overload

import numpy as np
from PIL import Image

from keras_ese.common.notebook import encode_png
from keras_ese.data.builder import DatasetBuilder
from keras_ese.data.discovery import FORMAT_READERS, discover_labels
from keras_ese.data.duplicates import compute_group_keys
from keras_ese.data.faults import Fault, summarize_faults
from keras_ese.data.mask_values import convert_to_instance_ids, encode_mask_values
from keras_ese.data.sample import IGNORE_LABEL, Sample, describe_size_mismatch
from keras_ese.errors import ConfigError, DataError, ImageError
from keras_ese.imaging.decoding import read_image
from keras_ese.imaging.drawing import draw_outlines
from keras_ese.imaging.grid import draw_image_grid
from keras_ese.shapes.pieces import merge_pieces

logger = logging.getLogger(__name__)

_THUMBNAIL_LONG_SIDE = 256
_PLOT_COLUMN_COUNT = 4


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Sequence[Sample]):
    """An immutable sequence of `Sample` objects for instance segmentation.

    Create one with `Dataset.load` or `Dataset.from_arrays`. An integer index returns a `Sample`.
    A slice, a sequence of indices or a Boolean mask returns a `Dataset`.

    Attributes:
        samples: The labeled images.
        class_names: The unique class names, which the samples' `labels` index.
        category_ids: The ID of each class in the annotation file, or else its 1-based index.
        faults: The problems that loading found, such as skipped annotations and missing images.
        format: The annotation format that was read, or `"arrays"` for an in-memory dataset.
        split_name: The name of the predefined split that was read, if any.

    Example:
        ```python
        dataset = ese.Dataset.load("leaves")
        train, val = dataset.split(0.2, seed=0)
        image, masks = train[0].image(), train[0].rles()
        ```
    """

    samples: Sequence[Sample]
    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]
    faults: Sequence[Fault] = ()
    format: str = "arrays"
    split_name: str | None = None

    @classmethod
    def load(
        cls,
        path: str | Path,
        split: str | None = None,
        *,
        format: str | None = None,
        page: int | None = None,
        channels: Sequence[int] | None = None,
        keep_missing: bool = False,
    ) -> Dataset:
        """Load a dataset in the layout that its annotation tool exported.

        Unusable annotations and images are skipped, counted in one warning and listed in `faults`.
        Pixels are decoded later, by `Sample.image`.

        Args:
            path: A dataset directory or an annotation file.
            split: The predefined split to load, such as `"val"`. The default is `"train"`, or the
                only split. Splits are never merged.
            format: `"coco"`, `"cvat"`, `"labelme"`, `"via"`, `"yolo"`, `"voc"`, `"isat"`,
                `"label_studio"`, `"geojson"`, `"imagej"`, `"cityscapes"`, `"ctc"` or
                `"label_images"`. By default it is detected; set it if `path` has several formats.
            page: The 0-based page to read from each image that is a stack. By default, a stack
                whose label image is a stack too gives one sample for each page.
            channels: The indices of the channels to read. The default is all of them. A model
                that is created for the dataset stores this selection.
            keep_missing: Whether to keep the samples whose image file is missing. If all image
                files are missing, the samples are kept in either case.

        Returns:
            The samples of the split.

        Raises:
            ConfigError: If `format` is unknown.
            DataError: If `path` has no usable labels in `split`, or a label file is malformed.

        Example:
            ```python
            train = ese.Dataset.load("coco")
            val = ese.Dataset.load("coco", split="val")
            ```
        """
        labels = discover_labels(path, format)
        split, label_files = labels.select_split(split)
        builder = DatasetBuilder(page)
        with _disable_garbage_collection():
            FORMAT_READERS[labels.format].read_labels(label_files, labels.directory, builder)
            samples = builder.build_samples(channels, keep_missing)
        class_names, category_ids = zip(*builder.resolve_classes().values(), strict=True)
        faults = builder.faults
        if not samples or (faults and not any(len(sample.labels) for sample in samples)):
            raise DataError(f"{path} has no usable labels.\n{summarize_faults(faults)}".strip())
        if faults:
            summary = summarize_faults(faults)
            logger.warning("%s has faults. Run `keras-ese check` to list all.\n%s", path, summary)
        return cls(samples, class_names, category_ids, faults, labels.format, split)

    @staticmethod
    def splits(path: str | Path, *, format: str | None = None) -> tuple[str, ...]:
        """List the predefined splits of a dataset without loading it.

        Args:
            path: A dataset directory or an annotation file.
            format: The annotation format, as in `load`.

        Returns:
            The split names, such as `("train", "val")`, or `()` if there are fewer than two.

        Raises:
            ConfigError: If `format` is unknown.
            DataError: If `path` does not exist or contains no labels.
        """
        return discover_labels(path, format).list_splits()

    @classmethod
    def from_arrays(
        cls,
        images: Iterable[np.ndarray],
        label_images: Iterable[np.ndarray],
        classes: Iterable[Mapping[int, int]] | None = None,
        class_names: Sequence[str] | None = None,
        *,
        channels: Sequence[int] | None = None,
    ) -> Dataset:
        """Create an in-memory dataset from images and label images.

        Args:
            images: Arrays of shape `(height, width)` or `(height, width, channels)`.
            label_images: For each image, a `(height, width)` integer array in which each instance
                has its own ID and the background is 0. Negative values form an ignore region.
            classes: For each image, a mapping from instance ID to class index. By default every
                instance has class 0.
            class_names: The name of each class index. The default is `["object"]` for one class,
                and `["class_0", "class_1", ...]` for several.
            channels: The indices of the channels to read, as in `load`. Without it, the fourth of
                four uint8 channels is dropped as alpha.

        Returns:
            A dataset with one sample per image, whose image IDs start at 1.

        Raises:
            DataError: If the arguments differ in length, a label image is invalid or differs in
                size from its image, or an instance has no valid class index.

        Example:
            ```python
            label_image = np.zeros((64, 64), np.int32)
            label_image[10:30, 20:40] = 1
            dataset = ese.Dataset.from_arrays([np.zeros((64, 64), np.uint8)], [label_image])
            ```
        """
        images, label_images = list(images), list(label_images)
        class_maps = [None] * len(label_images) if classes is None else list(classes)
        if not len(images) == len(label_images) == len(class_maps):
            raise DataError(
                "`images`, `label_images` and `classes` must have the same length. Received: "
                f"{len(images)} images, {len(label_images)} label images and "
                f"{len(class_maps)} class mappings."
            )
        if class_names is None:
            class_names = _make_default_class_names(class_maps)
        rows = zip(images, label_images, class_maps, strict=True)
        samples = [
            _make_array_sample(index, image, label_image, class_map, len(class_names), channels)
            for index, (image, label_image, class_map) in enumerate(rows)
        ]
        return cls(samples, tuple(class_names), tuple(range(1, len(class_names) + 1)))

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Dataset: ...
    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Sample | Dataset:
        """Return a sample for an integer, or a subset for a slice, indices or a Boolean mask."""
        if isinstance(index, int | np.integer):
            return self.samples[index]
        return replace(self, samples=[self.samples[row] for row in np.arange(len(self))[index]])

    def __repr__(self) -> str:
        instance_count = sum(int((sample.labels != IGNORE_LABEL).sum()) for sample in self)
        class_count = len(self.class_names)
        return f"Dataset({len(self)} images, {instance_count} objects, {class_count} classes)"

    def plot(self, count: int = 8) -> Image.Image:
        """Draw a grid of evenly spaced samples with the outlines of their instances.

        Args:
            count: The maximum number of samples to draw.

        Returns:
            An RGB image. If the dataset has several classes, the outlines are colored by class.

        Raises:
            ImageError: If an image cannot be read.
        """
        stride = max(1, len(self) // count)
        thumbnails = []
        for sample in self[::stride][:count]:
            is_object = sample.labels != IGNORE_LABEL
            instances = list(compress(sample.pieces(), is_object))
            outlines = [piece for pieces in instances for piece in pieces]
            labels = np.repeat(sample.labels[is_object], [len(pieces) for pieces in instances])
            color_indices = labels if len(self.class_names) > 1 else None
            zoom = _THUMBNAIL_LONG_SIDE / max(sample.height, sample.width)
            thumbnails.append(draw_outlines(sample.image(), outlines, color_indices, zoom=zoom))
        return draw_image_grid(thumbnails, _PLOT_COLUMN_COUNT)

    def _repr_png_(self) -> bytes | None:
        with suppress(ImageError):  # Labels can be loaded without their images.
            return encode_png(self.plot()) if len(self) else None
        return None

    def split(
        self, fraction: float, seed: int = 0, *, group: Callable[[Sample], Hashable] | None = None
    ) -> tuple[Dataset, Dataset]:
        """Split the dataset randomly into a training set and a validation set.

        Args:
            fraction: The approximate fraction of the images to use for validation, exclusively
                between 0 and 1.
            seed: The random seed. A seed produces the same split in every release.
            group: A function that returns a sample's group key, such as its plate, video or
                patient. All samples of a group go to the same set. By default, a group is an
                image with its byte-identical copies and Roboflow's augmented copies. The pages of
                a stack are one group too, unless the dataset has no other image.

        Returns:
            `(train, val)`. Neither is empty, and both keep the order of this dataset.

        Raises:
            ConfigError: If `fraction` is out of range.
            DataError: If there are fewer than two images or groups.

        Example:
            ```python
            train, val = dataset.split(0.2, group=lambda sample: sample.path.parent.name)
            ```
        """
        if not 0 < fraction < 1:
            raise ConfigError(
                f"The validation `fraction` must be between 0 and 1. Received: fraction={fraction}."
            )
        keys = list(map(group, self)) if group else compute_group_keys(self)
        index_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        group_count = len(index_by_key)
        if group_count < 2:
            unit = "groups" if group else "images"
            raise DataError(f"A split needs 2 or more {unit}, but the dataset has {group_count}.")
        group_indices = np.array([index_by_key[key] for key in keys])
        # The legacy generator's stream is the same in every release of NumPy.
        shuffled_groups = np.random.RandomState(seed).permutation(group_count)
        # The last group is excluded so that the training set is never empty.
        cumulative_sizes = np.bincount(group_indices)[shuffled_groups].cumsum()[:-1]
        val_group_count = 1 + np.abs(cumulative_sizes - fraction * len(self)).argmin()
        is_val = np.isin(group_indices, shuffled_groups[:val_group_count])
        return self[~is_val], self[is_val]

    def outlines(self, pieces: str = "join") -> list[np.ndarray]:
        """Collect the outlines of all instances, except crowd regions.

        Args:
            pieces: How to treat an instance with disconnected pieces: `"join"` connects them in
                one outline, `"split"` returns one outline per piece, `"largest"` keeps only the
                largest, and `"dilate"` returns one outline that encloses them all.

        Returns:
            Arrays of shape `(point_count, 2)`, with `x, y` pixel coordinates.

        Raises:
            ConfigError: If `pieces` is unknown.
        """
        return [
            outline
            for sample in self
            for instance_pieces, is_crowd in zip(sample.pieces(), sample.crowd, strict=True)
            if not is_crowd
            for outline in merge_pieces(instance_pieces, pieces)
        ]


def _make_default_class_names(class_maps: Iterable[Mapping[int, int] | None]) -> list[str]:
    """Name each class index up to the largest one in `class_maps`."""
    labels = [label for class_map in class_maps if class_map for label in class_map.values()]
    class_count = 1 + max(labels, default=0)
    return [f"class_{label}" for label in range(class_count)] if class_count > 1 else ["object"]


def _make_array_sample(
    index: int,
    image: np.ndarray,
    label_image: np.ndarray,
    class_map: Mapping[int, int] | None,
    class_count: int,
    channels: Sequence[int] | None,
) -> Sample:
    """Validate the arrays at `index` of the arguments of `from_arrays`, and create their sample."""
    name = f"image {index}"
    pixels = read_image(image, channels=channels)
    instance_ids = convert_to_instance_ids(np.asarray(label_image), name)
    if instance_ids.shape != pixels.shape[:2]:
        raise DataError(f"{name}: {describe_size_mismatch(instance_ids.shape, pixels.shape[:2])}.")
    rle_by_id, ignore_region = encode_mask_values(instance_ids)
    labels = []
    for instance_id in rle_by_id:
        label = 0 if class_map is None else class_map.get(instance_id)
        if label is None or not 0 <= label < class_count:
            raise DataError(
                f"{name}: object {instance_id} needs a class index from 0 to {class_count - 1} "
                f"in `classes`. Received: {label}."
            )
        labels.append(label)
    if ignore_region:
        rle_by_id[IGNORE_LABEL] = ignore_region
        labels.append(IGNORE_LABEL)
    return Sample(
        path=Path(name),
        height=pixels.shape[0],
        width=pixels.shape[1],
        image_id=index + 1,
        labels=np.array(labels, np.int32),
        crowd=np.equal(labels, IGNORE_LABEL),
        regions=list(rle_by_id.values()),
        content=pixels if channels is None else image,
        channels=channels,
    )


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Pause the cycle collector, which is slow while loading allocates millions of containers."""
    was_enabled = gc.isenabled()
    gc.disable()  # Loading creates no reference cycles, so no memory is retained.
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
