"""The callback that enforces the budget of a run, and validates and saves its model."""

import logging
import time
from typing import Any

import keras

from keras_ese.loading import load_segmenter
from keras_ese.pipelines.training_run.config import RunConfig
from keras_ese.pipelines.training_run.run_directory import (
    HistoryRow,
    ProgressCallback,
    RunDirectory,
)
from keras_ese.pipelines.training_run.splitting import RunSplit
from keras_ese.segmenter import Segmenter
from keras_ese.training.validation import MaskAP

logger = logging.getLogger(__name__)

_VALIDATIONS_PER_RUN = 6
# Beyond this progress, only the final validation runs.
_MAX_INTERMEDIATE_VALIDATION_PROGRESS = 0.95
# The fraction of a time budget that validation may use.
_MAX_VALIDATION_TIME_FRACTION = 0.06
_CHECKPOINT_INTERVAL_SECONDS = 20
# Reserved for the plots and interpreter shutdown. A multiple of the save time is reserved too,
# which matters for large models.
_SHUTDOWN_SECONDS = 6


class TrainingRunCallback(keras.callbacks.Callback):
    """A callback that stops `fit` at the budget, and saves checkpoints and the best model.

    Args:
        model: The model to train, restored from the checkpoint if the run is resumed.
        config: The config, of which `minutes` and `steps` are the budget.
        directory: The run directory.
        split: The images of the run. Mask AP is computed on its `validation_data`.
        start_time: The value of `time.monotonic()` from which the time budget is counted.
        on_progress: Called after each epoch with the progress and the latest history row.

    Attributes:
        history: The history of the run, including the part before it was resumed.
        interrupted: Set it to true to stop after the current step.
        step_count: The number of optimizer steps since the run first started.
    """

    def __init__(
        self,
        model: Segmenter,
        config: RunConfig,
        directory: RunDirectory,
        split: RunSplit,
        start_time: float,
        on_progress: ProgressCallback | None,
    ) -> None:
        super().__init__()
        self.history = directory.read_history()
        self.interrupted = False
        self.step_count = int(model.optimizer.iterations)
        self._config = config
        self._directory = directory
        self._on_progress = on_progress
        self._start_time = start_time - self.history.seconds
        self._split = split
        # An estimate until it is measured: the time to trace the graph, plus a time per image.
        self._validation_seconds = 4 + 0.05 * len(split.validation_data)
        self._checkpoint_seconds = 0.0
        self._last_checkpoint_time = -float(_CHECKPOINT_INTERVAL_SECONDS)
        self._last_validation_time = self._get_elapsed_seconds()
        self._last_validation_progress = self.get_progress()

    def get_progress(self) -> float:
        """Return the fraction of the budget that is spent. It can exceed 1."""
        steps, minutes = self._config.steps, self._config.minutes
        step_progress = self.step_count / steps if steps else 0
        if not minutes:
            return step_progress
        reserved_seconds = (
            self._validation_seconds + 3 * self._checkpoint_seconds + _SHUTDOWN_SECONDS
        )
        training_seconds = max(60 * minutes - reserved_seconds, 1)
        return max(step_progress, self._get_elapsed_seconds() / training_seconds)

    def synchronize_scores(self) -> None:
        """Make the best row of a resumed history describe `model.keras` on the validation set.

        Only a better score than that row's replaces the model, so the row must not understate it.
        """
        rows, best_row = self.history.rows, self.history.best_row
        if not rows:
            return
        if not self._directory.model_path.exists():
            self._retire_scores()
        elif self._split.validation_changed:
            best_model = load_segmenter(self._directory.model_path)
            metrics = self._compute_metrics(best_model)
            self._retire_scores()
            (best_row or rows[-1]).update(metrics)
            self._directory.write_model(_clone_model(best_model))
        elif "val_mask_ap" not in rows[-1]:
            # The run may have been killed after it saved a model and before it saved the score.
            metrics = self._compute_metrics(load_segmenter(self._directory.model_path))
            if metrics["val_mask_ap"] > best_row.get("val_mask_ap", -1):
                rows[-1].update(metrics)
        else:
            return
        self._directory.write_history(self.history)

    def _retire_scores(self) -> None:
        """Prefix every score with `previous_`, which excludes it from the choice of the model."""
        for row in self.history.validation_rows:
            for name in [name for name in row if name.startswith("val_")]:
                row[f"previous_{name}"] = row.pop(name)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.step_count += 1
        if self.interrupted or self.get_progress() >= 1:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        seconds = round(self._get_elapsed_seconds(), 1)
        row = {"step": self.step_count, "seconds": seconds, "loss": logs["loss"]}
        self.history.rows.append(row)
        progress = self.get_progress()
        seconds_since_checkpoint = self._get_elapsed_seconds() - self._last_checkpoint_time
        if self.model.stop_training or self._is_validation_due(progress):
            self._validate_and_save_model(row)
            self._last_validation_progress = progress
        elif seconds_since_checkpoint > _CHECKPOINT_INTERVAL_SECONDS:
            self._save_checkpoint()
        if self._on_progress is not None:
            self._on_progress(min(progress, 1), dict(row))

    def _is_validation_due(self, progress: float) -> bool:
        if progress >= _MAX_INTERMEDIATE_VALIDATION_PROGRESS:
            return False
        if progress - self._last_validation_progress < 1 / _VALIDATIONS_PER_RUN:
            return False
        if not self._config.minutes:
            return True
        seconds_since_validation = self._get_elapsed_seconds() - self._last_validation_time
        return seconds_since_validation * _MAX_VALIDATION_TIME_FRACTION > self._validation_seconds

    def _validate_and_save_model(self, row: HistoryRow) -> None:
        """Add the metrics to `row`, save a checkpoint, and save the model if it is the best yet."""
        start_time = self._get_elapsed_seconds()
        metrics = self._compute_metrics(self.model)
        logger.info(
            "Step %d: loss %.3f, %s mask AP %.3f",
            self.step_count,
            row["loss"],
            "validation" if self._split.is_held_out else "training",
            metrics["val_mask_ap"],
        )
        # In this order, a model never lacks a checkpoint, and a stored score never lacks its model.
        self._save_checkpoint()
        row.update(metrics)
        if self.history.best_row is row:
            self._directory.write_model(_clone_model(self.model))
        self.history.seconds = self._last_validation_time = self._get_elapsed_seconds()
        self._directory.write_history(self.history)
        self._validation_seconds = (
            self._last_validation_time - start_time - self._checkpoint_seconds
        )

    def _compute_metrics(self, model: Segmenter) -> HistoryRow:
        """Compute the validation metrics of `model`, and update its score threshold."""
        mask_ap = MaskAP(self._split.validation_data)
        mask_ap.set_model(model)
        metrics = mask_ap.evaluate_model() | {"min_score": model.info.min_score}
        return metrics if self._split.is_held_out else metrics | {"val_on_training_images": True}

    def _save_checkpoint(self) -> None:
        start_time = self._get_elapsed_seconds()
        self._directory.write_checkpoint(self.model)
        self.history.seconds = self._last_checkpoint_time = self._get_elapsed_seconds()
        self._checkpoint_seconds = self._last_checkpoint_time - start_time
        self._directory.write_history(self.history)

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time


def _clone_model(model: Segmenter) -> Segmenter:
    """Copy `model` without its optimizer state, which would more than double the file size."""
    clone = Segmenter.from_config(model.get_config())
    clone.set_weights(model.get_weights())
    return clone
