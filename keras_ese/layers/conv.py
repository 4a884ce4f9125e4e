"""Convolution and upsampling layers."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

_BATCH_NORM_MOMENTUM = 0.95
_LEAKY_RELU_SLOPE = 0.1


@keras.saving.register_keras_serializable("keras_ese")
class ConvUnit(keras.layers.Layer):
    """A convolution, batch normalization and an activation, fused into one layer.

    Training uses the fused batch normalization op, in `training_dtype`. Inference always runs in
    float32, with the normalization folded into the kernel. The kernel is stored as a matrix,
    because the Muon optimizer orthogonalizes only 2D variables.

    Args:
        filters: The number of output channels.
        kernel_size: The kernel's height and width, an odd number. The padding is symmetric.
        strides: The stride along both spatial axes.
        activation: `"silu"`, `"relu"`, `"leaky"` (with Darknet's slope of 0.1) or `None`.
        epsilon: The constant that batch normalization adds to the variance.
        normalize: Whether to apply batch normalization. If `False`, the layer only adds a bias,
            which suits a layer that several pyramid levels share.
        depthwise: Whether to convolve each input channel separately.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int = 1,
        strides: int = 1,
        activation: str | None = "silu",
        epsilon: float = 1e-3,
        normalize: bool = True,
        depthwise: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.kernel_size = kernel_size
        self.strides = strides
        self.activation = activation
        self.epsilon = epsilon
        self.normalize = normalize
        self.depthwise = depthwise
        self.autocast = False
        self.training_dtype = "float32"

    def build(self, input_shape: tuple[int, ...]) -> None:
        # `.keras` files identify these weights by their order.
        fan_in = self.kernel_size**2 * (1 if self.depthwise else input_shape[-1])
        initializer = "he_normal" if self.activation and not self.normalize else "lecun_normal"
        self.kernel = self.add_weight((fan_in, self.filters), initializer, name="kernel")
        shape = (self.filters,)
        self.gamma = self.add_weight(shape, "ones", trainable=self.normalize, name="gamma")
        self.beta = self.add_weight(shape, "zeros", name="beta")
        self.mean = self.add_weight(
            shape, "zeros", trainable=False, aggregation="mean", name="mean"
        )
        self.variance = self.add_weight(
            shape, "ones", trainable=False, aggregation="mean", name="variance"
        )

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        if training and self.trainable:
            return self._call_training(x)
        return self._call_inference(x)

    def _call_inference(self, x: tf.Tensor) -> tf.Tensor:
        kernel, gamma, beta, mean, variance = map(
            _read_weight, (self.kernel, self.gamma, self.beta, self.mean, self.variance)
        )
        scale = gamma * (variance + (self.epsilon if self.normalize else 0.0)) ** -0.5
        padding = "SAME" if self.strides == 1 else self._get_explicit_padding()
        x = self._convolve(tf.cast(x, tf.float32), kernel * scale, padding)
        x = tf.nn.bias_add(x, beta - mean * scale)
        # CPU runtimes fuse this form of SiLU into the convolution.
        return x * tf.sigmoid(x) if self.activation == "silu" else self._apply_activation(x)

    def _call_training(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, self.training_dtype)
        padding = "SAME"
        if self.strides > 1:  # oneDNN has no gradient for a convolution with explicit padding.
            x, padding = tf.pad(x, self._get_explicit_padding()), "VALID"
        x = self._convolve(x, tf.cast(self.kernel, x.dtype), padding)
        if not self.normalize:
            return self._apply_activation(tf.nn.bias_add(x, tf.cast(self.beta, x.dtype)))
        x, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            x, self.gamma.value, self.beta.value, epsilon=self.epsilon
        )
        momentum = _BATCH_NORM_MOMENTUM
        self.mean.assign(momentum * self.mean + (1 - momentum) * mean)
        self.variance.assign(momentum * self.variance + (1 - momentum) * variance)
        return self._apply_activation(x)

    def _get_explicit_padding(self) -> list[list[int]]:
        radius = self.kernel_size // 2
        return [[0, 0], [radius, radius], [radius, radius], [0, 0]]

    def _convolve(self, x: tf.Tensor, kernel: Any, padding: str | list[list[int]]) -> tf.Tensor:
        size, stride = self.kernel_size, self.strides
        if not self.depthwise:
            kernel = tf.reshape(kernel, (size, size, -1, self.filters))
            return tf.nn.conv2d(x, kernel, stride, padding)
        if not isinstance(padding, str):
            x, padding = tf.pad(x, padding), "VALID"
        kernel = tf.reshape(kernel, (size, size, self.filters, 1))
        return tf.nn.depthwise_conv2d(x, kernel, (1, stride, stride, 1), padding)

    def _apply_activation(self, x: tf.Tensor) -> tf.Tensor:
        if self.activation == "leaky":
            return tf.nn.leaky_relu(x, _LEAKY_RELU_SLOPE)
        if self.activation == "silu":
            return _apply_silu(x)
        return keras.activations.get(self.activation)(x)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        batch_size, *sizes, _ = input_shape
        output_sizes = (
            None if size is None else (size + self.strides - 1) // self.strides for size in sizes
        )
        return (batch_size, *output_sizes, self.filters)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "filters": self.filters,
            "kernel_size": self.kernel_size,
            "strides": self.strides,
            "activation": self.activation,
            "epsilon": self.epsilon,
            "normalize": self.normalize,
            "depthwise": self.depthwise,
        }


@tf.custom_gradient
def _apply_silu(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Apply SiLU, with a gradient that reuses the output."""
    y = x * tf.sigmoid(x)
    # Computing the sigmoid again would cost a sixth of a training step.
    return y, lambda upstream: upstream * (y + tf.math.divide_no_nan(y, x) * (1 - y))


def _read_weight(weight: keras.Variable) -> Any:
    """Return the weight's value, as a NumPy array if an export replaced it with a constant."""
    # NumPy then folds the normalization, so that arithmetic stays out of the exported graph.
    value = weight.value
    is_frozen = isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
    return value.numpy() if is_frozen else value


@keras.saving.register_keras_serializable("keras_ese")
class AddUpsampled(keras.layers.Layer):
    """The sum of a fine feature map and a coarse one, upsampled by nearest neighbor."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False

    def call(self, fine: tf.Tensor, coarse: tf.Tensor) -> tf.Tensor:
        coarse = tf.cast(coarse, fine.dtype)
        return fine + tf.raw_ops.ResizeNearestNeighbor(images=coarse, size=tf.shape(fine)[1:3])

    def compute_output_shape(
        self, fine_shape: tuple[int, ...], coarse_shape: tuple[int, ...]
    ) -> tuple[int, ...]:
        return fine_shape
