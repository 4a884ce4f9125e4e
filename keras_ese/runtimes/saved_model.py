"""The in-process runtime for SavedModels. Like TF Serving, it loads them into a graph session."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from keras_ese.errors import ModelError
from keras_ese.inference.model_info import ModelInfo
from keras_ese.runtimes.protocol import NamedArrays, RpcError
from keras_ese.runtimes.signature_predictor import SignaturePredictor

_MAX_REASON_LENGTH = 300


class SavedModelSession:
    """A thread-safe session that runs the signatures of a SavedModel.

    Args:
        version_directory: The directory that contains `saved_model.pb`.

    Attributes:
        signatures: Each `SignatureDef` by name.

    Raises:
        ModelError: If the SavedModel is missing or corrupt.
    """

    def __init__(self, version_directory: Path) -> None:
        config = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
            inter_op_parallelism_threads=tf.config.threading.get_inter_op_parallelism_threads(),
            allow_soft_placement=True,
            gpu_options={"allow_growth": True},
        )
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        try:
            with self._session.graph.as_default(), _suppress_deprecation_warnings():
                meta_graph = tf.compat.v1.saved_model.load(
                    self._session, [tf.saved_model.SERVING], str(version_directory)
                )
        except (OSError, RuntimeError, ValueError, DecodeError, tf.errors.OpError) as error:
            reason = str(error).strip().splitlines()[0][:_MAX_REASON_LENGTH]
            raise ModelError(f"{version_directory} cannot be loaded: {reason}") from error
        # A reference to a submessage would keep all of `meta_graph`, with the weights, in memory.
        self.signatures = {
            name: type(signature_def).FromString(signature_def.SerializeToString())
            for name, signature_def in meta_graph.signature_def.items()
        }

    def run(
        self, signature: str, inputs: Mapping[str, np.ndarray], output_names: Iterable[str] = ()
    ) -> NamedArrays:
        """Run a signature.

        Args:
            signature: A key of `signatures`.
            inputs: The signature's inputs by name, each with a leading batch dimension.
            output_names: The outputs to compute. The default is all of them.

        Returns:
            The outputs by name.

        Raises:
            tf.errors.OpError: If an op fails, such as the decoding of a corrupt image.
            ValueError: If an input has the wrong shape.
        """
        signature_def = self.signatures[signature]
        outputs = signature_def.outputs
        fetches = {name: outputs[name].name for name in output_names or outputs}
        feeds = {signature_def.inputs[name].name: values for name, values in inputs.items()}
        return self._session.run(fetches, feeds)


def load_saved_model(version_directory: Path, info: ModelInfo) -> SignaturePredictor:
    """Load a SavedModel export.

    Raises:
        ModelError: If the SavedModel is missing or corrupt.
    """
    session = SavedModelSession(version_directory)

    def run_signature(signature: str, inputs: NamedArrays) -> NamedArrays:
        try:
            return session.run(signature, inputs)
        except tf.errors.InvalidArgumentError as error:
            raise RpcError("INVALID_ARGUMENT", error.message) from None

    return SignaturePredictor(run_signature, info)


@contextmanager
def _suppress_deprecation_warnings() -> Iterator[None]:
    """Filter the warning that TensorFlow logs for its only public loader into a session."""

    def should_log(record: logging.LogRecord) -> bool:
        return "is deprecated" not in record.getMessage()

    tf.get_logger().addFilter(should_log)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(should_log)
