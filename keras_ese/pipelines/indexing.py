"""Add any supported kind of input to a shape index."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_ese.common.progress import ProgressWrapper
from keras_ese.data import Dataset
from keras_ese.data.inputs import find_inputs
from keras_ese.errors import ConfigError, DataError
from keras_ese.imaging.listing import find_images
from keras_ese.loading import compute_fingerprint, load
from retrieval import ShapeIndex
from retrieval.ingestion import IndexIngester, normalize_fields
from retrieval.inputs import (
    Entry,
    list_image_entries,
    list_prediction_entries,
    list_sample_entries,
    list_shard_entries,
    list_silhouette_entries,
)
from retrieval.prediction_files import find_prediction_file, read_predictions
from retrieval.shards import find_shards
from retrieval.units import validate_scale

if TYPE_CHECKING:
    from keras_ese.inference.predictor import Predictor


def add_to_index(
    index_path: str | Path,
    inputs: str | Path | Sequence[str | Path],
    *,
    model: str | None = None,
    silhouettes: bool = False,
    split: str | None = None,
    min_score: float | None = None,
    descriptor: str | None = None,
    sensitive_to: Sequence[str] | None = None,
    pixel_size: float | None = None,
    unit: str | None = None,
    fields: Mapping[str, Any] | None = None,
    page: int | None = None,
    channels: Sequence[int] | None = None,
    overwrite: bool = False,
    progress: ProgressWrapper = iter,
    load_model: Callable[[str], Predictor] = load,
) -> dict[str, Any]:
    """Add shapes to an index, as the command `index add` does. Unchanged sources are skipped.

    An image is recognized by its content, page and channels. If it is already indexed, it keeps
    its fields and its pixel size unless new ones are given.

    Args:
        index_path: The directory of the index, which is created if it does not exist.
        inputs: Labelled data sets, or output directories of `predict` or `bulk`. With `model` or
            `silhouettes`, they are images or directories of images.
        model: The name or path of a model that detects the instances, as `load` takes it.
        silhouettes: Whether each image is one shape on a plain background.
        split: The split to read from a labelled data set. The default is `"train"`.
        min_score: The score threshold of `model`. The default is the model's own.
        descriptor: For a new index, `"invariant"` or `"coefficients"`.
        sensitive_to: For a new index, any of `"size"`, `"rotation"` and `"mirroring"`.
        pixel_size: The side of a pixel, in `unit`. The default is the calibration of each image.
        unit: The unit of `pixel_size`. The default is the one that the calibrated sources share.
        fields: Metadata to store with every shape, for filters.
        page: The page to read from a stack, counting from 0. With `model`, the default is all.
        channels: The channels to read, counting from 0.
        overwrite: Whether stored shapes are replaced even if they are unchanged, or if another
            model made them.
        progress: Wraps each list of files, to report progress.
        load_model: The function that opens `model`.

    Returns:
        The counts `sources_added`, `sources_replaced`, `sources_unchanged`, `shapes_added` and
        `shapes`, and under `failed` the error message for each file that could not be added.

    Raises:
        ConfigError: The arguments contradict each other.
        DataError: An input has no labels, and neither `model` nor `silhouettes` is given.
    """
    if model and silhouettes:
        raise ConfigError("Give --model or --silhouettes, not both.")
    if min_score is not None and not model:
        raise ConfigError(f"--min-score {min_score} applies only to the detections of --model.")
    if descriptor == "coefficients" and not model and not Path(index_path).exists():
        raise ConfigError("A new index of coefficients needs the codec of --model.")
    validate_scale(pixel_size, unit)
    fields = normalize_fields(fields)
    paths = [Path(inputs)] if isinstance(inputs, str | Path) else list(map(Path, inputs))
    # Data sets and the model are loaded first, so that an error in them creates no index.
    datasets = {} if model or silhouettes else _load_datasets(paths, split, page, channels)
    predictor = load_model(model) if model else None
    fingerprint = compute_fingerprint(model, predictor) if model and predictor else ""
    codec = predictor.info.codec if predictor else None

    def list_entries(path: Path, index: ShapeIndex) -> Iterator[Entry]:
        if predictor:
            images = progress(list(find_inputs([path])))
            yield from list_image_entries(
                images, predictor, fingerprint, min_score=min_score, page=page, channels=channels
            )
        elif silhouettes:
            yield from list_silhouette_entries(progress(find_images(path)), path)
        elif path in datasets:
            yield from list_sample_entries(progress(datasets[path]), datasets[path].class_names)
        elif shard_paths := find_shards(path):
            yield from list_shard_entries(progress(shard_paths), index.descriptor)
        else:
            yield from list_prediction_entries(progress(read_predictions(path)))

    with ShapeIndex(index_path, descriptor, codec, sensitive_to=sensitive_to or None) as index:
        ingester = IndexIngester(
            index, pixel_size=pixel_size, unit=unit, fields=fields, overwrite=overwrite
        )
        ingester.add_entries(*(list_entries(path, index) for path in paths))
        return {
            "sources_added": ingester.added_count,
            "sources_replaced": ingester.replaced_count,
            "sources_unchanged": ingester.unchanged_count,
            "shapes_added": ingester.shape_count,
            "shapes": len(index),
            "failed": ingester.failures,
        }


def _load_datasets(
    paths: list[Path], split: str | None, page: int | None, channels: Sequence[int] | None
) -> dict[Path, Dataset]:
    """Load each of `paths` that is not an output of `predict` or `bulk`."""
    try:
        return {
            path: Dataset.load(path, split, page=page, channels=channels)
            for path in paths
            if not (find_prediction_file(path) or find_shards(path))
        }
    except DataError as error:
        raise DataError(
            f"{error}\nFor images without labels, give --model or --silhouettes."
        ) from error
