"""The role of this process in a cluster, which is needed before TensorFlow is imported."""

import json
import os
from typing import Literal

from keras_ese.errors import ConfigError

type ClusterRole = Literal["standalone", "chief", "follower"]


def get_cluster_role() -> ClusterRole:
    """Get the role of this process from the `TF_CONFIG` environment variable.

    Returns:
        `"standalone"` if `TF_CONFIG` is unset or empty. `"chief"` for the task of type chief, or
        for worker 0 if the cluster has no such task. `"follower"` for every other worker.

    Raises:
        ConfigError: If `TF_CONFIG` is malformed, or its task is not a listed chief or worker.
    """
    try:
        tf_config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not tf_config:
            return "standalone"
        cluster = tf_config["cluster"]
        task_type, task_index = tf_config["task"]["type"], int(tf_config["task"]["index"])
        if task_type not in ("chief", "worker") or not 0 <= task_index < len(cluster[task_type]):
            raise ValueError(f"{task_type} {task_index} is not a chief or worker of the cluster")
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"TF_CONFIG must be a JSON object with a `cluster` and a `task` in it: {error!r}. "
            "Correct it, or unset it to train in a single process."
        ) from None
    is_chief = task_type == "chief" or ("chief" not in cluster and task_index == 0)
    return "chief" if is_chief else "follower"
