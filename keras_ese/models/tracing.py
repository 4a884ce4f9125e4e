"""Tracing and freezing of the inference function, for `segment` and for exports."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from keras_ese.inference.model_info import InputScaling
from keras_ese.layers.conv import ConvUnit
from keras_ese.models.inference_graph import TensorColumns
from keras_ese.models.network import iterate_layers

# Maps `(pixels, min_score, levels)` to the columns of `Instances`.
type InferenceFunction = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], TensorColumns]


def get_input_specs(dtype: str, scaling: InputScaling) -> tuple[tf.TensorSpec, ...]:
    """Return the input signature of an inference function, for pixels of type `dtype`.

    All image dimensions are dynamic, so a new image size causes no retracing.
    """
    return (
        tf.TensorSpec((None, None, None), dtype, name="pixels"),
        tf.TensorSpec((), tf.float32, name="min_score"),
        tf.TensorSpec(scaling.levels_shape, tf.float32, name="levels"),
    )


def trace_inference_function(
    function: InferenceFunction, dtype: str, scaling: InputScaling
) -> tf.types.experimental.ConcreteFunction:
    """Trace `function` for pixels of type `dtype`."""
    return tf.function(function, autograph=False).get_concrete_function(
        *get_input_specs(dtype, scaling)
    )


def freeze_weights(function: InferenceFunction, model: keras.Model) -> InferenceFunction:
    """Replace the weights that `function` reads by constants, and fold batch normalization.

    Args:
        function: An inference function that calls `model`.
        model: The model whose current weights are copied.
    """
    # A NumPy array becomes a node of the graph. An eager tensor stays outside the graph, which
    # lets `ConvUnit` fold it.
    conv_units = [layer for layer in iterate_layers(model) if isinstance(layer, ConvUnit)]
    foldable_ids = {id(weight) for unit in conv_units for weight in unit.weights}
    state_mapping = [
        (weight, tf.constant(weight.numpy()) if id(weight) in foldable_ids else weight.numpy())
        for weight in model.weights
    ]

    def run(pixels: tf.Tensor, min_score: tf.Tensor, levels: tf.Tensor) -> TensorColumns:
        with keras.StatelessScope(state_mapping=state_mapping):
            return function(pixels, min_score, levels)

    return run


class TracedInferenceFunction:
    """An inference function on NumPy arrays, traced once per pixel dtype on first use."""

    def __init__(self, function: InferenceFunction, scaling: InputScaling) -> None:
        self._scaling = scaling
        self._function = function
        self._concrete_functions: dict[str, tf.types.experimental.ConcreteFunction] = {}

    def __call__(
        self, pixels: np.ndarray, min_score: float, levels: np.ndarray
    ) -> dict[str, np.ndarray]:
        dtype = "uint8" if pixels.dtype == np.uint8 else "float32"
        if dtype not in self._concrete_functions:
            self._concrete_functions[dtype] = trace_inference_function(
                self._function, dtype, self._scaling
            )
        inputs = (pixels.astype(dtype, copy=False), np.float32(min_score), levels)
        columns = self._concrete_functions[dtype](*map(tf.constant, inputs))
        return {name: column.numpy() for name, column in columns.items()}
