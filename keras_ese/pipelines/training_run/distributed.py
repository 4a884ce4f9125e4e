"""Training on the cluster that `TF_CONFIG` describes.

Keras' `fit` fails with two or more workers, so this module calls the model's `train_step` through
`strategy.run`. The chief controls the learning rate and when to stop. Its callbacks validate and
save a non-distributed copy of the model, since saving a distributed model needs every worker.
"""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_ese.data import Dataset
from keras_ese.errors import ConfigError
from keras_ese.loading import load_segmenter
from keras_ese.segmenter import Segmenter
from keras_ese.training.options import BatchOptions

# The sentinel that the chief broadcasts instead of an epoch or a learning rate to end the run.
STOP_SIGNAL = -1.0
# The `epochs` of a run that only a callback stops.
UNLIMITED_EPOCHS = 10**9


class Cluster:
    """This process's connection to a cluster. Create it before any other use of TensorFlow.

    Args:
        is_chief: Whether this process is the chief.
    """

    def __init__(self, is_chief: bool) -> None:
        self.is_chief = is_chief
        self._strategy = strategy = tf.distribute.MultiWorkerMirroredStrategy()
        self._all_reduce_mean = tf.function(
            lambda values: strategy.reduce("MEAN", strategy.run(tf.identity, [values]), None)
        )

    def broadcast_value(self, value: float = STOP_SIGNAL) -> float:
        """Block until every worker calls this method, and return the chief's `value`."""
        # A weighted mean in which every replica outside the chief has weight 0.
        weighted = tf.constant([value, 1], tf.float64) * float(self.is_chief)
        mean, weight = self._all_reduce_mean(weighted).numpy()
        return float(mean / weight)

    def run_chief(
        self,
        model: Segmenter,
        checkpoint_path: Path,
        dataset: Dataset,
        options: BatchOptions,
        first_epoch: int,
        callbacks: Sequence[keras.callbacks.Callback],
    ) -> None:
        """Train until a callback sets `model.stop_training`.

        Args:
            model: The model that the callbacks see. It gets the trained state after each epoch.
            checkpoint_path: A saved copy of `model`, which every worker loads.
            dataset: The whole training set. Each worker reads one shard of it.
            options: The resolved batch options, with the global `batch_size`.
            first_epoch: The index of the first epoch of batches.
            callbacks: Keras callbacks, which run only on the chief.

        Raises:
            ConfigError: If `batch_size` is not a multiple of the number of replicas.
        """
        self._validate_batch_size(options.batch_size)
        self.broadcast_value(first_epoch)
        distributed_model = self._load_distributed_model(checkpoint_path)
        run_step = self._make_step_function(distributed_model, dataset, options, first_epoch)
        step_count = options.steps_per_epoch or 0
        callback_list = keras.callbacks.CallbackList(
            callbacks, model=model, epochs=UNLIMITED_EPOCHS, steps=step_count
        )
        model.stop_training = False
        callback_list.on_train_begin()
        for epoch in itertools.count():
            callback_list.on_epoch_begin(epoch)
            losses = []
            for step in range(step_count):
                callback_list.on_train_batch_begin(step)
                learning_rate = self.broadcast_value(float(model.optimizer.learning_rate))
                losses.append(run_step(learning_rate))
                callback_list.on_train_batch_end(step, {"loss": losses[-1]})
                if model.stop_training:
                    break
            _copy_training_state(distributed_model, model)
            callback_list.on_epoch_end(epoch, {"loss": float(np.mean(losses))})
            if model.stop_training:
                break
        self.broadcast_value(STOP_SIGNAL)

    def run_worker(
        self, checkpoint_path: Path, dataset: Dataset, options: BatchOptions, first_epoch: int
    ) -> None:
        """Run one step per learning rate that the chief broadcasts. See `run_chief`."""
        model = self._load_distributed_model(checkpoint_path)
        run_step = self._make_step_function(model, dataset, options, first_epoch)
        while (learning_rate := self.broadcast_value()) >= 0:
            run_step(learning_rate)

    def _validate_batch_size(self, batch_size: int) -> None:
        replica_count = self._strategy.num_replicas_in_sync
        if batch_size % replica_count:
            raise ConfigError(
                f"`batch_size` must be a multiple of the cluster's {replica_count} devices. "
                f"Received: batch_size={batch_size}."
            )

    def _load_distributed_model(self, checkpoint_path: Path) -> Segmenter:
        with self._strategy.scope():
            return load_segmenter(checkpoint_path)

    def _make_step_function(
        self, model: Segmenter, dataset: Dataset, options: BatchOptions, first_epoch: int
    ) -> Callable[[float], float]:
        """Return a function that runs one step at a given learning rate and returns the loss."""
        strategy = self._strategy

        def create_shard(context: tf.distribute.InputContext) -> tf.data.Dataset:
            worker_index, worker_count = context.input_pipeline_id, context.num_input_pipelines
            shard_options = options.model_copy(
                update={
                    "batch_size": context.get_per_replica_batch_size(options.batch_size),
                    "seed": options.seed * worker_count + worker_index,
                }
            )
            shard = dataset[worker_index % len(dataset) :: worker_count]
            generator = model.create_batch_generator(shard, shard_options)
            return generator.as_tf_dataset(first_epoch).repeat()

        batches = iter(strategy.distribute_datasets_from_function(create_shard))

        @tf.function(autograph=False)
        def run_replicas() -> tf.Tensor:
            logs = strategy.run(model.train_step, [next(batches)])
            return strategy.reduce("MEAN", logs["loss"], None)

        def run_step(learning_rate: float) -> float:
            model.optimizer.learning_rate = learning_rate
            model.reset_metrics()
            return float(run_replicas())

        return run_step


def _copy_training_state(source: Segmenter, destination: Segmenter) -> None:
    """Copy the weights and the optimizer variables."""
    source_variables = [*source.weights, *source.optimizer.variables]
    destination_variables = [*destination.weights, *destination.optimizer.variables]
    for variable, source_variable in zip(destination_variables, source_variables, strict=True):
        variable.assign(source_variable.numpy())
