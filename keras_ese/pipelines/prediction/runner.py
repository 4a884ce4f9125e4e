"""A run of `predict`: its options, the selection of the pending inputs, and its report."""

import itertools
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_ese.common.progress import ProgressWrapper
from keras_ese.common.validation import validate_choice
from keras_ese.errors import ConfigError, ImageError
from keras_ese.imaging.video import is_video_path
from keras_ese.inference.predictor import Predictor
from keras_ese.loading import compute_fingerprint, load
from keras_ese.pipelines.prediction import DEFAULT_FORMATS
from keras_ese.pipelines.prediction.file_matching import find_deleted_files
from keras_ese.pipelines.prediction.filename_fields import parse_filename_fields
from keras_ese.pipelines.prediction.output_directory import (
    OUTPUT_PATHS,
    VIDEO_DIRECTORY_NAME,
    OutputDirectory,
)
from keras_ese.pipelines.prediction.processing import ImageProcessor
from keras_ese.pipelines.prediction.records import ImageRecord
from keras_ese.pipelines.prediction.registration import register_files, register_images
from keras_ese.pipelines.prediction.sources import (
    find_sources,
    split_into_pages,
)
from keras_ese.pipelines.prediction.video_writer import VIDEO_FORMAT_SUFFIXES
from keras_ese.results.measurements import validate_pixel_size

logger = logging.getLogger(__name__)


def predict(
    model: str | Path,
    inputs: str | Path | Iterable[str | Path],
    output_directory: str | Path,
    *,
    formats: str | Iterable[str] = DEFAULT_FORMATS,
    min_score: float | None = None,
    pixel_size: float | None = None,
    unit: str = "um",
    page: int | None = None,
    channels: Sequence[int] | None = None,
    filename_pattern: str | None = None,
    overwrite: bool = False,
    progress: ProgressWrapper = iter,
) -> dict[str, Any]:
    """Segment image and video files and write the results, as `keras-ese predict` does.

    A second call with the same output directory skips the inputs whose results are up to date, even
    if they have moved, and keeps the results of other images, pages and channels. An unreadable
    input is logged and reported, and does not stop the run.

    Args:
        model: Anything that `load` takes: a `.keras` file, a run directory, a preset, an export or
            the URL of a server.
        inputs: One path or several, of images, videos, directories or annotation files.
        output_directory: The directory for the results. It is created if it is missing.
        formats: One or more of `overlay`, `csv`, `coco`, `labelme`, `yolo`, `labels`, `geojson`,
            `geojson-annotations` and `imagej`. Videos support the first three.
        min_score: The score threshold, from 0 to 1. The default is the model's tuned threshold,
            and then `coco/results.json` also has the low-scoring detections that AP needs.
        pixel_size: The side length of a pixel, in `unit`. The default is the calibration of
            each file, in its own unit. Without either, measurements are in pixels.
        unit: The name of the unit of `pixel_size`.
        page: The zero-based page to read from a multi-page image. The default is every page.
        channels: Up to three zero-based channels to segment. All channels are measured.
        filename_pattern: A regular expression whose named groups become columns of the CSV files.
            It is searched for in each file name, or in the absolute path if it contains `/`.
        overwrite: Whether to process every input again, to replace files that were edited or that
            `predict` did not write, and to remove the results of deleted images.
        progress: A wrapper such as `tqdm.tqdm`. It is applied to the frames of each video, and to
            the list of images.

    Returns:
        A report with these keys:

        - `images`: The number of input files that have results for all their pages.
        - `already_done`: The number of those that were up to date.
        - `instances`: The total number of instances in them.
        - `outputs`: The file or directory of each format.
        - `failed`: The reason for each input that could not be read, by path. It includes the
            images in a directory whose format is not supported.
        - `not_replaced`: The output files that only `overwrite` would have replaced.

    Raises:
        ConfigError: If an option is invalid, or if a format does not support a video input.
        DataError: If there is no input file, or if another run is using `output_directory`.
        ModelError: If the model cannot be loaded.
        ServingError: If the server fails, or switches to another model during the run.

    Example:
        ```python
        report = keras_ese.predict("nuclei", "plates/", "results/", formats=["csv", "geojson"])
        print(report["instances"], report["failed"])
        ```
    """
    job = PredictionJob(
        inputs=[inputs] if isinstance(inputs, str | Path) else list(inputs),
        output_directory=Path(output_directory),
        formats=[formats] if isinstance(formats, str) else list(formats),
        min_score=min_score,
        pixel_size=pixel_size,
        unit=unit,
        page=page,
        channels=channels,
        filename_pattern=filename_pattern,
        overwrite=overwrite,
        progress=progress,
    )
    return job.run(load(model), str(model))


@dataclass(kw_only=True)
class PredictionJob:
    """The arguments of one `predict` run, validated before the slow step of loading a model.

    See `predict` for the attributes.
    """

    inputs: Sequence[str | Path]
    output_directory: Path
    formats: Sequence[str]
    min_score: float | None
    pixel_size: float | None
    unit: str
    page: int | None
    channels: Sequence[int] | None
    filename_pattern: str | None
    overwrite: bool
    progress: ProgressWrapper

    def __post_init__(self) -> None:
        self._input_paths = [Path(os.path.abspath(path)) for path in self.inputs]
        self.sources = find_sources(self._input_paths)
        validate_pixel_size(self.pixel_size)
        if self.min_score is not None and not 0 <= self.min_score <= 1:
            raise ConfigError(f"`min_score` must be from 0 to 1. Received: {self.min_score}.")
        self.formats = list(dict.fromkeys(self.formats))
        if not self.formats:
            raise ConfigError(f"`formats` must contain at least one of {', '.join(OUTPUT_PATHS)}.")
        self._filename_fields: dict[Path, dict[str, str]] = {}
        if self.filename_pattern is not None:
            self._filename_fields = parse_filename_fields(self.filename_pattern, self.sources)
        video_path = next(filter(is_video_path, self.sources), None)
        for format in self.formats:
            validate_choice("format", format, OUTPUT_PATHS)
            if video_path and format not in VIDEO_FORMAT_SUFFIXES:
                raise ConfigError(
                    f"{video_path}: a video's formats are {', '.join(VIDEO_FORMAT_SUFFIXES)}. "
                    f"Received: format={format!r}."
                )

    def run(self, predictor: Predictor, model_name: str) -> dict[str, Any]:
        """Process the sources that are not up to date, and return the report of `predict`.

        Args:
            predictor: The result of `load(model_name)`.
            model_name: The path, preset or URL of the model, from which it is fingerprinted.
        """
        processor = ImageProcessor(
            predictor, self.formats, self.min_score, self.pixel_size, self.unit, self.progress
        )
        directory = OutputDirectory(
            self.output_directory,
            self.formats,
            predictor.info,
            compute_fingerprint(model_name, predictor),
            self._compute_settings(predictor, model_name),
            overwrite=self.overwrite,
        )
        with closing(directory):
            records, read_errors = self._register_inputs(directory, predictor, model_name)
            failures: dict[str, str] = {}

            def record_failure(path: Path, page: int | None, error: ImageError) -> None:
                reason = error.reason if page is None else f"page {page}: {error.reason}"
                logger.error("Error: %s: %s", path, reason)
                failures.setdefault(str(path), reason)

            for path, error in read_errors.items():
                record_failure(path, None, error)
            instance_count, videos, images = 0, [], []
            for record in records:
                if (completed_count := directory.get_completed_instance_count(record)) is not None:
                    instance_count += completed_count
                elif is_video_path(record.path):
                    videos.append(record)
                else:
                    images.append(record)
            for record, outcome in itertools.chain(
                processor.process_videos(directory, videos),
                processor.process_images(directory, images),
            ):
                if isinstance(outcome, ImageError):
                    record_failure(record.path, record.page, outcome)
                else:
                    instance_count += outcome
            if self.overwrite:
                for file in find_deleted_files(directory.journal.files.values(), self._input_paths):
                    directory.discard_results(file)
                    directory.journal.delete_file(file)
            directory.write_aggregate_files()

        for path in directory.protected_paths:
            logger.error(
                "Error: %s was edited or was not written by `predict`. To replace it, pass "
                "--overwrite (`overwrite=True` in Python).",
                path,
            )
        processed_paths = {record.path for record in videos + images} | read_errors.keys()
        return {
            "images": len(self.sources) - len(failures),
            "already_done": len(self.sources) - len(processed_paths),
            "instances": instance_count,
            "outputs": self._list_outputs(),
            "failed": failures,
            "not_replaced": [str(path) for path in directory.protected_paths],
        }

    def _register_inputs(
        self, directory: OutputDirectory, predictor: Predictor, model_name: str
    ) -> tuple[list[ImageRecord], dict[Path, ImageError]]:
        """Return the record of each selected page, and the error of each unreadable file."""
        files, read_errors = register_files(directory, self.sources, self._filename_fields)
        requested_ids = {
            source: self.sources[path] if source.page in (None, self.page) else None
            for path in files
            for source in split_into_pages(predictor.info.scaling, path, self.page, self.channels)
        }
        earlier_settings = self._compute_settings(predictor, model_name, self.page, self.channels)
        return register_images(directory, files, requested_ids, earlier_settings), read_errors

    def _compute_settings(
        self,
        predictor: Predictor,
        model_name: str,
        page: int | None = None,
        channels: Sequence[int] | None = None,
    ) -> str:
        """Hash the model and the options. Only migrated results cover `page` and `channels`."""
        # The hash covers the `repr` of each option. Converting them to the types that the command
        # line produces lets the function and the command resume each other's runs.
        return compute_fingerprint(
            model_name,
            predictor,
            None if self.min_score is None else float(self.min_score),
            None if self.pixel_size is None else float(self.pixel_size),
            self.unit,
            page,
            None if channels is None else list(channels),
        )

    def _list_outputs(self) -> dict[str, str]:
        names = {format: OUTPUT_PATHS[format] for format in self.formats}
        if any(map(is_video_path, self.sources)):
            names["videos"] = VIDEO_DIRECTORY_NAME
        return {key: str(self.output_directory / name) for key, name in names.items()}
