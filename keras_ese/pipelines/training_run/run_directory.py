"""The files of a training run. Each is replaced atomically and durably."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_ese.common.files import get_temporary_path, write_atomically
from keras_ese.common.locking import hold_lock
from keras_ese.errors import ConfigError, ModelError
from keras_ese.pipelines.training_run.config import RunConfig, read_config

if TYPE_CHECKING:
    import keras

# Has `step`, `seconds` and `loss`, and after a validation also its metrics and `min_score`.
# `val_on_training_images` is present if the metrics were not computed on held-out images.
type HistoryRow = dict[str, float]
# Receives the completed fraction of the budget, from 0 to 1, and the latest history row.
type ProgressCallback = Callable[[float, HistoryRow], None]


@dataclass
class History:
    """The content of `history.json`.

    Attributes:
        seconds: The time that the run had used at its latest checkpoint.
        rows: One row per epoch.
    """

    seconds: float = 0.0
    rows: list[HistoryRow] = field(default_factory=list)

    @property
    def validation_rows(self) -> list[HistoryRow]:
        """The rows that have validation metrics."""
        return [row for row in self.rows if "val_mask_ap" in row]

    @property
    def best_row(self) -> HistoryRow:
        """The last row with the highest `val_mask_ap`, or an empty row before any validation."""
        return max(reversed(self.validation_rows), key=lambda row: row["val_mask_ap"], default={})


class RunDirectory:
    """The output directory of a training run.

    Attributes:
        path: The directory.
        config_path: The resolved config.
        model_path: The model with the best validation mask AP, without optimizer state.
        checkpoint_path: The latest model, with optimizer state.
        history_path: The loss and the validation metrics of each epoch.
        split_path: The digests of the training and validation images.
        lock_path: The file that the training process holds a lock on.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.yaml"
        self.model_path = path / "model.keras"
        self.checkpoint_path = path / "checkpoint.keras"
        self.history_path = path / "history.json"
        self.split_path = path / "split.json"
        self.lock_path = path / ".lock"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory, and exclude other training runs from it within the block.

        Raises:
            ConfigError: If another run holds the lock.
        """
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        message = (
            f"Another training run is writing to {self.path}. Wait until it ends, or choose "
            "another output directory."
        )
        with hold_lock(self.lock_path, message):
            try:
                yield
            finally:
                # A run that failed before its first write leaves nothing.
                with suppress(OSError):
                    if list(self.path.iterdir()) == [self.lock_path]:
                        self.lock_path.unlink()
                        if is_new:
                            self.path.rmdir()

    def resolve_config(self, requested_config: RunConfig, resume: bool) -> RunConfig:
        """Check that a run can start or resume here, and return its config. Nothing is written.

        Args:
            requested_config: The settings that the caller gave.
            resume: Whether to continue the stored run, if there is one.

        Raises:
            ConfigError: If the directory has other files, has a model whose run cannot be
                continued, or has a run with other settings.
        """
        if resume and self.model_path.exists():
            self._validate_resumable()
        if resume and self.config_path.exists():
            return self._resolve_resumed_config(requested_config)
        self._validate_empty()
        return requested_config

    def _validate_empty(self) -> None:
        # A run that was killed during its first write leaves these.
        ignored_paths = {self.lock_path, get_temporary_path(self.config_path)}
        if self.path.is_file() or (self.path.exists() and set(self.path.iterdir()) - ignored_paths):
            raise ConfigError(
                f"The output directory {self.path} is not empty. Choose another one, or continue "
                "its run with --resume (resume=True in Python)."
            )

    def _validate_resumable(self) -> None:
        required_paths = (self.checkpoint_path, self.config_path, self.history_path)
        if missing_names := [path.name for path in required_paths if not path.exists()]:
            raise ConfigError(
                f"The run in {self.path} cannot be resumed without {' and '.join(missing_names)}, "
                f"and starting again would overwrite {self.model_path}. To train that model "
                f"further, choose another output directory and set start_from={self.path}."
            )

    def _resolve_resumed_config(self, requested_config: RunConfig) -> RunConfig:
        """Return the stored config, with the data path and any budget of `requested_config`.

        Raises:
            ConfigError: If `requested_config` changes any setting but `data`, `minutes` and
                `steps`.
        """
        # The dataset may have moved. The stored split verifies that it has the run's images.
        stored_config = read_config(self.config_path, {"data": requested_config.data})
        stored = _flatten_sections(stored_config.model_dump())
        requested = _flatten_sections(requested_config.model_dump(exclude_unset=True))
        budget = {name: requested.pop(name, None) for name in ("minutes", "steps")}
        for name, value in requested.items():
            if value is not None and value != stored.get(name):
                raise ConfigError(
                    f"The run in {self.path} was started with {name}={stored.get(name)}, not "
                    f"{value}. Only `minutes` and `steps` can change when a run is resumed."
                )
        return stored_config.model_copy(update=budget) if any(budget.values()) else stored_config

    def read_history(self) -> History:
        """Read the stored history, or return an empty one if there is no checkpoint to resume.

        Raises:
            ModelError: If the file is corrupt.
        """
        if not (self.history_path.exists() and self.checkpoint_path.exists()):
            return History()
        try:
            return History(**json.loads(self.history_path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{self.history_path} is not a valid history: {error!r}.") from None

    def write_history(self, history: History) -> None:
        """Replace `history.json`."""
        with write_atomically(self.history_path) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(history), indent=1))

    def write_config(self, config: RunConfig) -> None:
        """Replace `config.yaml`."""
        with write_atomically(self.config_path) as temporary_path:
            temporary_path.write_text(config.to_yaml(), "utf-8")

    def write_model(self, model: keras.Model) -> None:
        """Replace `model.keras`."""
        with write_atomically(self.model_path) as temporary_path:
            model.save(temporary_path)

    def write_checkpoint(self, model: keras.Model) -> None:
        """Replace `checkpoint.keras`."""
        with write_atomically(self.checkpoint_path) as temporary_path:
            model.save(temporary_path)


def find_run_directory(model_name: str | Path) -> RunDirectory | None:
    """Return the run that `model_name` is, or whose model or checkpoint it is, if there is one."""
    path = Path(model_name).expanduser().resolve()
    directory = RunDirectory(path if path.is_dir() else path.parent)
    is_run_path = path in (directory.path, directory.model_path, directory.checkpoint_path)
    return directory if is_run_path else None


def _flatten_sections(values: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in values.items():
        settings |= value if isinstance(value, dict) else {name: value}
    return settings
