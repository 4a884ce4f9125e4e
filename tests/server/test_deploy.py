"""Consistency of the Docker Compose, Kubernetes and TF Serving files in `deploy/`."""

from pathlib import Path

import pytest
import yaml
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    message_factory,
    text_format,
    wrappers_pb2,
)
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from keras_ese.client.client import ClientOptions
from keras_ese.server.model_manager import MAX_REQUEST_ROWS

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"

# tensorflow-serving-api omits these messages, so they are declared here with the field names and
# types of TF Serving's monitoring_config.proto and session_bundle_config.proto.
BATCHING_FIELDS = (
    "max_batch_size",
    "batch_timeout_micros",
    "max_enqueued_batches",
    "num_batch_threads",
)
MESSAGE_FIELDS = {
    "PrometheusConfig": {"enable": {"type": "TYPE_BOOL"}, "path": {"type": "TYPE_STRING"}},
    "MonitoringConfig": {"prometheus_config": {"type_name": "PrometheusConfig"}},
    "BatchingParameters": {
        name: {"type_name": ".google.protobuf.Int64Value"} for name in BATCHING_FIELDS
    },
}


def create_message(message_name):
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(wrappers_pb2.DESCRIPTOR.serialized_pb)
    file = descriptor_pb2.FileDescriptorProto(
        name="serving.proto", syntax="proto3", dependency=[wrappers_pb2.DESCRIPTOR.name]
    )
    for name, fields in MESSAGE_FIELDS.items():
        numbered_fields = [
            {"name": field, "number": number} | fields[field]
            for number, field in enumerate(fields, 1)
        ]
        file.message_type.add(name=name, field=numbered_fields)
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(message_name))()


def read_text_proto(name, message):
    return text_format.Parse((DEPLOY_DIRECTORY / name).read_text(), message)


def read_yaml_documents(name):
    return list(yaml.safe_load_all((DEPLOY_DIRECTORY / name).read_text()))


@pytest.fixture
def compose_service():
    return read_yaml_documents("compose.yaml")[0]["services"]["segmenter"]


@pytest.fixture
def pod_template():
    return read_yaml_documents("kubernetes.yaml")[0]["spec"]["template"]


def test_model_mount_path_matches_base_path(compose_service, pod_template):
    (model,) = read_text_proto("models.config", ModelServerConfig()).model_config_list.config
    (container,) = pod_template["spec"]["containers"]
    assert model.model_platform == "tensorflow"
    assert compose_service["volumes"][0]["target"] == model.base_path
    assert container["volumeMounts"][0]["mountPath"] == model.base_path
    assert container["readinessProbe"]["httpGet"]["path"] == f"/v1/models/{model.name}/metadata"
    assert (container["image"], container["args"]) == (
        compose_service["image"],
        compose_service["command"],
    )


def test_old_versions_and_labels_are_served(compose_service):
    (model,) = read_text_proto("models.config", ModelServerConfig()).model_config_list.config
    assert model.model_version_policy.WhichOneof("policy_choice") == "all"
    assert "stable" in model.version_labels
    # Without this flag, the server refuses a config with labels at startup.
    assert "--allow_version_labels_for_unavailable_models=true" in compose_service["command"]


def test_rest_timeout_exceeds_client_default(compose_service):
    flags = dict(flag.split("=") for flag in compose_service["command"])
    assert int(flags["--rest_api_timeout_in_ms"]) > 1000 * ClientOptions().timeout


def test_server_runs_on_amd64_without_shell_and_not_as_process_1(compose_service, pod_template):
    pod = pod_template["spec"]
    assert compose_service["platform"] == "linux/amd64"
    assert pod["nodeSelector"] == {"kubernetes.io/arch": "amd64"}
    assert compose_service["entrypoint"] == ["tensorflow_model_server"]
    assert pod["containers"][0]["command"] == ["tensorflow_model_server"]
    assert compose_service["init"] and pod["shareProcessNamespace"]
    assert {"--port=8500", "--rest_api_port=8501"} < set(compose_service["command"])


def test_prometheus_scrape_path_matches_monitoring_config(pod_template):
    prometheus = read_text_proto(
        "monitoring.config", create_message("MonitoringConfig")
    ).prometheus_config
    assert prometheus.enable
    assert prometheus.path == pod_template["metadata"]["annotations"]["prometheus.io/path"]


def test_batching_is_opt_in_and_config_files_are_mounted(compose_service):
    parameters = read_text_proto("batching.config", create_message("BatchingParameters"))
    assert parameters.max_batch_size.value == MAX_REQUEST_ROWS
    assert not any("batching" in flag for flag in compose_service["command"])
    batching_service = read_yaml_documents("compose.batching.yaml")[0]["services"]["segmenter"]
    assert {*compose_service["command"], "--enable_batching=true"} < set(
        batching_service["command"]
    )
    filenames = [
        flag.partition("=/config/")[2]
        for flag in batching_service["command"]
        if "=/config/" in flag
    ]
    mounts = compose_service["volumes"][1:] + batching_service["volumes"]
    assert mounts == [f"./{name}:/config/{name}:ro" for name in filenames]
    assert (
        read_yaml_documents("kustomization.yaml")[0]["configMapGenerator"][0]["files"] == filenames
    )


def test_ports_are_not_exposed_externally(compose_service, pod_template):
    assert compose_service["ports"] == ["127.0.0.1:8500:8500", "127.0.0.1:8501:8501"]
    assert read_yaml_documents("kubernetes.yaml")[1]["spec"]["type"] == "ClusterIP"
    assert not any("hostPort" in port for port in pod_template["spec"]["containers"][0]["ports"])
