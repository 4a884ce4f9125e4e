"""The learning-rate schedule."""

import math
from collections.abc import Callable
from typing import Any

import keras

from keras_ese.errors import ModelError
from keras_ese.training.options import ResolvedModelOptions

_WARMUP_STEPS = {"muon": 30, "sgd": 500}
# The linear decay spans this final fraction of the run.
_DECAY_FRACTION = 0.7
_MIN_REMAINING_FRACTION = 0.003
# PolarMask's schedule: the learning rate is divided by 10 at each of these fractions of the run.
_SGD_MILESTONES = (8 / 12, 11 / 12)


class LearningRateSchedule(keras.callbacks.Callback):
    """A callback that sets the learning rate of each step, and stops `fit` on a non-finite loss.

    The rate warms up linearly, stays constant, and then decays linearly to almost 0 at the end of
    `fit`. With `optimizer="sgd"`, the decay is PolarMask's step schedule instead.

    Args:
        options: The resolved model options, which give the optimizer and the peak learning rate.
        get_progress: Returns the completed fraction of the run, from 0 to 1. Pass it if the run
            stops before its last epoch.

    Raises:
        ModelError: During `fit`, if the loss is NaN or infinite.
    """

    def __init__(
        self, options: ResolvedModelOptions, get_progress: Callable[[], float] | None = None
    ) -> None:
        super().__init__()
        self._peak_learning_rate = options.learning_rate
        self._optimizer_name = options.optimizer
        self._get_progress = get_progress

    def on_train_begin(self, logs: Any = None) -> None:
        self._step_count = 0
        self._last_learning_rate = 0.0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        # If a callback such as ReduceLROnPlateau scaled the rate, scale the remaining schedule too.
        if self._last_learning_rate:
            self._peak_learning_rate *= self._get_learning_rate() / self._last_learning_rate

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        steps_per_epoch = self.params["steps"] or math.inf
        progress = (self._epoch + batch / steps_per_epoch) / self.params["epochs"]
        if self._get_progress is not None:
            progress = max(progress, self._get_progress())
        self._step_count += 1
        warmup_factor = self._step_count / _WARMUP_STEPS[self._optimizer_name]
        factor = min(self._compute_decay_factor(progress), warmup_factor)
        self.model.optimizer.learning_rate = self._peak_learning_rate * factor

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._last_learning_rate = self._get_learning_rate()
        if not math.isfinite(logs["loss"]):
            raise ModelError(
                f"The loss became {float(logs['loss'])} at step {batch + 1} of epoch "
                f"{self._epoch + 1}. Try a learning_rate below {self._peak_learning_rate:g}."
            )

    def _compute_decay_factor(self, progress: float) -> float:
        if self._optimizer_name == "sgd":
            return 0.1 ** sum(progress >= milestone for milestone in _SGD_MILESTONES)
        return min(1, max(1 - progress, _MIN_REMAINING_FRACTION) / _DECAY_FRACTION)

    def _get_learning_rate(self) -> float:
        return float(self.model.optimizer.learning_rate.numpy())
