"""The stored split of a run, and its reconstruction for a run that has no `split.json`."""

import json
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_ese.common.files import write_atomically
from keras_ese.data import Dataset, Sample
from keras_ese.data.naming_conventions import parse_split_name
from keras_ese.errors import DataError, ImageError, ModelError
from keras_ese.pipelines.training_run.config import RunConfig, read_config
from keras_ese.pipelines.training_run.image_digests import Digests, compute_digests
from keras_ese.pipelines.training_run.run_directory import RunDirectory

FORMAT_VERSION = 1
MAX_VALIDATION_IMAGES = 200

_MAX_SPLIT_ATTEMPTS = 20
_DIGEST_FIELDS = ("train", "validation", "removed_validation")


@dataclass(frozen=True)
class SplitRecord:
    """The content of `split.json`.

    Attributes:
        train: The digests of every image that was ever in the training set.
        validation: The digests of the images on which the scores in the history were computed. It
            is empty if those were training images.
        removed_validation: The digests of validation images that are no longer in the dataset.
        reconstructed: Whether the run started without a stored split.
    """

    train: Digests = frozenset()
    validation: Digests = frozenset()
    removed_validation: Digests = frozenset()
    reconstructed: bool = False

    @property
    def held_out(self) -> Digests:
        """The digests that must never enter the training set."""
        return (self.validation | self.removed_validation) - self.train

    def write_file(self, path: Path) -> None:
        """Replace the file at `path`."""
        values = {"format_version": FORMAT_VERSION, "reconstructed": self.reconstructed}
        digests = {name: sorted(getattr(self, name)) for name in _DIGEST_FIELDS}
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(values | digests, indent=1))

    @classmethod
    def read_file(cls, path: Path) -> SplitRecord:
        """Read the file at `path`.

        Raises:
            ModelError: If the file is corrupt, or is from a newer release.
        """
        try:
            values = json.loads(path.read_bytes())
            if (version := values["format_version"]) > FORMAT_VERSION:
                raise ModelError(
                    f"{path} has format_version={version}, but this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade keras-ese."
                )
            digests = {name: frozenset(values[name]) for name in _DIGEST_FIELDS}
            return cls(**digests, reconstructed=values["reconstructed"])
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(f"{path} is not a valid split file: {error!r}.") from None


def load_split_record(directory: RunDirectory, data: str | Path | None) -> SplitRecord | None:
    """Read the split of a run, or reconstruct it if the run has not stored one.

    Args:
        directory: The run directory.
        data: The dataset to reconstruct the split from if the run's own dataset cannot be read.

    Returns:
        The split, or `None` if the run has not trained yet or there is no dataset to use.
    """
    if directory.split_path.exists():
        return SplitRecord.read_file(directory.split_path)
    if not (directory.config_path.exists() and directory.history_path.exists()):
        return None
    config = read_config(directory.config_path)
    end_time = directory.history_path.stat().st_mtime
    with suppress(DataError, ImageError):
        return _reconstruct_split(config, end_time)
    # A dataset without a train split, or named as a held-out split, is not the moved dataset.
    if data is not None and parse_split_name(Path(data).stem) not in ("val", "test"):
        with suppress(DataError, ImageError):
            return _reconstruct_split(config.model_copy(update={"data": str(data)}), end_time)
    return None


def load_datasets(config: RunConfig) -> tuple[Dataset, Dataset]:
    """Load the default split of `config.data`, and its `val` split, which is empty if absent."""
    dataset = Dataset.load(config.data, page=config.page, channels=config.read_channels)
    if not {"train", "val"} <= set(Dataset.splits(config.data)):
        return dataset, dataset[:0]
    return dataset, Dataset.load(
        config.data, "val", page=config.page, channels=config.read_channels
    )


def limit_validation_images(is_selected: np.ndarray) -> np.ndarray:
    """Keep at most `MAX_VALIDATION_IMAGES` evenly spaced true values of a Boolean array."""
    indices = np.flatnonzero(is_selected)
    stride = 1 + max(len(indices) - 1, 0) // MAX_VALIDATION_IMAGES
    return np.isin(np.arange(len(is_selected)), indices[::stride])


def draw_validation_samples(
    dataset: Dataset, fraction: float, group: Callable[[Sample], Hashable] | None = None
) -> set[Sample]:
    """Draw a random `fraction` of `dataset`, or nothing if either side would have no instances."""
    # AP is undefined without instances, so a split that has none is retried with another seed.
    for seed in range(_MAX_SPLIT_ATTEMPTS):
        try:
            splits = dataset.split(fraction, seed, group=group)
        except DataError:  # There are fewer than two groups.
            break
        if all(map(has_instances, splits)):
            return set(splits[1])
    return set()


def has_instances(dataset: Dataset) -> bool:
    """Test whether `dataset` has an instance that is not a crowd region."""
    return any((~sample.crowd).any() for sample in dataset)


def get_source_name(sample: Sample) -> Hashable:
    """Return a key that only Roboflow's augmented copies, `<name>.rf.<hash>.jpg`, share."""
    name, separator, _ = sample.path.name.partition(".rf.")
    return name if separator else sample


def _reconstruct_split(config: RunConfig, end_time: float) -> SplitRecord:
    """Repeat the split of the first release, for a run whose last checkpoint was at `end_time`."""
    dataset, validation_data = load_datasets(config)
    if len(validation_data):
        validation_data = validation_data[limit_validation_images(np.ones(len(validation_data)))]
    else:
        # Newer files were added after the run. If all are newer, the dataset was copied.
        is_original = np.array([_get_modification_time(sample) <= end_time for sample in dataset])
        if is_original.any():
            dataset = dataset[is_original]
        fraction = min(config.validation, MAX_VALIDATION_IMAGES / len(dataset))
        held_out = draw_validation_samples(dataset, fraction, get_source_name)
        is_held_out = np.array([sample in held_out for sample in dataset])
        dataset, validation_data = dataset[~is_held_out], dataset[is_held_out]
    digests = compute_digests([*dataset, *validation_data])
    return SplitRecord(
        train=frozenset().union(*digests[: len(dataset)]),
        validation=frozenset().union(*digests[len(dataset) :]),
        reconstructed=True,
    )


def _get_modification_time(sample: Sample) -> float:
    return sample.path.stat().st_mtime if sample.path.exists() else 0
