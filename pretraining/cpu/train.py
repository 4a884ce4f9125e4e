"""Train one student for a fixed time, with keras-ese's own network, optimizer and losses."""

import argparse
import itertools
import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_ese.common.concurrency import prefetch_map
from keras_ese.inference.model_info import ModelInfo
from keras_ese.models.detectors.base import PRIOR_LOGIT, create_hidden_layer, create_output_layer
from keras_ese.models.detectors.target_assignment import assign_cells
from keras_ese.models.losses import compute_quality_focal_loss
from keras_ese.models.model_weights import ModelWeights
from keras_ese.models.targets import InstanceTargets
from keras_ese.shapes.codec import Codec
from keras_ese.shapes.signatures import compute_ray_directions
from keras_ese.training.optimizers import create_default_optimizer
from pretraining.cpu.batches import TEACHER_STRIDE, Batch, Shard, generate_batch
from pretraining.models import add_objectness_class, build_model
from pretraining.settings import STRIDES

_PEAK_LEARNING_RATE, _WARMUP_STEPS, _DECAY_FRACTION = 5e-3, 60, 0.7
# The weight of the distillation loss at each stride of the neck.
_DISTILLATION_WEIGHTS = {16: 6.0, 8: 2.0}
_OBJECTNESS_WEIGHT, _PROJECTOR_WIDTH = 0.5, 256
# Small crops give more images a second. The last part adapts the network to larger inputs.
_CROP_SIZES, _BATCH_SIZES, _LARGE_CROP_FRACTION = (128, 192), (32, 16), 0.3
_LOG_INTERVAL = 200


class Student(keras.Model):
    """A model without snapping, plus a class-agnostic score and projectors to teacher features."""

    def __init__(self, backbone: str, info: ModelInfo, component_count: int) -> None:
        super().__init__()
        # Boxes say nothing about shapes, so the codec decodes every instance as an ellipse.
        codec = Codec(compute_ray_directions(16) / 2, np.zeros((1, 16, 2)))
        self.model = build_model(backbone, replace(info, codec=codec), snap_steps=0)
        self.objectness = create_output_layer("objects", self.model.options.width, 1, PRIOR_LOGIT)
        network = self.model.network
        necks = {f"neck_{s}": network.get_layer(f"neck_{s}").output for s in _DISTILLATION_WEIGHTS}
        self.network = keras.Model(network.input, dict(network.output) | necks)
        self.projectors = {
            name: [
                create_hidden_layer(f"hidden_{name}", x.shape[-1], _PROJECTOR_WIDTH),
                create_output_layer(name, _PROJECTOR_WIDTH, component_count),
            ]
            for name, x in necks.items()
        }
        self.built = True

    def compute_losses(self, batch: Batch) -> dict[str, tf.Tensor]:
        """Return the weighted losses of a batch, by name."""
        maps = self.network(batch.images, training=True)
        crowd_mask = tf.zeros_like(maps[f"features_{STRIDES[0]}"][..., :1], tf.float32)
        losses = {
            "detection": self.model.detector.compute_loss(maps, batch.targets, crowd_mask).loss,
            "objectness": _OBJECTNESS_WEIGHT * self._compute_objectness_loss(maps, batch.targets),
        }
        for stride, weight in _DISTILLATION_WEIGHTS.items():
            hidden, output = self.projectors[f"neck_{stride}"]
            pool_size = TEACHER_STRIDE // stride
            x = tf.nn.avg_pool2d(maps[f"neck_{stride}"], pool_size, pool_size, "VALID")
            x = output(hidden(tf.reshape(x, (-1, x.shape[-1]))))
            errors = tf.reduce_mean((x - tf.reshape(batch.teacher_features, tf.shape(x))) ** 2, 1)
            cell_weights = tf.reshape(batch.teacher_weights, [-1])
            mean_error = tf.reduce_sum(errors * cell_weights) / tf.reduce_sum(cell_weights)
            losses[f"distillation_{stride}"] = weight * mean_error
        return losses

    def _compute_objectness_loss(
        self, maps: dict[str, tf.Tensor], targets: InstanceTargets
    ) -> tf.Tensor:
        total = 0.0
        for stride in STRIDES:
            x = maps[f"features_{stride}"]
            logits = self.objectness(tf.reshape(x, (-1, x.shape[-1])))[:, 0]
            is_finest, is_coarsest = stride == STRIDES[0], stride == STRIDES[-1]
            cells = assign_cells(targets, stride, tf.shape(x)[:3], is_finest, is_coarsest)
            expected = tf.tensor_scatter_nd_max(
                tf.zeros_like(logits), cells.cell_indices[:, None], cells.centralities
            )
            total += tf.reduce_sum(compute_quality_focal_loss(logits, expected))
        return total / tf.cast(tf.maximum(tf.size(targets.labels), 1), tf.float32)

    def get_model_weights(self) -> ModelWeights:
        """Return the model's weights, with the class-agnostic score as the last class."""
        layers, info, *_ = ModelWeights.from_model(self.model)
        name = self.model.detector.classes.name
        pairs = zip(layers[name], self.objectness.get_weights(), strict=True)
        layers[name] = [np.concatenate(pair, axis=-1) for pair in pairs]
        return ModelWeights(layers, add_objectness_class(info))


def create_train_step(
    student: Student, optimizer: keras.Optimizer, example: Batch
) -> Callable[[Batch], dict[str, tf.Tensor]]:
    """Trace one optimizer step, for batches of any size that are structured like `example`."""
    signature = tf.nest.map_structure(
        lambda x: tf.TensorSpec([None, *[None if x.ndim > 3 else n for n in x.shape[1:]]], x.dtype),
        example,
    )
    signature = signature._replace(
        images=tf.TensorSpec((None, None, None, 3)), teacher_weights=tf.TensorSpec([None] * 3)
    )

    @tf.function(input_signature=[signature])
    def train_step(batch: Batch) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            losses = student.compute_losses(batch)
            total = tf.add_n(list(losses.values()))
        optimizer.apply(tape.gradient(total, student.trainable_variables))
        return losses

    return train_step


def train_student(
    input_directory: Path,
    output_directory: Path,
    shard_paths: list[Path],
    backbone: str,
    minutes: float,
) -> None:
    """Train for `minutes`, and write `<backbone>.npz` to `output_directory` at intervals."""
    keras.utils.set_random_seed(0)
    info = ModelInfo.from_config(json.loads((input_directory / "info.json").read_text()))
    shards = [Shard(path) for path in shard_paths]
    example = generate_batch(shards, 0, _BATCH_SIZES[0], _CROP_SIZES[0])
    student = Student(backbone, info, example.teacher_features.shape[-1])
    optimizer = create_default_optimizer(student.model.options, [])
    optimizer.build(student.trainable_variables)
    train_step = create_train_step(student, optimizer, example)
    output_directory.mkdir(parents=True, exist_ok=True)
    end_time = time.monotonic() + 60 * minutes

    def get_remaining_fraction() -> float:
        return max(end_time - time.monotonic(), 0) / (60 * minutes)

    def load_batch(step: int) -> Batch:
        phase = int(get_remaining_fraction() < _LARGE_CROP_FRACTION)
        return generate_batch(shards, step, _BATCH_SIZES[phase], _CROP_SIZES[phase])

    history = []
    for step, batch in enumerate(prefetch_map(load_batch, itertools.count()), start=1):
        remaining = get_remaining_fraction()
        factor = min(step / _WARMUP_STEPS, 1, remaining / _DECAY_FRACTION)
        optimizer.learning_rate = _PEAK_LEARNING_RATE * factor
        history.append(train_step(batch))
        if step % _LOG_INTERVAL == 0 or not remaining:
            means = {name: np.mean([row[name] for row in history]) for name in history[0]}
            losses = ", ".join(f"{name} {value:.3f}" for name, value in means.items())
            print(f"step {step}, {remaining * minutes:.1f} minutes left: {losses}", flush=True)
            student.get_model_weights().write_file(output_directory / f"{backbone}.npz")
            history.clear()
        if not remaining:
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("shard_paths", type=Path, nargs="+")
    parser.add_argument("--backbone", default="yolo_v8_slim")
    parser.add_argument("--minutes", type=float, default=60)
    train_student(**vars(parser.parse_args()))
