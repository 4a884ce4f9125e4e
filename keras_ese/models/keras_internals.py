"""The only uses of private Keras and keras-hub APIs, for which no public equivalent exists.

Each function has a test, so that an incompatible upgrade fails there first.
"""

from typing import Any

import keras


def get_producer(tensor: keras.KerasTensor) -> keras.Operation:
    """Return the layer or op that outputs a symbolic tensor."""
    return tensor._keras_history.operation


def get_consumers(operation: keras.Operation) -> list[keras.Operation]:
    """Return the layers and ops that were called on the output of `operation`, once per call."""
    return [node.operation for node in operation._outbound_nodes]


def get_variable_index(optimizer: keras.Optimizer, variable: Any) -> int:
    """Return the index of `variable` in the list that `optimizer` was built with.

    Args:
        optimizer: A built optimizer.
        variable: A Keras variable, or the TensorFlow variable (or replica of it) that
            `update_step` receives, which has no `path`.
    """
    return optimizer._get_variable_index(variable)


def is_mobilenet_block(layer: keras.Operation) -> bool:
    """Return whether `layer` is one of the MobileNet blocks that keras-hub does not export."""
    return ".mobilenet." in type(layer).__module__
