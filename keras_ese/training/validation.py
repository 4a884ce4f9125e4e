"""Validation during `fit`."""

from dataclasses import replace
from typing import Any

import keras

from keras_ese.data import Dataset
from keras_ese.errors import ConfigError
from keras_ese.evaluation.evaluator import Evaluator
from keras_ese.evaluation.matching import find_best_threshold


class MaskAP(keras.callbacks.Callback):
    """A callback that computes mask average precision (AP) on a validation set.

    It adds `val_mask_ap` (averaged over IoU thresholds from 0.5 to 0.95) and `val_mask_ap50` (at
    IoU 0.5) to the logs, where other callbacks can monitor them. It also stores the best score
    threshold on the validation set in `model.info.min_score`.

    Args:
        dataset: The validation images. Do not pass the test split: the score threshold is tuned on
            these images.
        every: The number of epochs between evaluations. The last epoch is always evaluated.

    Raises:
        ConfigError: If `every` is less than 1.

    Example:
        ```python
        train, val = ese.draw_scenes(200).split(0.1)
        model = ese.Segmenter.for_dataset(train)
        model.fit(model.batches(train), epochs=30, callbacks=[ese.MaskAP(val, every=5)])
        ```
    """

    def __init__(self, dataset: Dataset, every: int = 1) -> None:
        super().__init__()
        if every < 1:
            raise ConfigError(f"`every` must be 1 or more. Received: every={every}.")
        self.dataset = dataset
        self.every = every

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        is_last_epoch = epoch + 1 == self.params["epochs"] or self.model.stop_training
        if is_last_epoch or (epoch + 1) % self.every == 0:
            logs.update(self.evaluate_model())

    def evaluate_model(self) -> dict[str, float]:
        """Evaluate the model with its current weights, and update its score threshold.

        Returns:
            `val_mask_ap` and `val_mask_ap50`, each from 0 to 1.
        """
        evaluator = Evaluator(self.model, self.dataset)
        min_score = find_best_threshold(evaluator.iou_matrices)
        if min_score is not None:
            self.model.info = replace(self.model.info, min_score=min_score)
        precisions = evaluator.compute_precisions()
        return {
            "val_mask_ap": float(precisions.mean()),
            "val_mask_ap50": float(precisions[0].mean()),
        }
