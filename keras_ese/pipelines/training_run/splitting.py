"""The choice of the training and validation images of a new or resumed run."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from keras_ese.data import Dataset
from keras_ese.errors import ConfigError, DataError
from keras_ese.pipelines.training_run.config import RunConfig
from keras_ese.pipelines.training_run.image_digests import (
    Digests,
    compute_digests,
    match_digests,
    merge_digests,
)
from keras_ese.pipelines.training_run.run_directory import RunDirectory, find_run_directory
from keras_ese.pipelines.training_run.split_record import (
    MAX_VALIDATION_IMAGES,
    SplitRecord,
    draw_validation_samples,
    get_source_name,
    has_instances,
    limit_validation_images,
    load_datasets,
    load_split_record,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSplit:
    """The images of a run.

    Attributes:
        train_data: The training images.
        validation_data: The held-out images, or training images if none can be held out.
        record: The split to store.
        validation_changed: Whether the run's earlier scores were computed on other images.
    """

    train_data: Dataset
    validation_data: Dataset
    record: SplitRecord
    validation_changed: bool

    @property
    def is_held_out(self) -> bool:
        """Whether `validation_data` is disjoint from the training images."""
        return bool(self.record.validation)


def resolve_split(config: RunConfig, directory: RunDirectory) -> RunSplit:
    """Load the dataset, and split it consistently with the split that the run has stored.

    Raises:
        ConfigError: If the run is resumed on a dataset that has none of its images.
        DataError: If the dataset cannot be read, or all held-out images of the run were removed.
    """
    stored_record = load_split_record(directory, config.data)
    record = stored_record or _inherit_record(config)
    dataset, val_split = load_datasets(config)
    all_digests = compute_digests([*dataset, *val_split])
    digests, val_digests = all_digests[: len(dataset)], all_digests[len(dataset) :]
    if stored_record and not match_digests(all_digests, record.train | record.held_out).any():
        raise ConfigError(
            f"data={config.data} has none of the images of the run in {directory.path}. To train "
            f"its model on another dataset, start a new run with start_from={directory.path}."
        )

    is_trained = match_digests(digests, record.train)
    is_held_out = match_digests(digests, record.held_out) & ~is_trained
    train_digests = record.train | merge_digests(digests, ~is_held_out)
    is_usable = ~match_digests(val_digests, train_digests)
    if not is_usable.all():
        logger.warning(
            "%d of the %d images of the val split are also training images, and are not used "
            "for validation.",
            (~is_usable).sum(),
            len(val_split),
        )
    # The stored validation images take precedence over the rest of the val split.
    candidates = [
        (val_split, val_digests, is_usable & match_digests(val_digests, record.held_out)),
        (dataset, digests, is_held_out),
        (val_split, val_digests, limit_validation_images(is_usable)),
    ]
    selection = next((item for item in candidates if has_instances(item[0][item[2]])), None)
    if selection is None:
        is_held_out = is_held_out | _hold_out_images(dataset, digests, is_trained, config)
        selection = dataset, digests, is_held_out
    source_data, source_digests, is_selected = selection
    validation_data = source_data[is_selected]
    validation_digests = merge_digests(source_digests, is_selected)

    if not has_instances(validation_data):
        if record.held_out:
            raise DataError(
                f"{config.data} no longer has a labeled image that the run in {directory.path} "
                "held out. Restore its validation images, or add images that it did not train on."
            )
        logger.warning(
            "Too few images have instances to hold out a validation set. "
            "Validation metrics are computed on training images."
        )
        validation_data = dataset[:MAX_VALIDATION_IMAGES]
    held_out_names = set(map(get_source_name, dataset[is_held_out]))
    is_training = is_trained | [get_source_name(sample) not in held_out_names for sample in dataset]
    if not is_training.any():
        raise DataError(f"{config.data} has only images that the run in {directory.path} held out.")
    new_record = replace(
        record,
        train=record.train | merge_digests(digests, is_training),
        validation=validation_digests,
        removed_validation=record.held_out - validation_digests,
    )
    validation_changed = stored_record is not None and validation_digests != record.validation
    return RunSplit(dataset[is_training], validation_data, new_record, validation_changed)


def _inherit_record(config: RunConfig) -> SplitRecord:
    """Return the record of a new run: the training images of `start_from`, if that is a run."""
    directory = find_run_directory(config.start_from) if config.start_from else None
    record = load_split_record(directory, None) if directory else None
    return (
        SplitRecord(record.train, reconstructed=record.reconstructed) if record else SplitRecord()
    )


def _hold_out_images(
    dataset: Dataset, digests: list[Digests], is_trained: np.ndarray, config: RunConfig
) -> np.ndarray:
    """Select validation images, with all their duplicates, among those not yet trained on."""
    is_candidate = ~is_trained
    seen_digests: set[str] = set()
    for index, image_digests in enumerate(digests):
        is_candidate[index] &= seen_digests.isdisjoint(image_digests)
        seen_digests |= image_digests
    candidates = dataset[is_candidate]
    if not has_instances(candidates):
        return np.zeros(len(dataset), bool)
    image_count = len(candidates) + int(is_trained.sum())
    fraction = min(
        config.validation * (image_count / len(candidates)), MAX_VALIDATION_IMAGES / len(candidates)
    )
    held_out = draw_validation_samples(candidates, fraction) if fraction < 1 else set()
    if not held_out and has_instances(dataset[is_trained]):
        held_out = set(candidates[:MAX_VALIDATION_IMAGES])
    is_drawn = np.array([sample in held_out for sample in dataset])
    return match_digests(digests, merge_digests(digests, is_drawn))
