"""The signatures and the graph of a SavedModel export."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_ese.results.instances import COLUMN_NAMES
from keras_ese.runtimes.saved_model import SavedModelSession

# These ops exist in TensorFlow 2.3 and later, so every recent TF Serving release supports them.
STANDARD_OPS = """
Abs AddN AddV2 All Any ArgMax BiasAdd BroadcastTo Cast ConcatV2 Const Conv2D Cumsum DecodeJpeg
DecodePng DecodeRaw Equal Exp ExpandDims Fill FloorDiv FloorMod GatherV2 Greater GreaterEqual
Identity IsFinite IsNan Less LessEqual LogicalAnd LogicalNot LogicalOr MatMul Max MaxPool Maximum
Mean MergeV2Checkpoints Min Minimum Mul Neg NoOp NonMaxSuppressionV3 NotEqual OnesLike Pack Pad
PartitionedCall Placeholder Pow Prod Range RealDiv Relu Reshape ResizeBilinear
ResizeNearestNeighbor RestoreV2 ReverseV2 Rsqrt SaveV2 Select SelectV2 Shape ShardedFilename
Sigmoid Size Split SplitV Squeeze StatefulPartitionedCall StatelessIf StatelessWhile
StaticRegexFullMatch StaticRegexReplace StopGradient StridedSlice StringJoin StringLength Sub
Substr Sum Tile TopKV2 Transpose Unpack Where
""".split()  # noqa: SIM905

TENSORFLOW_ONLY_SCRIPT = """
import json, sys
for name in ("keras", "keras_cv", "keras_ese", "tf_keras"):
    sys.modules[name] = None
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

directory, statuses = sys.argv[1], {}
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    signatures = tf.compat.v1.saved_model.load(session, ["serve"], directory).signature_def
    for record in tf.compat.v1.io.tf_record_iterator(
        directory + "/assets.extra/tf_serving_warmup_requests"
    ):
        request = PredictionLog.FromString(record).predict_log.request
        name = request.model_spec.signature_name
        signature = signatures[name]
        fetches = {key: tensor.name for key, tensor in signature.outputs.items()}
        feeds = {
            signature.inputs[key].name: tf.make_ndarray(tensor)
            for key, tensor in request.inputs.items()
        }
        outputs = session.run(fetches, feeds)
        statuses[name] = outputs["status"].tolist() if "status" in outputs else None
print(json.dumps(statuses), flush=True)

from tensorflow.python.tools import saved_model_cli
sys.argv = ["saved_model_cli", "run", "--dir", directory, "--tag_set", "serve", *sys.argv[2:]]
saved_model_cli.main()
"""


@pytest.fixture(scope="module")
def session(export_directory):
    return SavedModelSession(export_directory / "1")


@pytest.fixture(scope="module")
def nodes(export_directory):
    saved_model = SavedModel.FromString((export_directory / "1" / "saved_model.pb").read_bytes())
    graph = saved_model.meta_graphs[0].graph_def
    function_nodes = [node for function in graph.library.function for node in function.node_def]
    return [*graph.node, *function_nodes]


def make_dummy_input(tensor_info, batch_size):
    dtype = tf.as_dtype(tensor_info.dtype)
    if dtype == tf.string:
        return [b"junk"] * batch_size
    row_shape = [dim.size for dim in tensor_info.tensor_shape.dim[1:]]
    return np.zeros([batch_size, *row_shape], dtype.as_numpy_dtype)


def test_default_signature_has_documented_inputs_and_outputs(session):
    signature = session.signatures["serving_default"]
    assert set(signature.inputs) == {"image_bytes"}
    assert set(signature.outputs) == {"num_detections", "status", *COLUMN_NAMES}


def test_every_signature_supports_batching(session):
    for name, signature in session.signatures.items():
        for tensor in signature.inputs.values():
            batch_size, *row_shape = (dim.size for dim in tensor.tensor_shape.dim)
            assert batch_size == -1 and -1 not in row_shape
        inputs = {key: make_dummy_input(tensor, 3) for key, tensor in signature.inputs.items()}
        if inputs:
            assert {len(values) for values in session.run(name, inputs).values()} == {3}


def test_batch_rows_are_independent(session, trained_model, rgb_image, encode_image):
    rows = [
        encode_image(rgb_image, "JPEG"),
        b"",
        encode_image(rgb_image[:40, :70]),
        b"junk",
        encode_image(rgb_image),
    ]
    min_scores = [-1, 0, 0.02, 0, 1]
    outputs = session.run("with_min_score", {"image_bytes": rows, "min_score": min_scores})
    assert outputs["status"].tolist() == [0, 1, 0, 2, 0]
    expected = {0: trained_model.segment(rows[0]), 2: trained_model.segment(rows[2], 0.02)}
    assert outputs["num_detections"].tolist() == [len(expected.get(row, ())) for row in range(5)]
    for name in COLUMN_NAMES:
        assert outputs[name].shape[:2] == (5, outputs["num_detections"].max())
        for row, count in enumerate(outputs["num_detections"]):
            assert not outputs[name][row, count:].any()
        for row, instances in expected.items():
            np.testing.assert_allclose(
                outputs[name][row, : len(instances)], getattr(instances, name), atol=2e-3
            )


def test_graph_uses_only_standard_ops_and_no_xla(nodes):
    assert {node.op for node in nodes} - set(STANDARD_OPS) == set()
    assert not any(node.attr["_XlaMustCompile"].b for node in nodes)


def test_graph_stores_weights_once(nodes, trained_model):
    kernel_count = sum(len(weight.shape) > 1 for weight in trained_model.network.weights)
    assert sum(node.op == "Conv2D" for node in nodes) == kernel_count


def test_convolutions_are_fused_inside_batch_loop(session, rgb_image, encode_image):
    signature = session.signatures["serving_default"]
    run_metadata = tf.compat.v1.RunMetadata()
    options = tf.compat.v1.RunOptions(output_partition_graphs=True)
    feeds = {signature.inputs["image_bytes"].name: [encode_image(rgb_image)]}
    session._session.run(signature.outputs["polygons"].name, feeds, options, run_metadata)
    convolutions = [
        node
        for graph in run_metadata.partition_graphs
        for node in graph.node
        if "Conv2D" in node.op
    ]
    if not any(node.op.startswith("_Mkl") for node in convolutions):
        pytest.skip("oneDNN is disabled on this CPU")
    has_fused_activation = [b"_MklSwish" in node.attr["fused_ops"].list.s for node in convolutions]
    assert np.mean(has_fused_activation) > 0.7
    assert np.mean([node.attr["is_filter_const"].b for node in convolutions]) > 0.9


def test_export_runs_without_keras_and_in_saved_model_cli(
    export_directory, trained_model, rgb_image, encode_image, tmp_path
):
    data = encode_image(rgb_image)
    np.save(tmp_path / "image.npy", np.array([data]))
    cli_arguments = ["--signature_def", "serving_default", "--outdir", tmp_path]
    cli_arguments += ["--inputs", f"image_bytes={tmp_path / 'image.npy'}"]
    command = [sys.executable, "-c", TENSORFLOW_ONLY_SCRIPT, export_directory / "1", *cli_arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    detection_signatures = ("serving_default", "with_min_score", "compact", "from_pixels")
    expected_statuses = {name: [0] for name in detection_signatures} | {"info": None}
    assert json.loads(process.stdout.splitlines()[0]) == expected_statuses
    polygons = np.load(tmp_path / "polygons.npy")[0]
    np.testing.assert_allclose(polygons, trained_model.segment(data).polygons, atol=2e-3)


def test_tf_saved_model_load_accepts_export(stub_export_directory, encode_image):
    saved_model = tf.saved_model.load(str(stub_export_directory / "1"))
    outputs = saved_model.signatures["serving_default"](
        tf.constant([encode_image(np.eye(2, dtype=np.uint8))])
    )
    assert outputs["centers"].numpy().tolist() == [[[0.5, 0.5], [1.5, 1.5]]]
    assert not saved_model.signatures["serving_default"].variables
