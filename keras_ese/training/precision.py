"""The floating-point precision of training."""

import os
from pathlib import Path

import keras


def select_training_dtype() -> str:
    """Select the dtype in which the network computes during training.

    Returns:
        The compute dtype of the global Keras policy, unless that policy is float32. In that case,
        `"bfloat16"` when training on a CPU that supports it through oneDNN, or else `"float32"`.
    """
    policy = keras.config.dtype_policy()
    if policy.name != "float32":
        return str(policy.compute_dtype)
    cpu_info_path = Path("/proc/cpuinfo")
    cpu_has_bfloat16 = cpu_info_path.exists() and "avx512_bf16" in cpu_info_path.read_text()
    onednn_enabled = os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    uses_onednn = onednn_enabled and not keras.distribution.list_devices("gpu")
    return "bfloat16" if cpu_has_bfloat16 and uses_onednn else "float32"
