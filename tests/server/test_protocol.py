"""TF Serving's protocol, tested on the local server and, if installed, on TF Serving itself."""

import base64
import json
import shutil
import socket
import subprocess
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata_pb2
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, ModelVersionStatus
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from keras_ese.results.instances import COLUMN_NAMES

MODEL_PATH = "/v1/models/scenes"
OUTPUT_NAMES = {"num_detections", "status", *COLUMN_NAMES}


class RawClient:
    """A client that uses only plain HTTP and the generated gRPC stubs."""

    def __init__(self, port, rest_port):
        self.rest_port = rest_port
        self.channel = grpc.insecure_channel(f"127.0.0.1:{port}")
        self.prediction_stub = PredictionServiceStub(self.channel)

    def send_http_request(self, path, body=None):
        connection = HTTPConnection("127.0.0.1", self.rest_port, timeout=60)
        text = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, text)
        with connection.getresponse() as response:
            assert response.getheader("Content-Type") == "application/json"
            return response.status, json.load(response)

    def predict(self, inputs, output_filter=(), **spec):
        tensors = {name: tf.make_tensor_proto(values) for name, values in inputs.items()}
        request = PredictRequest(
            model_spec={"name": "scenes"} | spec, inputs=tensors, output_filter=output_filter
        )
        return self.prediction_stub.Predict(request, timeout=60)


@pytest.fixture(scope="module", params=["keras-ese", "tensorflow_model_server"])
def raw_client(request, wait_until):
    if request.param == "keras-ese":
        yield RawClient(*(urlsplit(url).port for url in request.getfixturevalue("server_urls")))
        return
    if not shutil.which(request.param):
        pytest.skip("tensorflow_model_server is not on PATH")
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        port, rest_port = (listener.getsockname()[1] for listener in sockets)
    flags = {
        "port": port,
        "rest_api_port": rest_port,
        "model_name": "scenes",
        "model_base_path": request.getfixturevalue("export_directory"),
        "monitoring_config_file": Path(__file__).parents[2] / "deploy" / "monitoring.config",
    }

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", rest_port)) == 0

    command = [request.param, *(f"--{name}={value}" for name, value in flags.items())]
    with subprocess.Popen(command) as process:
        try:
            wait_until(is_listening)
            yield RawClient(port, rest_port)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def jpeg_bytes(rgb_image, encode_image):
    return encode_image(rgb_image, "JPEG")


def encode_base64(data):
    return {"b64": base64.b64encode(data).decode()}


def test_rest_predict_accepts_row_format(raw_client, trained_model, jpeg_bytes):
    expected = trained_model.segment(jpeg_bytes)
    for rows in (
        [encode_base64(jpeg_bytes), "junk"],
        [{"image_bytes": encode_base64(jpeg_bytes)}, {"image_bytes": "junk"}],
    ):
        code, response = raw_client.send_http_request(
            f"{MODEL_PATH}:predict", {"instances": rows, "ignored": 1}
        )
        valid_row, invalid_row = response["predictions"]
        assert code == 200 and set(valid_row) == OUTPUT_NAMES
        assert (valid_row["status"], invalid_row["status"], invalid_row["num_detections"]) == (
            0,
            2,
            0,
        )
        assert valid_row["num_detections"] == len(expected) > 0
        np.testing.assert_allclose(valid_row["polygons"], expected.polygons, atol=2e-3)
        assert np.shape(invalid_row["polygons"]) == expected.polygons.shape


def test_rest_predict_accepts_columnar_format(raw_client, trained_model, jpeg_bytes):
    code, response = raw_client.send_http_request(
        f"{MODEL_PATH}/versions/1:predict", {"inputs": [encode_base64(jpeg_bytes)]}
    )
    assert code == 200 and set(response["outputs"]) == OUTPUT_NAMES
    inputs = {
        "image_bytes": [encode_base64(jpeg_bytes)] * 3,
        "min_score": [1, 0.01, float("nan")],
        "other": 0,
    }
    _, response = raw_client.send_http_request(
        f"{MODEL_PATH}:predict", {"signature_name": "compact", "inputs": inputs}
    )
    expected_counts = [
        0,
        len(trained_model.segment(jpeg_bytes, 0.01)),
        len(trained_model.segment(jpeg_bytes)),
    ]
    assert response["outputs"]["num_detections"] == expected_counts
    assert "polygons" not in response["outputs"]


def test_info_signature_returns_classes_and_codec(raw_client, trained_model):
    _, response = raw_client.send_http_request(
        f"{MODEL_PATH}:predict", {"signature_name": "info", "instances": [0]}
    )
    (info,) = response["predictions"]
    assert info["class_names"] == list(trained_model.info.class_names)
    assert info["category_ids"] == list(trained_model.info.category_ids)
    assert info["codec_fingerprint"] == trained_model.codec.fingerprint
    assert json.loads(info["description"])["info"]["codec"] == trained_model.codec.get_config()


def test_rest_returns_status_and_metadata(raw_client):
    for path in (MODEL_PATH, f"{MODEL_PATH}/versions/1"):
        ok_status = {"error_code": "OK", "error_message": ""}
        status = {"version": "1", "state": "AVAILABLE", "status": ok_status}
        assert raw_client.send_http_request(path) == (200, {"model_version_status": [status]})
    _, response = raw_client.send_http_request(f"{MODEL_PATH}/metadata")
    assert (response["model_spec"]["name"], response["model_spec"]["version"]) == ("scenes", "1")
    signature = response["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert signature["inputs"]["image_bytes"]["dtype"] == "DT_STRING"


@pytest.mark.parametrize(
    ("path", "body", "code", "message"),
    [
        ("/v1/models/other:predict", {"instances": [""]}, 404, "Latest(other)"),
        (f"{MODEL_PATH}/versions/9:predict", {"instances": [""]}, 404, "Specific(scenes, 9)"),
        (f"{MODEL_PATH}/labels/canary:predict", {"instances": [""]}, 400, "canary"),
        ("/v1/models/other", None, 404, "Could not find"),
        (f"{MODEL_PATH}/versions/9", None, 404, "Could not find"),
        ("/v1/models/other/metadata", None, 404, "Latest(other)"),
        ("/v1/models/other:predict", "{", 400, "JSON Parse error"),
        (f"{MODEL_PATH}:predict", "", 400, "JSON Parse error"),
        (f"{MODEL_PATH}:predict", {"signature_name": "nope", "instances": [""]}, 400, "nope"),
        (f"{MODEL_PATH}:predict", {"signature_name": 5, "instances": [""]}, 400, "signature_name"),
        (
            f"{MODEL_PATH}:predict",
            {"signature_name": "compact", "inputs": {"image_bytes": [""]}},
            400,
            "min_score",
        ),
        (f"{MODEL_PATH}:predict", {}, 400, "instances"),
        (f"{MODEL_PATH}:predict", {"instances": [""], "inputs": [""]}, 400, "instances"),
        (f"{MODEL_PATH}:predict", {"instances": []}, 400, "instances"),
        (f"{MODEL_PATH}:predict", {"instances": [1]}, 400, "string"),
        (f"{MODEL_PATH}:predict", {"instances": [{"b64": "-_-_"}]}, 400, "base64"),
        (f"{MODEL_PATH}:predict", {"signature_name": "info", "instances": [1.0]}, 400, "int32"),
        (f"{MODEL_PATH}:explain", {"instances": [""]}, 400, "Malformed request"),
    ],
)
def test_rest_invalid_request_returns_error(raw_client, path, body, code, message):
    status, response = raw_client.send_http_request(path, body)
    assert status == code and list(response) == ["error"] and message in response["error"]


def test_grpc_predict_matches_keras(raw_client, trained_model, jpeg_bytes):
    response = raw_client.predict({"image_bytes": [jpeg_bytes, b""]})
    expected = trained_model.segment(jpeg_bytes)
    spec = response.model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == ("scenes", 1, "serving_default")
    assert set(response.outputs) == OUTPUT_NAMES and response.outputs["status"].int_val == [0, 1]
    assert len(response.outputs["polygons"].float_val) == 2 * expected.polygons.size
    polygons = tf.make_ndarray(response.outputs["polygons"])
    np.testing.assert_allclose(polygons[0], expected.polygons, atol=2e-3)
    assert list(raw_client.predict({"image_bytes": [b""]}, ["status"]).outputs) == ["status"]


def test_grpc_returns_status_and_metadata(raw_client):
    request = GetModelStatusRequest(model_spec={"name": "scenes"})
    (status,) = (
        ModelServiceStub(raw_client.channel).GetModelStatus(request, 60).model_version_status
    )
    assert (status.version, status.state) == (1, ModelVersionStatus.AVAILABLE)
    request = metadata_pb2.GetModelMetadataRequest(model_spec={"name": "scenes"})
    with pytest.raises(grpc.RpcError) as exception_info:
        raw_client.prediction_stub.GetModelMetadata(request, 60)
    assert exception_info.value.code() == StatusCode.INVALID_ARGUMENT
    request.metadata_field.append("signature_def")
    signatures = metadata_pb2.SignatureDefMap()
    response = raw_client.prediction_stub.GetModelMetadata(request, 60)
    assert response.metadata["signature_def"].Unpack(signatures)
    assert set(signatures.signature_def["serving_default"].outputs) == OUTPUT_NAMES


@pytest.mark.parametrize(
    ("overrides", "code", "message"),
    [
        ({"name": "other"}, StatusCode.NOT_FOUND, "Latest(other)"),
        ({"version": {"value": 9}}, StatusCode.NOT_FOUND, "Specific(scenes, 9)"),
        ({"version_label": "canary"}, StatusCode.INVALID_ARGUMENT, "canary"),
        ({"signature_name": "nope"}, StatusCode.FAILED_PRECONDITION, "nope"),
        ({"signature_name": "compact"}, StatusCode.INVALID_ARGUMENT, "min_score"),
        ({"inputs": {"image_bytes": [b""], "extra": [1]}}, StatusCode.INVALID_ARGUMENT, "extra"),
        ({"inputs": {"image_bytes": [1.0]}}, StatusCode.INVALID_ARGUMENT, "string"),
        ({"output_filter": ["nope"]}, StatusCode.INVALID_ARGUMENT, "nope"),
        ({"output_filter": ["boxes", "boxes"]}, StatusCode.INVALID_ARGUMENT, "boxes"),
    ],
)
def test_grpc_invalid_request_returns_error(raw_client, overrides, code, message):
    with pytest.raises(grpc.RpcError) as exception_info:
        raw_client.predict(**{"inputs": {"image_bytes": [b""]}} | overrides)
    assert exception_info.value.code() == code and message in exception_info.value.details()


def test_truncated_image_fails_only_its_request(raw_client, jpeg_bytes):
    code, response = raw_client.send_http_request(
        f"{MODEL_PATH}:predict", {"instances": [encode_base64(jpeg_bytes[:-500])]}
    )
    assert code == 400 and "Invalid JPEG data" in response["error"]
    with pytest.raises(grpc.RpcError) as exception_info:
        raw_client.predict({"image_bytes": [jpeg_bytes[:-500]]})
    assert exception_info.value.code() == StatusCode.INVALID_ARGUMENT
    assert raw_client.predict({"image_bytes": [jpeg_bytes]}).outputs["status"].int_val == [0]
