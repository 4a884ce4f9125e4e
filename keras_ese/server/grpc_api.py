"""TF Serving's gRPC services: Predict, GetModelMetadata and GetModelStatus."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata_pb2
from tensorflow_serving.apis import get_model_status_pb2 as status_pb2
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from keras_ese.runtimes.protocol import RpcError
from keras_ese.runtimes.tensor_proto import read_tensor_proto, write_tensor_proto
from keras_ese.server.model_manager import MAX_REQUEST_ROWS, ModelManager

_MAX_ERROR_MESSAGE_LENGTH = 1024
# No input of an export has more than 4 values per row.
_MAX_INPUT_VALUES = 4 * MAX_REQUEST_ROWS


class GrpcServicer(
    prediction_service_pb2_grpc.PredictionServiceServicer,
    model_service_pb2_grpc.ModelServiceServicer,
):
    """The gRPC request handlers for the model of one `ModelManager`."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager

    def add_to_server(self, server: grpc.Server) -> None:
        """Register both services on `server`."""
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(self, server)
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(self, server)

    def Predict(self, request: PredictRequest, context: grpc.ServicerContext) -> PredictResponse:
        with _abort_on_rpc_error(context), self._manager.acquire_queue_slot():
            signature = self._manager.resolve_signature(request.model_spec)
            signature.validate_input_names(request.inputs)
            inputs = {
                name: _parse_input(name, request.inputs[name], tensor_info.dtype)
                for name, tensor_info in signature.definition.inputs.items()
            }
            outputs = self._manager.predict(
                signature, inputs, request.output_filter, context.is_active
            )
        response = PredictResponse()
        response.model_spec.name = self._manager.name
        response.model_spec.signature_name = signature.name
        response.model_spec.version.value = signature.version.number
        for name, values in outputs.items():
            write_tensor_proto(response.outputs[name], values)
        return response

    def GetModelMetadata(
        self, request: metadata_pb2.GetModelMetadataRequest, context: grpc.ServicerContext
    ) -> metadata_pb2.GetModelMetadataResponse:
        with _abort_on_rpc_error(context):
            if set(request.metadata_field) != {"signature_def"}:
                raise RpcError(
                    "INVALID_ARGUMENT",
                    "metadata_field must be ['signature_def']. "
                    f"Received: {list(request.metadata_field)}.",
                )
            return self._manager.get_metadata(request.model_spec)

    def GetModelStatus(
        self, request: status_pb2.GetModelStatusRequest, context: grpc.ServicerContext
    ) -> status_pb2.GetModelStatusResponse:
        with _abort_on_rpc_error(context):
            return self._manager.get_status(request.model_spec)


@contextmanager
def _abort_on_rpc_error(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except RpcError as error:
        context.abort(grpc.StatusCode[error.code], error.message[:_MAX_ERROR_MESSAGE_LENGTH])


def _parse_input(name: str, tensor: TensorProto, expected_dtype: int) -> np.ndarray:
    if tensor.dtype != expected_dtype:
        raise RpcError(
            "INVALID_ARGUMENT", f"Input {name} must have dtype {tf.as_dtype(expected_dtype).name}."
        )
    # A TensorProto can broadcast one value to its shape, so the request size does not limit memory.
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    if math.prod(max(size, 1) for size in shape) > _MAX_INPUT_VALUES:
        raise RpcError(
            "INVALID_ARGUMENT",
            f"Input {name} must have at most {MAX_REQUEST_ROWS} rows. Received: shape={shape}.",
        )
    try:
        return read_tensor_proto(tensor)
    except ValueError as error:
        raise RpcError(
            "INVALID_ARGUMENT", f"The values of input {name} do not match shape={shape}: {error}"
        ) from None
