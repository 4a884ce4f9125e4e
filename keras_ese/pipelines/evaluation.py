"""The Python equivalent of `keras-ese evaluate`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_ese.common.notebook import Report
from keras_ese.common.progress import ProgressWrapper
from keras_ese.data import Dataset
from keras_ese.errors import DataError
from keras_ese.evaluation.evaluator import evaluate
from keras_ese.inference.predictor import Predictor
from keras_ese.loading import load
from keras_ese.pipelines.training_run.image_digests import compute_digests, match_digests

if TYPE_CHECKING:
    from keras_ese.pipelines.training_run.split_record import SplitRecord


def evaluate_model(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    split: str | None = None,
    page: int | None = None,
    channels: Sequence[int] | None = None,
    progress: ProgressWrapper = iter,
) -> Report:
    """Score a stored model on a dataset, without the images that its run trained on.

    This is the `keras-ese evaluate` command. Only a run directory records its training images, so
    any other model is scored on every image of the split.

    Args:
        model: A run directory, the `model.keras` or `checkpoint.keras` in one, or any other name
            that `load` accepts.
        data: A dataset directory or an annotation file.
        split: The predefined split to score. The default is the first of `test`, `val` and the
            default split that exists and has an image that the run did not train on.
        page: The 0-based page to read from each image that is a stack.
        channels: The indices of the channels to read.
        progress: A wrapper such as `tqdm.tqdm`, which is applied to the iterator of images.

    Returns:
        The metrics of `evaluate`, and `split` if a predefined split was scored. For a run, it also
        has these entries.

        - `scored_on`: A description of the scored images.
        - `excluded_training_images`: The number of images of the split that were not scored.
        - `validation_images`: The number of scored images on which the run chose its best model
            and its score threshold.

    Raises:
        DataError: If the dataset cannot be read or scored, or the run trained on all its images.
        ModelError: If the model or its stored split cannot be loaded.

    Example:
        ```python
        report = ese.evaluate_model("runs/leaves", "leaves/")
        print(report["mask_ap"], report["scored_on"])
        ```
    """
    evaluation = prepare_evaluation(model, data, split=split, page=page, channels=channels)
    return evaluation.execute(load(os.fspath(model)), progress)


@dataclass(frozen=True)
class PreparedEvaluation:
    """The images to score, selected before the model is loaded.

    Attributes:
        dataset: The images.
        selection: The report entries that describe how they were selected.
    """

    dataset: Dataset
    selection: dict[str, Any]

    def execute(self, predictor: Predictor, progress: ProgressWrapper = iter) -> Report:
        """Score `predictor`, and return the report that `evaluate_model` documents."""
        return Report(self.selection | evaluate(predictor, self.dataset, progress))


def prepare_evaluation(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    split: str | None = None,
    page: int | None = None,
    channels: Sequence[int] | None = None,
) -> PreparedEvaluation:
    """Perform the steps of `evaluate_model` that precede loading the model."""
    data_path = Path(data).expanduser()
    split_names: list[str | None] = [split]
    if not split:
        available_splits = Dataset.splits(data_path)
        split_names = [name for name in ("test", "val") if name in available_splits]
        if not split_names or "train" in available_splits:
            split_names.append(None)
    record = _load_run_record(Path(model).expanduser(), data_path)
    for name in split_names:
        dataset = Dataset.load(data_path, name, page=page, channels=channels)
        selection: dict[str, Any] = {"split": name} if name else {}
        if record is None:
            return PreparedEvaluation(dataset, selection)
        digests = compute_digests(dataset, always_decode=True)
        is_trained = match_digests(digests, record.train)
        if is_trained.all():
            continue
        description = "images that the run did not train on"
        if record.reconstructed:
            description += ", according to a split reconstructed from its dataset"
        selection |= {
            "scored_on": description,
            "excluded_training_images": int(is_trained.sum()),
            "validation_images": int((match_digests(digests, record.held_out) & ~is_trained).sum()),
        }
        return PreparedEvaluation(dataset[~is_trained], selection)
    source = f"the {split} split of {data}" if split else data
    raise DataError(
        f"{model} was trained on every image of {source}, so there is no held-out image to score. "
        "Evaluate it on labeled images that it was not trained on."
    )


def _load_run_record(model_path: Path, data_path: Path) -> SplitRecord | None:
    """Load the split of the run that `model_path` belongs to, if it belongs to one."""
    if model_path.suffix != ".keras" and not any(model_path.glob("*.keras")):
        return None
    # Imported here, so that scoring an export does not import the training config.
    from keras_ese.pipelines.training_run.run_directory import find_run_directory
    from keras_ese.pipelines.training_run.split_record import load_split_record

    directory = find_run_directory(model_path)
    return load_split_record(directory, data_path) if directory else None
