"""The subprocess of test_mirrored_strategy.py.

It needs its own process, because logical devices must be configured before TensorFlow starts.
"""

from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf

import keras_ese as ese
from keras_ese.layers.conv import ConvUnit
from keras_ese.models.backbones.darknet import DARKNET_CONFIGS


def compute_loss_and_gradients(model, batch):
    """Run one SGD step with learning rate 1, so that the weight update equals the gradient."""
    with model.distribute_strategy.scope():
        model.compile(keras.optimizers.SGD(1.0))
    initial_weights = [weight.numpy() for weight in model.trainable_weights]
    [loss] = model.fit(tf.data.Dataset.from_tensors(batch), verbose=0).history["loss"]
    gradients = [
        (initial - weight.numpy()).ravel()
        for initial, weight in zip(initial_weights, model.trainable_weights, strict=True)
    ]
    return loss, np.concatenate(gradients)


[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
dataset = ese.draw_scenes(8, size=64)
# Each layer is traced once for each replica, so the backbone has no residual blocks.
DARKNET_CONFIGS["darknet_slim"] = (4, (0, 0, 0, 0, 0))
options = {"long_side": 64, "strides": (4,), "width": 16, "backbone": "darknet_slim"}

reference_model = ese.Segmenter.for_dataset(dataset, **options)
with strategy.scope():
    mirrored_model = ese.Segmenter.for_dataset(dataset, **options)
batches = mirrored_model.batches(dataset, steps_per_epoch=10)
losses = mirrored_model.fit(batches, epochs=3, verbose=0).history["loss"]
assert losses[-1] < 0.8 * losses[0], losses
assert len(mirrored_model.segment(dataset[0].image(), min_score=0))

reference_model.set_weights(mirrored_model.get_weights())
images, targets = next(iter(reference_model.batches(dataset, batch_size=4)))
# The replicas get different instance counts, which tests normalization over the global batch.
assert len(set((targets["labels"] >= 0).numpy().reshape(2, -1).sum(axis=1))) == 2

# Make the loss deterministic, and freeze batch normalization.
call_conv_unit = ConvUnit.call
with (
    patch("keras_ese.segmenter.jitter_outlines", lambda outlines, scales: outlines),
    patch.object(tf.random, "uniform", lambda shape, *_: tf.ones(shape)),
    patch.object(ConvUnit, "call", lambda self, x, training=False: call_conv_unit(self, x, False)),
):
    expected_loss, expected_gradients = compute_loss_and_gradients(
        reference_model, (images, targets)
    )
    loss, gradients = compute_loss_and_gradients(mirrored_model, (images, targets))
max_gradient = np.abs(expected_gradients).max()
np.testing.assert_allclose(loss, expected_loss, rtol=1e-4)
np.testing.assert_allclose(gradients, expected_gradients, atol=1e-4 * max_gradient)
assert max_gradient > 0.01
