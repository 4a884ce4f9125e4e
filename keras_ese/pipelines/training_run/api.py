"""The Python equivalent of `keras-ese train`.

This module does not import TensorFlow, so that invalid arguments fail fast and the thread pools
can still be configured.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_ese.common.disk_space import translate_disk_full_errors
from keras_ese.pipelines.training_run.cluster_role import ClusterRole, get_cluster_role
from keras_ese.pipelines.training_run.config import RunConfig, read_config
from keras_ese.pipelines.training_run.run_directory import ProgressCallback, RunDirectory
from keras_ese.pipelines.training_run.thread_config import configure_threads


def train(
    data: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    *,
    minutes: float | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    on_progress: ProgressCallback | None = None,
) -> dict[str, Any]:
    """Train a model within a time or step budget, and save it in a run directory.

    This is the `keras-ese train` command. It holds out validation images, derives the settings that
    are not given from the data, saves checkpoints, and keeps the model with the best mask AP.

    It can be called from any thread. On the main thread, Ctrl-C evaluates and saves the model, and
    then returns. It seeds the global random generators of Python, NumPy and TensorFlow. On a Linux
    machine with two cores, it may also set `TF_NUM_INTRAOP_THREADS` and `TF_NUM_INTEROP_THREADS`,
    unless one of them is set or TensorFlow is already imported.

    Args:
        data: The path of a dataset, or of a YAML config.
        output_directory: The run directory. It must be new or empty, unless a run is resumed.
        minutes: The time budget of the whole run, which replaces the budget in a YAML config. The
            default is 15 if neither `minutes` nor `steps` is configured.
        settings: Overrides of the config, with the keys that `--set` takes, such as
            `{"steps": 2000, "long_side": 512}`. They take precedence over `minutes`.
        resume: Whether to continue the run in `output_directory`, if there is one. Only `minutes`
            and `steps` may differ from that run's config. The dataset may have moved, and may
            have gained or lost images: the run keeps its stored split.
        on_progress: Called after every `steps_per_epoch` steps (50 by default) with the completed
            fraction of the budget, from 0 to 1, and a dictionary of `step`, `seconds`, `loss` and
            the validation metrics, if they were just computed.

    Returns:
        A dictionary of `model` (the path of the best model), `finished` (false after Ctrl-C),
        `steps`, and the best model's `val_mask_ap`, `val_mask_ap50` and `min_score`. Its
        `validated_on` is `"held-out images"`, or `"training images"` if too few images have
        instances to hold any out. In a cluster that `TF_CONFIG` describes, the dictionary is empty
        in every process but the chief.

    Raises:
        ConfigError: If a setting is invalid, or `output_directory` has other files, is in use by
            another run, or has a model but no checkpoint to resume from.
        DataError: If the dataset cannot be read, has no labeled instances, or has lost all the
            images that the resumed run held out.
        ModelError: If a model cannot be loaded, or the loss is not finite.
        DiskFullError: If a file cannot be written. The run can be resumed from its last checkpoint.

    Example:
        ```python
        report = ese.train("leaves/", "runs/leaves", minutes=5, settings={"long_side": 512})
        model = ese.load(report["model"])
        ```
    """
    with open_run(data, output_directory, minutes=minutes, settings=settings, resume=resume) as run:
        return run.execute(on_progress)


@dataclass(frozen=True)
class PreparedRun:
    """A training run whose arguments are validated, and that has not yet imported TensorFlow.

    Attributes:
        config: The requested settings, or the stored ones of a resumed run.
        directory: The destination of every file of the run.
        role: The role of this process in the cluster.
        start_time: The value of `time.monotonic()` from which the time budget is counted.
    """

    config: RunConfig
    directory: RunDirectory
    role: ClusterRole
    start_time: float

    def execute(self, on_progress: ProgressCallback | None = None) -> dict[str, Any]:
        """Train the model. `train` documents `on_progress` and the returned report."""
        from keras_ese.pipelines.training_run.runner import run_training, run_worker

        if self.role == "follower":
            run_worker(self.directory)
            return {}
        return run_training(self.config, self.directory, self.start_time, on_progress)


@contextmanager
def open_run(
    data: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    *,
    minutes: float | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> Iterator[PreparedRun]:
    """Validate the arguments of `train`, and lock the run directory within the block."""
    start_time = time.monotonic()
    budget = {} if minutes is None else {"steps": None, "minutes": minutes}
    config = read_config(Path(data).expanduser(), {**budget, **(settings or {})})
    directory = RunDirectory(Path(output_directory).expanduser())
    role = get_cluster_role()
    # Only the chief checks and locks the directory. A follower only reads it.
    if role == "follower":
        yield PreparedRun(config, directory, role, start_time)
        return
    # Check first, so that a refusal creates no lock file among the user's files.
    if not directory.lock_path.exists():
        directory.resolve_config(config, resume)
    with translate_disk_full_errors(directory.path), directory.lock():
        config = directory.resolve_config(config, resume)
        if role == "standalone":
            configure_threads(config)
        yield PreparedRun(config, directory, role, start_time)
