"""The training loop of a run: model creation, `fit` and the final report."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from keras_ese.common.files import write_atomically
from keras_ese.data import Dataset
from keras_ese.errors import ConfigError
from keras_ese.loading import load_segmenter
from keras_ese.pipelines.training_run.callback import TrainingRunCallback
from keras_ese.pipelines.training_run.cluster_role import get_cluster_role
from keras_ese.pipelines.training_run.config import RunConfig, read_config
from keras_ese.pipelines.training_run.distributed import STOP_SIGNAL, UNLIMITED_EPOCHS, Cluster
from keras_ese.pipelines.training_run.plots import save_sample_predictions, save_training_curves
from keras_ese.pipelines.training_run.run_directory import History, ProgressCallback, RunDirectory
from keras_ese.pipelines.training_run.splitting import resolve_split
from keras_ese.segmenter import Segmenter
from keras_ese.shapes.codec import Codec
from keras_ese.training.schedule import LearningRateSchedule

logger = logging.getLogger(__name__)

DEFAULT_MINUTES = 15

# In a run, an epoch is only the interval at which it logs and decides whether to validate and save.
_DEFAULT_STEPS_PER_EPOCH = 50


def run_training(
    config: RunConfig,
    directory: RunDirectory,
    start_time: float,
    on_progress: ProgressCallback | None,
) -> dict[str, Any]:
    """Train a model, in a single process or as the chief of a cluster.

    Args:
        config: The settings of the run.
        directory: The run directory. Training continues from its checkpoint, if it has one.
        start_time: The value of `time.monotonic()` from which the time budget is counted.
        on_progress: Called after each epoch with the progress and the latest history row.

    Returns:
        The report that `keras_ese.train` documents.
    """
    cluster = Cluster(is_chief=True) if get_cluster_role() == "chief" else None
    if not (config.minutes or config.steps):
        config = config.model_copy(update={"minutes": DEFAULT_MINUTES})
    split = resolve_split(config, directory)
    train_data, validation_data = split.train_data, split.validation_data
    keras.utils.set_random_seed(config.batches.seed)
    checkpoint_path = directory.checkpoint_path
    model = (
        load_segmenter(checkpoint_path)
        if checkpoint_path.exists()
        else _create_model(config, train_data)
    )
    generator = model.create_batch_generator(
        train_data, config.batches.with_defaults(steps_per_epoch=_DEFAULT_STEPS_PER_EPOCH)
    )
    config = config.model_copy(update={"model": model.options, "batches": generator.options})
    directory.write_config(config)
    logger.info(
        "Batches: %s\nTraining on %r, validating on %r", config.batches, train_data, validation_data
    )

    run_callback = TrainingRunCallback(model, config, directory, split, start_time, on_progress)
    run_callback.synchronize_scores()
    split.record.write_file(directory.split_path)
    history = run_callback.history
    if run_callback.get_progress() < 1 or not history.best_row:
        callbacks = [LearningRateSchedule(model.options, run_callback.get_progress), run_callback]
        first_epoch = len(history.rows)
        with _stop_on_interrupt(run_callback):
            if cluster:
                # All workers load this file, so they have the same codec and initial weights.
                directory.write_checkpoint(model)
                cluster.run_chief(
                    model, checkpoint_path, train_data, config.batches, first_epoch, callbacks
                )
            else:
                batches = generator.as_tf_dataset(first_epoch)
                model.fit(batches, epochs=UNLIMITED_EPOCHS, callbacks=callbacks, verbose=0)
        _save_plots(model, validation_data, history, directory)
    elif cluster:
        cluster.broadcast_value(STOP_SIGNAL)
    return {
        "model": str(directory.model_path),
        "finished": not run_callback.interrupted,
        "steps": run_callback.step_count,
        "validated_on": "held-out images" if split.is_held_out else "training images",
        **{name: history.best_row[name] for name in ("val_mask_ap", "val_mask_ap50", "min_score")},
    }


def run_worker(directory: RunDirectory) -> None:
    """Train as a follower in a cluster, until the chief stops the run.

    Args:
        directory: The run directory that the chief writes, on a shared file system.

    Raises:
        ConfigError: If the chief's checkpoint is not in `directory`.
    """
    cluster = Cluster(is_chief=False)
    first_epoch = round(cluster.broadcast_value())
    if first_epoch == STOP_SIGNAL:
        return
    if not directory.checkpoint_path.exists():
        raise ConfigError(
            f"{directory.checkpoint_path} does not exist. All workers must use the same output "
            "directory (--out), on a shared file system."
        )
    config = read_config(directory.config_path)
    train_data = resolve_split(config, directory).train_data
    cluster.run_worker(directory.checkpoint_path, train_data, config.batches, first_epoch)


def _create_model(config: RunConfig, dataset: Dataset) -> Segmenter:
    codec = None
    if config.codec:
        codec_options = dict(config.codec)
        if config.codec.basis.endswith(".npy"):
            codec_options["basis"] = _read_basis(config.codec.basis)
        codec = Codec.fit(dataset, **codec_options, pieces=config.model.pieces)
    initial_model = load_segmenter(config.start_from) if config.start_from else None
    return Segmenter.for_dataset(dataset, codec, start_from=initial_model, **dict(config.model))


def _read_basis(path: str) -> np.ndarray:
    try:
        return np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise ConfigError(f"basis={path} cannot be read as a NumPy array: {error}") from None


def _save_plots(
    model: Segmenter, validation_data: Dataset, history: History, directory: RunDirectory
) -> None:
    best_model = (
        model if history.best_row is history.rows[-1] else load_segmenter(directory.model_path)
    )
    with write_atomically(directory.path / "curves.png") as temporary_path:
        save_training_curves(history, temporary_path)
    with write_atomically(directory.path / "samples.png") as temporary_path:
        save_sample_predictions(best_model, validation_data, temporary_path)


@contextmanager
def _stop_on_interrupt(run_callback: TrainingRunCallback) -> Iterator[None]:
    """Stop the run gracefully on the first SIGINT. A second one goes to the previous handler."""
    # Only the main thread can install signal handlers.
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def request_stop(*_: object) -> None:
        logger.warning("Stopping after the model is validated and saved.")
        run_callback.interrupted = True
        signal.signal(signal.SIGINT, previous_handler)

    previous_handler = signal.signal(signal.SIGINT, request_stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
