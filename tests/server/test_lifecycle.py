"""The local server's request limits, version polling and startup errors."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest
import urllib3
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

import keras_ese as ese
from keras_ese.errors import ModelError, ServingError
from keras_ese.runtimes.signatures import WARMUP_REQUESTS_PATH
from keras_ese.server.lifecycle import serve
from keras_ese.server.model_manager import ModelManager

ONE_PIXEL_IMAGE = np.ones((1, 1), np.uint8)


@pytest.fixture(scope="module")
def limited_urls(stub_export_directory):
    with serve(stub_export_directory, "dots", max_body=100_000, max_queue=1) as urls:
        yield urls


def test_server_rejects_oversized_body(limited_urls):
    for url in limited_urls:
        client = ese.load(url)
        with pytest.raises(ServingError, match=r"100,?000.*RESOURCE_EXHAUSTED"):
            client.segment(np.zeros((2000, 2000), np.uint8))
        assert len(client.segment(ONE_PIXEL_IMAGE)) == 1
    chunks = (b" " * 60_000 for _ in range(2))  # Sent without a Content-Length header.
    assert urllib3.request("POST", f"{limited_urls.rest}:predict", body=chunks).status == 413


def test_server_validates_row_count_and_shape(limited_urls):
    for rows, status in (([""] * 1000, 200), ([""] * 1001, 400), ([[""]], 400), ([[""], ""], 400)):
        response = urllib3.request("POST", f"{limited_urls.rest}:predict", json={"instances": rows})
        assert response.status == status
    stub = PredictionServiceStub(grpc.insecure_channel(urlsplit(limited_urls.grpc).netloc))
    for size in (2**40, 2):
        tensor = {
            "dtype": "DT_STRING",
            "tensor_shape": {"dim": [{"size": size}]},
            "string_val": [b"a"],
        }
        with pytest.raises(grpc.RpcError) as exception_info:
            stub.Predict(
                PredictRequest(model_spec={"name": "dots"}, inputs={"image_bytes": tensor}), 60
            )
        assert exception_info.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_server_with_full_queue_returns_unavailable(limited_urls, monkeypatch):
    clients = [ese.load(url, retries=0) for url in limited_urls]
    barrier = threading.Barrier(4)
    release_event = threading.Event()
    original_predict = ModelManager.predict

    def predict_after_release(*arguments):
        barrier.wait(60)
        release_event.wait(60)
        return original_predict(*arguments)

    monkeypatch.setattr(ModelManager, "predict", predict_after_release)
    with ThreadPoolExecutor(3) as executor:
        futures = [
            executor.submit(client.segment, ONE_PIXEL_IMAGE) for client in (*clients, clients[0])
        ]
        barrier.wait(60)
        for client in clients:
            with pytest.raises(ServingError, match=r"queue is full.*UNAVAILABLE"):
                client.segment(ONE_PIXEL_IMAGE)
        assert urllib3.request("GET", limited_urls.rest).status == 200
        release_event.set()
    assert [len(future.result()) for future in futures] == [1, 1, 1]


def test_server_handles_corrupt_version_unloading_and_rollback(
    stub_export_directory, publish_version, wait_until, tmp_path
):
    base_directory = tmp_path / "export"
    publish_version(stub_export_directory / "1", base_directory, 1)
    corrupt_version = shutil.copytree(stub_export_directory / "2", tmp_path / "broken")
    (corrupt_version / WARMUP_REQUESTS_PATH).write_bytes(b"not a record at all")
    with serve(base_directory, "dots", poll_seconds=0.02) as urls:

        def get_statuses():
            response = urllib3.request("GET", urls.rest).json()
            return {int(status["version"]): status for status in response["model_version_status"]}

        def get_states():
            return {number: status["state"] for number, status in get_statuses().items()}

        def wait_for_states(expected_states):
            wait_until(lambda: get_states() == expected_states)

        publish_version(corrupt_version, base_directory, 2)
        wait_for_states({1: "AVAILABLE", 2: "END"})
        assert "warm-up failed" in get_statuses()[2]["status"]["error_message"]
        assert len(ese.load(urls.rest).segment(ONE_PIXEL_IMAGE)) == 1

        (base_directory / "2").rename(tmp_path / "2")
        (base_directory / "1").rename(tmp_path / "1")
        wait_for_states({1: "END", 2: "END"})
        with pytest.raises(ServingError, match="NOT_FOUND"):
            ese.load(urls.rest)

        (tmp_path / "1").rename(base_directory / "1")
        wait_for_states({1: "AVAILABLE", 2: "END"})


def test_serve_rejects_invalid_directory(stub_export_directory, tmp_path):
    (tmp_path / "empty_version" / "1").mkdir(parents=True)
    for directory, message in [
        (tmp_path / "missing", "no numbered version"),
        (stub_export_directory / "1", "folder above"),
        (tmp_path / "empty_version", "cannot be loaded"),
    ]:
        with pytest.raises(ModelError, match=message), serve(directory, "dots"):
            pass


def test_serve_rejects_port_in_use(stub_export_directory, limited_urls):
    for port_in_use in (
        {"port": urlsplit(limited_urls.grpc).port},
        {"rest_port": urlsplit(limited_urls.rest).port},
    ):
        with (
            pytest.raises(ServingError, match="Cannot listen"),
            serve(stub_export_directory, "dots", **port_in_use),
        ):
            pass
