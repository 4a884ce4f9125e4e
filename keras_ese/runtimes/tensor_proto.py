"""Conversion between arrays and `TensorProto`s with typed value fields, as TF Serving uses."""

import math

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

_VALUE_FIELD_BY_DTYPE = {
    tf.float32: "float_val",
    tf.int32: "int_val",
    tf.int64: "int64_val",
    tf.string: "string_val",
}
_LENGTH_DELIMITED_WIRE_TYPE = 2
_FLOAT_VAL_TAG = bytes([TensorProto.FLOAT_VAL_FIELD_NUMBER << 3 | _LENGTH_DELIMITED_WIRE_TYPE])


def write_tensor_proto(tensor: TensorProto, values: np.ndarray) -> None:
    """Copy an array into a `TensorProto`.

    Args:
        tensor: An empty message, which is modified in place.
        values: A float32, int32 or int64 array, or an object array of `bytes`.
    """
    dtype = tf.as_dtype(values.dtype)
    tensor.dtype = dtype.as_datatype_enum
    for size in values.shape:
        tensor.tensor_shape.dim.add(size=size)
    if dtype == tf.float32 and values.size:
        # On the wire, packed `float_val` differs from `tensor_content` only in its one-byte tag.
        # Replacing the tag avoids creating a Python float for each value.
        serialized = TensorProto(tensor_content=values.tobytes()).SerializeToString()
        tensor.MergeFromString(_FLOAT_VAL_TAG + serialized[1:])
    else:
        getattr(tensor, _VALUE_FIELD_BY_DTYPE[dtype]).extend(values.ravel().tolist())


def read_tensor_proto(tensor: TensorProto) -> np.ndarray:
    """Convert a float32, int32, int64 or string `TensorProto` to an array.

    Raises:
        ValueError: If the number of values does not match the shape.
    """
    dtype = tf.as_dtype(tensor.dtype)
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    values = getattr(tensor, _VALUE_FIELD_BY_DTYPE[dtype])
    if dtype != tf.string and len(values) != math.prod(shape):
        return tf.make_ndarray(tensor)  # It uses `tensor_content`, or broadcasts one value.
    return np.array(values, dtype.as_numpy_dtype).reshape(shape)
