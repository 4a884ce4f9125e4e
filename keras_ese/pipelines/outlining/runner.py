"""The workflow of `keras-ese outline`."""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from keras_ese.common.files import write_atomically
from keras_ese.common.notebook import Report
from keras_ese.common.progress import ProgressWrapper
from keras_ese.data.discovery import discover_labels
from keras_ese.data.faults import count_faults_by_kind, summarize_faults
from keras_ese.errors import ConfigError, DataError, ImageError
from keras_ese.imaging.identity import compute_content_digest, has_content
from keras_ese.pipelines.outlining import DEFAULT_MODEL
from keras_ese.pipelines.outlining.labelme_document import create_document
from keras_ese.pipelines.outlining.sam import SamPredictor
from keras_ese.pipelines.outlining.sources import SourceImage, read_source_images
from keras_ese.pipelines.outlining.tracing import predict_outlines

logger = logging.getLogger(__name__)


def outline_boxes(
    data: str | Path,
    output_directory: str | Path,
    *,
    model: str | Path = DEFAULT_MODEL,
    format: str | None = None,
    page: int | None = None,
    channels: Sequence[int] | None = None,
    progress: ProgressWrapper = iter,
) -> Report:
    """Convert the box labels of a dataset to model-labelled outlines, with the `sam` extra.

    Each image is copied to `output_directory`, beside a LabelMe JSON file. An existing file is
    never replaced, so a second call resumes the first and keeps manual corrections.

    Args:
        data: A dataset directory or an annotation file. All splits are converted.
        output_directory: A directory outside the dataset. Each split gets a subdirectory.
        model: A SAM 2.1 model: its name on the Hugging Face Hub, or a local directory.
        format: The label format, as in `Dataset.load`.
        page: The 0-based page to segment in each image that is a stack.
        channels: The indices of the channels to segment, for images with more than three.
        progress: Wraps the list of remaining images, to report progress.

    Returns:
        The counts `images`, `already_done`, `written` and `boxes_outlined`, the count of each kind
        of fault in `faults`, and in `failed` the reason for each image that cannot be decoded.

    Raises:
        ConfigError: If `output_directory` overlaps the dataset, or holds other images under the
            same names.
        DataError: If the dataset is malformed or has no boxes.
        ModelError: If the `sam` extra is missing, or `model` cannot be loaded.

    Example:
        ```python
        ese.outline_boxes("leaves", "leaves_outlined")
        dataset = ese.Dataset.load("leaves_outlined")
        ```
    """
    output_directory, labels = Path(output_directory), discover_labels(data, format)
    _validate_output_directory(output_directory, labels.directory.root)
    images, faults = read_source_images(labels, page, channels)
    if not any(image.list_boxes() for image in images):
        raise DataError(
            f"{data} has no usable boxes without an outline in its {labels.format} labels. If the "
            f"boxes are in another format, set `format`.\n{summarize_faults(faults)}".strip()
        )
    if faults:
        logger.warning("%s has faults.\n%s", data, summarize_faults(faults))
    pending_images = [image for image in images if not _is_written(image, output_directory)]
    predictor, box_count, failures = None, 0, {}
    if any(image.list_boxes() for image in pending_images):
        predictor = SamPredictor(str(model))
    for image in progress(pending_images):
        boxes, outlines = image.list_boxes(), []
        if predictor and boxes:
            try:
                outlines = predict_outlines(image.sample.image(), boxes, predictor.predict_logits)
            except ImageError as error:
                failures[str(image.sample.path)] = error.reason
                continue
        # The JSON file marks an image as complete, so it is written last.
        copy_path = output_directory / image.relative_path
        _copy_image(image, copy_path)
        if not copy_path.with_suffix(".json").exists():
            with write_atomically(copy_path.with_suffix(".json")) as temporary_path:
                temporary_path.write_text(json.dumps(create_document(image, outlines, str(model))))
            box_count += len(boxes)
    return Report(
        output_directory=str(output_directory),
        model=str(model),
        splits=list(labels.list_splits()),
        images=len(images),
        already_done=len(images) - len(pending_images),
        written=len(pending_images) - len(failures),
        boxes_outlined=box_count,
        faults=count_faults_by_kind(faults),
        failed=failures,
    )


def _validate_output_directory(output_directory: Path, dataset_root: Path) -> None:
    """Raise `ConfigError` if the output would be read together with the original labels."""
    output_path, root = output_directory.resolve(), dataset_root.resolve()
    if output_path.is_relative_to(root) or root.is_relative_to(output_path):
        raise ConfigError(
            f"The output directory {output_directory} overlaps the dataset directory {root}, so "
            "both would be read as one dataset. Pass a separate directory, such as "
            f"{root}_outlined."
        )
    if output_path.is_file():
        raise ConfigError(f"The output directory {output_directory} is a file.")


def _is_written(image: SourceImage, output_directory: Path) -> bool:
    """Test whether the copy of `image` and its JSON file exist.

    Raises:
        ConfigError: If another image has the name of the copy or of its JSON file.
    """
    copy_path, sample = output_directory / image.relative_path, image.sample
    label_path = copy_path.with_suffix(".json")
    content = sample.content if isinstance(sample.content, bytes) else sample.path
    if copy_path.exists():
        if has_content(copy_path, compute_content_digest(content)):
            return label_path.exists()
        conflict = f"{copy_path} exists and differs from {sample.path}"
    elif label_path.exists():
        conflict = f"{label_path} exists without {copy_path.name}, the copy of {sample.path}"
    else:
        return False
    raise ConfigError(f"{conflict}. Remove that file, or pass another output directory.")


def _copy_image(image: SourceImage, copy_path: Path) -> None:
    """Write the image file, or the image that the annotation file embeds, to `copy_path`."""
    with write_atomically(copy_path) as temporary_path:
        if isinstance(image.sample.content, bytes):
            temporary_path.write_bytes(image.sample.content)
        else:
            shutil.copyfile(image.sample.path, temporary_path)
