"""An export uses only what the TensorFlow release in `deploy/`'s TF Serving image defines."""

import lzma
from pathlib import Path

import pytest
import tensorflow as tf
import yaml
from tensorflow.core.framework.op_def_pb2 import OpList
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import keras_ese as ese

COMPOSE_PATH = Path(__file__).parents[2] / "deploy" / "compose.yaml"


@pytest.fixture(scope="module")
def server_ops():
    image = yaml.safe_load(COMPOSE_PATH.read_text())["services"]["segmenter"]["image"]
    path = Path(__file__).with_name(f"tensorflow_{image.partition(':')[2]}_ops.pb.xz")
    return {op.name: op for op in OpList.FromString(lzma.decompress(path.read_bytes())).op}


def read_graph(version_directory):
    saved_model = SavedModel.FromString((version_directory / "saved_model.pb").read_bytes())
    return saved_model.meta_graphs[0].graph_def


def find_incompatibilities(graph, server_ops):
    """Return the ops, attributes and attribute values of `graph` that `server_ops` rejects."""
    functions = {function.signature.name: function for function in graph.library.function}
    nodes = [*graph.node, *(node for function in functions.values() for node in function.node_def)]
    problems = set()
    for node in nodes:
        if node.op not in server_ops:
            problems |= {node.op} - functions.keys()
            continue
        definitions = {attribute.name: attribute for attribute in server_ops[node.op].attr}
        for name, definition in definitions.items():
            if name not in node.attr and not definition.HasField("default_value"):
                problems.add(f"{node.op}.{name} is missing")
        for name, value in node.attr.items():
            if name in definitions:
                allowed = definitions[name].allowed_values.list
                for kind in ("type", "s"):
                    is_scalar = value.HasField(kind)
                    values = [getattr(value, kind)] if is_scalar else getattr(value.list, kind)
                    if (choices := getattr(allowed, kind)) and not set(values) <= set(choices):
                        problems.add(f"{node.op}.{name} has an unsupported value")
            elif not name.startswith("_"):  # TensorFlow does not validate internal attributes.
                problems.add(f"{node.op}.{name}")
    return problems


def test_rgb_export_is_compatible_with_server(export_directory, server_ops):
    assert find_incompatibilities(read_graph(export_directory / "1"), server_ops) == set()


def test_preset_export_is_compatible_with_server(tmp_path, server_ops):
    graph = read_graph(ese.load("nuclei").export(tmp_path))
    assert find_incompatibilities(graph, server_ops) == set()


@pytest.mark.parametrize("detector", ["yolo", "retinanet", "faster_rcnn", "polarmask"])
def test_detector_export_is_compatible_with_server(
    detector, scenes, tmp_path, server_ops, export_untrained
):
    model = ese.Segmenter.for_dataset(
        scenes, detector=detector, backbone="darknet_tiny", strides=(8,), width=16
    )
    assert (
        find_incompatibilities(read_graph(export_untrained(model, tmp_path)), server_ops) == set()
    )


def test_compatibility_check_reports_unknown_op_attribute_and_type(export_directory, server_ops):
    graph = read_graph(export_directory / "1")
    nodes = {node.op: node for function in graph.library.function for node in function.node_def}
    nodes["Sigmoid"].op = "FutureOp"
    nodes["Conv2D"].attr["future_attribute"].b = True
    nodes["Conv2D"].attr["T"].type = tf.string.as_datatype_enum
    del nodes["Conv2D"].attr["strides"]
    assert find_incompatibilities(graph, server_ops) == {
        "FutureOp",
        "Conv2D.future_attribute",
        "Conv2D.T has an unsupported value",
        "Conv2D.strides is missing",
    }
