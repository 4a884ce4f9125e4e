"""`ConvUnit`, compared with Keras' built-in layers."""

import keras
import numpy as np
import tensorflow as tf

from keras_ese.layers.conv import ConvUnit


def test_conv_unit_kernel_gradient_matches_builtin_layers():
    images = tf.constant(np.random.default_rng(0).normal(size=(4, 8, 8, 3)), tf.float32)
    reference = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            keras.layers.ZeroPadding2D(1),
            keras.layers.Conv2D(5, 3, 2, use_bias=False),
            keras.layers.BatchNormalization(),
            keras.layers.Activation("silu"),
        ]
    )
    conv_unit = ConvUnit(5, 3, 2)
    conv_unit.build(images.shape)
    conv_unit.kernel.assign(np.reshape(reference.weights[0], (-1, 5)))
    gradients = []
    for layer in (reference, conv_unit):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(layer(images, training=True)))
        gradients.append(np.ravel(tape.gradient(loss, layer.weights[0])))
    np.testing.assert_allclose(*gradients, rtol=1e-3, atol=1e-3)
