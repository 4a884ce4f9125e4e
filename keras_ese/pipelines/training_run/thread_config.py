"""The sizes of TensorFlow's thread pools, which must be set before TensorFlow is imported."""

import os
import sys

from keras_ese.pipelines.training_run.config import RunConfig
from keras_ese.training.options import DEFAULT_BACKBONE


def get_thread_variables(config: RunConfig) -> dict[str, str]:
    """Get the environment variables that size TensorFlow's thread pools for a run.

    The ops of the default backbone are small, so on two cores it is faster to run two ops in
    parallel than to parallelize each op. Larger backbones are faster with intra-op parallelism.

    Returns:
        The variables to set. It is empty if the defaults are best, or the user has set one of them.
    """
    has_two_cores = sys.platform == "linux" and len(os.sched_getaffinity(0)) == 2
    is_small_model = config.start_from is None and config.model.backbone in (None, DEFAULT_BACKBONE)
    variables = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "2"}
    is_set_by_user = any(name in os.environ for name in variables)
    return variables if has_two_cores and is_small_model and not is_set_by_user else {}


def configure_threads(config: RunConfig) -> None:
    """Set the variables of `get_thread_variables`, unless TensorFlow is already imported."""
    if "tensorflow" not in sys.modules:
        os.environ.update(get_thread_variables(config))
