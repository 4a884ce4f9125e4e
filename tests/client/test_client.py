"""The gRPC and REST clients, against a local server."""

import json
import shutil
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tifffile
from PIL import Image
from typer.testing import CliRunner

import keras_ese as ese
from keras_ese.cli import app
from keras_ese.errors import ConfigError, ImageError, ServingError
from keras_ese.runtimes.protocol import RpcError
from keras_ese.server.lifecycle import TlsFiles, serve
from keras_ese.server.model_manager import ModelManager

ONE_PIXEL_IMAGE = np.ones((1, 1), np.uint8)
INVERSE_TRANSPOSE_BY_ORIENTATION = {
    1: None,
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.fixture(scope="module", params=["grpc", "rest"])
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def client(server_urls, protocol):
    with ese.load(getattr(server_urls, protocol)) as client:
        yield client


@pytest.fixture(scope="module")
def stub_urls(stub_export_directory):
    with serve(stub_export_directory, "dots") as urls:
        yield urls


@pytest.fixture
def stub_url(stub_urls, protocol):
    return getattr(stub_urls, protocol)


@pytest.fixture
def set_predict_hook(monkeypatch):
    """A function that makes the server call `hook(signature_name)` before each prediction."""
    original_predict = ModelManager.predict

    def set_predict_hook(hook):
        def predict_with_hook(self, signature, *arguments):
            hook(signature.name)
            return original_predict(self, signature, *arguments)

        monkeypatch.setattr(ModelManager, "predict", predict_with_hook)

    return set_predict_hook


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_segment_matches_keras_for_every_orientation(
    client, trained_model, rgb_image, encode_image, assert_instances_close, set_predict_hook, format
):
    signatures = []
    set_predict_hook(signatures.append)
    for orientation, transpose in INVERSE_TRANSPOSE_BY_ORIENTATION.items():
        image, exif = Image.fromarray(rgb_image), Image.Exif()
        exif[0x0112] = orientation
        data = encode_image(
            image if transpose is None else image.transpose(transpose), format, exif=exif
        )
        instances = client.segment(data)
        assert instances.image_size == rgb_image.shape[:2]
        assert_instances_close(
            instances, trained_model.segment(data if format == "JPEG" else rgb_image)
        )
    assert signatures == ["with_min_score"] * 8  # The server applied the orientation.


def test_segment_matches_keras_for_other_image_formats(
    client, trained_model, rgb_image, encode_image, assert_instances_close
):
    cmyk_jpeg = encode_image(Image.fromarray(rgb_image).convert("CMYK"), "JPEG")
    for image in (
        cmyk_jpeg,
        encode_image(rgb_image, "WEBP"),
        encode_image(rgb_image, "TIFF"),
        Image.fromarray(rgb_image),
    ):
        assert_instances_close(
            client.segment(image, min_score=0.05), trained_model.segment(image, min_score=0.05)
        )
    assert_instances_close(
        client.segment(encode_image(rgb_image)), trained_model.segment(rgb_image)
    )
    empty_instances = client.segment(rgb_image, min_score=1)
    assert empty_instances.coefficients.shape == (0, trained_model.codec.num_coefficients)
    assert empty_instances.labels.dtype == np.int32


def test_compact_response_approximates_polygons(
    server_urls, protocol, trained_model, rgb_image, encode_image
):
    client = ese.load(getattr(server_urls, protocol), compact=True)
    instances, expected = client.segment(encode_image(rgb_image)), trained_model.segment(rgb_image)
    np.testing.assert_allclose(instances.coefficients, expected.coefficients, atol=2e-3)
    assert 0 < np.abs(instances.polygons - expected.polygons).mean() < 0.5
    np.testing.assert_allclose(instances.boxes, expected.boxes, atol=2)
    assert len(client.segment(encode_image(rgb_image), min_score=1)) == 0


def test_segment_sends_arrays_and_tiffs_losslessly(stub_url, tmp_path):
    client = ese.load(stub_url)
    for values in (np.uint16([[1, 257, 65535]]), np.float32([[1e-30, 1 / 3, 3e38]])):
        tifffile.imwrite(tmp_path / "a.tif", values)
        for image in (values, tmp_path / "a.tif"):
            assert np.array_equal(client.segment(image).coefficients[:, 0], values[0])


def test_segment_tiles_large_image(stub_url, encode_image, set_predict_hook):
    signatures, pixels = [], np.zeros((2100, 2300), np.uint8)
    positions = [[0, 0], [1023, 1024], [1500, 40], [2099, 2299]]
    pixels[tuple(np.transpose(positions))] = 255
    client = ese.load(stub_url)
    set_predict_hook(signatures.append)
    instances = client.segment(encode_image(pixels))
    assert sorted(instances.centers[:, ::-1].astype(int).tolist()) == positions
    assert set(signatures) == {"from_pixels"} and len(signatures) > 1


def test_grpc_client_accepts_response_over_default_limit(stub_urls):
    instances = ese.load(stub_urls.grpc).segment(np.ones((100, 100), np.uint8))
    assert len(instances) == 10_000 and instances.polygons.nbytes > 4 * 2**20


def test_segment_list_runs_concurrently_and_preserves_order(stub_url, set_predict_hook):
    client, barrier = ese.load(stub_url, concurrency=3), threading.Barrier(3)
    set_predict_hook(lambda _: barrier.wait(60))
    results = client.segment([ONE_PIXEL_IMAGE * value for value in range(1, 10)])
    assert [instances.coefficients[0, 0] for instances in results] == list(range(1, 10))


def test_segment_unreadable_file_raises_with_filename(client, rgb_image, encode_image, tmp_path):
    for name, data in (("cut.jpg", encode_image(rgb_image, "JPEG")[:-500]), ("junk.png", b"junk")):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(ImageError, match=name):
            client.segment(tmp_path / name)
    with pytest.raises(ImageError, match=r"missing\.png"):
        client.segment(tmp_path / "missing.png")


@pytest.mark.parametrize(
    ("code", "failure_count", "expected_call_count"),
    [("UNAVAILABLE", 2, 3), ("UNAVAILABLE", 9, 3), ("INTERNAL", 9, 1)],
)
def test_client_retries_only_unavailable_up_to_limit(
    stub_url, set_predict_hook, code, failure_count, expected_call_count
):
    client, signatures = ese.load(stub_url, retries=2), []

    def raise_rpc_error(signature):
        signatures.append(signature)
        if len(signatures) <= failure_count:
            raise RpcError(code, "Injected failure")

    set_predict_hook(raise_rpc_error)
    if failure_count < expected_call_count:
        assert len(client.segment(ONE_PIXEL_IMAGE)) == 1
    else:
        with pytest.raises(ServingError, match=f"{stub_url}: Injected failure"):
            client.segment(ONE_PIXEL_IMAGE)
    assert len(signatures) == expected_call_count


def test_client_stops_retrying_at_timeout(stub_url, set_predict_hook):
    client = ese.load(stub_url, retries=1000, timeout=1)

    def raise_rpc_error(signature):
        raise RpcError("UNAVAILABLE", "Injected failure")

    set_predict_hook(raise_rpc_error)
    start_time = time.monotonic()
    with pytest.raises(ServingError, match=r"UNAVAILABLE|DEADLINE_EXCEEDED"):
        client.segment(ONE_PIXEL_IMAGE)
    assert time.monotonic() - start_time < 10


def test_client_timeout_raises_deadline_exceeded(stub_url, set_predict_hook):
    release_event = threading.Event()
    set_predict_hook(lambda _: release_event.wait(60))
    with pytest.raises(ServingError, match="DEADLINE_EXCEEDED"):
        ese.load(stub_url, timeout=0.2)
    release_event.set()


def test_load_resolves_version_name_and_label(stub_url):
    assert ese.load(f"{stub_url}/versions/3").info.class_names == ("spot",)
    assert ese.load(f"{stub_url}/versions/2").info.class_names == ("dot",)
    for suffix, message in (
        ("/versions/4", "Specific"),
        ("x", "Latest"),
        ("/labels/new", "Declare the label"),
    ):
        with pytest.raises(ServingError, match=message):
            ese.load(stub_url + suffix)


def test_load_without_server_raises_unavailable(protocol):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        url = f"grpc://{address}/a" if protocol == "grpc" else f"http://{address}/v1/models/a"
        with pytest.raises(ServingError, match=f"{url}.*refused.*UNAVAILABLE"):
            ese.load(url, retries=1)


def test_load_rejects_malformed_url():
    for url in ("grpc://127.0.0.1:1", "http://127.0.0.1:1/a", "ftp://127.0.0.1/a"):
        with pytest.raises(ConfigError, match="grpc://HOST:PORT/NAME"):
            ese.load(url)


def test_load_rejects_url_with_credentials_without_leaking_them():
    with pytest.raises(ConfigError, match="password") as exception_info:
        ese.load("https://me:secret@127.0.0.1:1/v1/models/a")
    assert "secret" not in str(exception_info.value)


def test_load_rejects_invalid_options(stub_urls, stub_export_directory):
    with pytest.raises(ConfigError, match="Did you mean 'timeout'"):
        ese.load(stub_urls.rest, time_out=1)
    with pytest.raises(ConfigError, match="Only a server's URL"):
        ese.load(stub_export_directory, timeout=1)


def test_rest_client_reports_foreign_response(stub_urls):
    with pytest.raises(ServingError, match="HTTP 404, and not TF Serving's JSON"):
        ese.load(stub_urls.rest.replace("/v1/", "/elsewhere/v1/"))


def test_client_follows_new_version_unless_classes_change(
    stub_export_directory, publish_version, wait_until, tmp_path
):
    publish_version(stub_export_directory / "1", tmp_path, 1)
    with serve(tmp_path, "dots", poll_seconds=0.02, labels={"stable": 1}) as urls:
        clients = [ese.load(url) for url in urls]
        pinned_clients = [
            ese.load(url + suffix) for url in urls for suffix in ("/versions/1", "/labels/stable")
        ]
        publish_version(stub_export_directory / "2", tmp_path, 2)

        def get_polygon_radii():
            results = [client.segment(ONE_PIXEL_IMAGE) for client in clients]
            for result in results:  # The codec must belong to the version that responded.
                decoded = result.codec.decode(result.centers, result.scales, result.coefficients)
                np.testing.assert_allclose(decoded, result.polygons, atol=1e-5)
            return [result.polygons[0, 0, 0] - 0.5 for result in results]

        wait_until(lambda: get_polygon_radii() == [2, 2])
        assert [client.info.min_score for client in clients] == [0.4, 0.4]
        for client in pinned_clients:
            assert client.segment(ONE_PIXEL_IMAGE).polygons[0, 0, 0] - 0.5 == 1

        publish_version(stub_export_directory / "3", tmp_path, 3)
        wait_until(lambda: ese.load(urls.rest).info.class_names == ("spot",))
        for client in clients:
            with pytest.raises(ServingError, match="other classes"):
                client.segment(ONE_PIXEL_IMAGE)


@pytest.mark.skipif(not shutil.which("openssl"), reason="requires openssl to create a certificate")
def test_tls_client_connects_only_with_trusted_certificate(stub_export_directory, tmp_path):
    tls = TlsFiles(tmp_path / "certificate.pem", tmp_path / "key.pem")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test"
    arguments = [
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-out",
        tls.certificate,
        "-keyout",
        tls.key,
    ]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    with serve(stub_export_directory, "dots", tls=tls) as urls:
        assert urls.grpc.startswith("grpcs://") and urls.rest.startswith("https://")
        for url in urls:
            with ese.load(url, ca_file=tls.certificate, headers={"Authorization": "a"}) as client:
                assert len(client.segment(ONE_PIXEL_IMAGE)) == 1
            with pytest.raises(ServingError, match="CERTIFICATE_VERIFY_FAILED"):
                ese.load(url, retries=0)


def test_rest_client_does_not_import_tensorflow(stub_urls):
    script = (
        "import sys, numpy, keras_ese;"
        "print(len(keras_ese.load(sys.argv[1]).segment(numpy.eye(3))), 'tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, stub_urls.rest]) == b"3 False\n"


def test_commands_accept_url_as_model(server_urls, protocol, trained_model, scenes, tmp_path):
    def run_command(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    url = getattr(server_urls, protocol)
    images = tmp_path / "images"
    images.mkdir()
    for index in range(3):
        Image.fromarray(scenes[index].image()).save(images / f"{index}.png")
    expected_count = sum(map(len, trained_model.segment(sorted(images.iterdir()))))
    result = run_command("predict", url, images, "--out", tmp_path, "--format", "labelme")
    assert result["instances"] == expected_count > 0
    assert run_command("evaluate", url, result["outputs"]["labelme"])["mask_ap"] > 0.95
    assert (
        run_command("index", "add", tmp_path / "a.index", images, "--model", url)["shapes"]
        == expected_count
    )
