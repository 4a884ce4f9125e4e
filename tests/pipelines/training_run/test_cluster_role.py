import json

import pytest

from keras_ese.errors import ConfigError
from keras_ese.pipelines.training_run.cluster_role import get_cluster_role

pytestmark = pytest.mark.distributed

CLUSTER_WITHOUT_CHIEF = {"worker": ["a:1", "b:1"]}
CLUSTER_WITH_CHIEF = {"chief": ["c:1"], "worker": ["a:1"]}


def set_tf_config(monkeypatch, cluster, task_type, task_index):
    task = {"type": task_type, "index": task_index}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))


@pytest.mark.parametrize(
    ("cluster", "task_type", "task_index", "expected_role"),
    [
        (CLUSTER_WITHOUT_CHIEF, "worker", 0, "chief"),
        (CLUSTER_WITHOUT_CHIEF, "worker", 1, "follower"),
        (CLUSTER_WITHOUT_CHIEF, "worker", "0", "chief"),
        (CLUSTER_WITHOUT_CHIEF, "worker", "1", "follower"),
        (CLUSTER_WITH_CHIEF, "chief", 0, "chief"),
        (CLUSTER_WITH_CHIEF, "worker", 0, "follower"),
    ],
)
def test_get_cluster_role_selects_one_chief(
    monkeypatch, cluster, task_type, task_index, expected_role
):
    set_tf_config(monkeypatch, cluster, task_type, task_index)
    assert get_cluster_role() == expected_role


def test_get_cluster_role_task_outside_cluster_raises(monkeypatch):
    set_tf_config(monkeypatch, CLUSTER_WITHOUT_CHIEF, "worker", 2)
    with pytest.raises(ConfigError, match="worker 2"):
        get_cluster_role()
