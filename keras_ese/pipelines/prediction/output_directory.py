"""The layout of the output directory of `predict`, and resumable writes to it."""

import json
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml

from keras_ese.common.files import OUTPUT_MARKER_FILENAME
from keras_ese.imaging.video import is_video_path
from keras_ese.inference.model_info import ModelInfo
from keras_ese.pipelines.prediction import coco_writer, csv_writer
from keras_ese.pipelines.prediction.journal import Journal, PartSummary
from keras_ese.pipelines.prediction.output_files import OutputFiles
from keras_ese.pipelines.prediction.records import (
    COCO_ANNOTATIONS_PART,
    COCO_IMAGE_PART,
    CSV_IMAGE_PART,
    YOLO_IMAGE_PART,
    FileRecord,
    FileState,
    ImageRecord,
)
from keras_ese.pipelines.prediction.video_writer import VIDEO_FORMAT_SUFFIXES, write_video_results
from keras_ese.results.encoding import encode_instances, encode_training_image
from keras_ese.results.instances import Instances
from keras_ese.results.tables import align_table, encode_rows, encode_table, parse_header
from keras_ese.results.writers import FORMAT_SUFFIXES, get_relative_path

# The file or subdirectory of each format.
OUTPUT_PATHS = {
    "overlay": "overlays",
    "csv": "measurements.csv",
    "coco": "coco",
    "labelme": "labelme",
    "yolo": "yolo",
    "labels": "label_images",
    "geojson": "geojson",
    "geojson-annotations": "geojson_annotations",
    "imagej": "imagej",
}
VIDEO_DIRECTORY_NAME = "videos"

# The files of these formats cover all images. They are assembled from fragments in the journal.
_AGGREGATE_FORMATS = ("csv", "coco")
_AGGREGATE_PARTS = {*_AGGREGATE_FORMATS, CSV_IMAGE_PART, COCO_IMAGE_PART, COCO_ANNOTATIONS_PART}


class OutputDirectory:
    """A directory of results in several formats, with a journal of the completed inputs.

    Args:
        path: The directory. It is created if it is missing.
        formats: Keys of `OUTPUT_PATHS`.
        info: The metadata of the model.
        model_fingerprint: The hash of the model alone.
        settings: A hash of everything, except the image, that determines the results.
        overwrite: Whether to ignore completed work and replace protected files.

    Attributes:
        journal: The journal, in which an image must be registered before it is written.
        protected_paths: The files that were not replaced because they were edited, or because
            `predict` did not write them.
    """

    def __init__(
        self,
        path: Path,
        formats: Sequence[str],
        info: ModelInfo,
        model_fingerprint: str,
        settings: str,
        *,
        overwrite: bool,
    ) -> None:
        self._path = path
        self._formats = formats
        self._model_fingerprint = model_fingerprint
        self.settings = settings
        self._overwrite = overwrite
        path.mkdir(parents=True, exist_ok=True)
        self.journal = Journal(path)
        self._files = OutputFiles(path, self.journal, overwrite=overwrite)
        self.protected_paths = self._files.protected_paths
        try:
            self._model_key = self.journal.register_model(model_fingerprint, info)
            self._create_subdirectories()
            self._yolo_classes: list[str] = []
            if "yolo" in formats:
                self._yolo_classes = self.journal.register_yolo_classes(info.class_names)
            self._replace_yolo_links()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the journal, so that another process can write to the directory."""
        self.journal.close()

    def get_completed_instance_count(self, image: ImageRecord) -> int | None:
        """Return the instance count of `image`, or `None` unless all its outputs are current."""
        counts = self._get_completed_formats(image)
        return counts[self._formats[0]] if counts.keys() >= set(self._formats) else None

    def write_image(
        self,
        image: ImageRecord,
        instances: Instances,
        coco_instances: Instances,
        calibration: tuple[float | None, str],
    ) -> None:
        """Write the files of one image, and store its fragments of the aggregate files.

        Args:
            image: The image.
            instances: The instances at or above the score threshold.
            coco_instances: The instances for `results.json`. AP needs low scores too.
            calibration: The pixel size for the measurements, or `None`, and its unit.
        """
        completed_formats = self._get_completed_formats(image)
        paths = {
            format: path
            for format, path in self._get_output_paths(image, self._formats).items()
            if format not in completed_formats
        }
        # An interrupt must not leave a new file with the record of the previous settings.
        self.journal.delete_parts(image, paths)
        parts: dict[str, bytes] = {}
        for format, path in paths.items():
            if format == "yolo":
                parts |= self._write_yolo_files(image, instances, path)
            elif format == "imagej" and not len(instances):
                # ImageJ reports an error for an empty archive.
                if self._overwrite:
                    path.unlink(missing_ok=True)
                self._files.delete_file(path)
                parts[format] = b""
            elif self._files.write_file(path, [encode_instances(instances, format, path)]):
                parts[format] = b""
        if "csv" in self._formats:
            parts["csv"] = encode_table(csv_writer.measure_objects(instances, *calibration))
            parts[CSV_IMAGE_PART] = csv_writer.encode_image_fragment(instances, *calibration)
        if "coco" in self._formats:
            # The image id is set when the files are assembled.
            parts["coco"] = coco_writer.encode_results_fragment(coco_instances, 0)
            parts[COCO_IMAGE_PART] = coco_writer.encode_image_fragment(instances, *calibration)
            parts[COCO_ANNOTATIONS_PART] = coco_writer.encode_annotations_fragment(instances, 0)
        if "csv" in self._formats:
            self._delete_equivalent_parts(image, instances.channels, parts)
        self._record_parts(image, len(instances), parts)

    def write_video(
        self,
        video: ImageRecord,
        frame_results: Iterable[Instances],
        frame_rate: float,
        calibration: tuple[float | None, str],
    ) -> int:
        """Write the files of one video.

        Args:
            video: The video.
            frame_results: The instances of each frame, in order.
            frame_rate: Frames per second of the video.
            calibration: The pixel size for the measurements, or `None`, and its unit.

        Returns:
            The total number of instances in all frames.
        """
        paths = self._get_output_paths(video, self._formats)
        with TemporaryDirectory(prefix=".partial-", dir=self._path) as temporary_directory:
            temporary_paths = {
                format: Path(temporary_directory, f"video{path.suffix}")
                for format, path in paths.items()
            }
            instance_count = write_video_results(
                frame_results, frame_rate, temporary_paths, *calibration
            )
            self.journal.delete_parts(video, paths)
            parts = {}
            for format, path in paths.items():
                if self._files.commit_file(temporary_paths[format], path):
                    parts[format] = b""
        self._record_parts(video, instance_count, parts)
        return instance_count

    def write_aggregate_files(self) -> None:
        """Write the files that cover all images."""
        write_file = self._files.write_file
        if "csv" in self._formats:
            for file_name, part, columns in (
                (OUTPUT_PATHS["csv"], "csv", csv_writer.OBJECT_COLUMNS),
                ("images.csv", CSV_IMAGE_PART, csv_writer.IMAGE_COLUMNS),
            ):
                iter_tables = partial(self.journal.iter_fragments, part)
                models = self.journal.list_models(part)
                chunks = csv_writer.stream_table(columns, iter_tables, models)
                write_file(self._path / file_name, chunks)
        if "yolo" in self._formats:
            names = dict(enumerate(self._yolo_classes))
            config = {"train": "images", "val": "images", "names": names}
            text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
            write_file(self._path / "yolo" / "data.yaml", [text.encode()])
        if "coco" in self._formats:
            directory = self._path / "coco"
            coco = coco_writer.CocoAssembler(self.journal, self._path)
            write_file(directory / "results.json", coco.stream_results())
            write_file(directory / "annotations.json", coco.stream_dataset(self._model_fingerprint))

    def adopt_results(self, earlier_settings: str, images: Iterable[ImageRecord]) -> None:
        """Attribute the migrated results with `earlier_settings` to this run's settings."""
        self.journal.relabel_parts(images, earlier_settings, self.settings, self._model_key)

    def discard_results(self, file: FileRecord) -> None:
        """Delete the fragments and the unmodified output files of all images of `file`."""
        for image in file.images:
            for path in self._get_output_paths(image, OUTPUT_PATHS).values():
                self._files.delete_file(path)
            self._delete_yolo_image(image)
            self.journal.delete_parts(image, self.journal.get_parts(image))

    def relocate_file(self, file: FileRecord, state: FileState) -> None:
        """Set the state of `file`, and update the unmodified output files that contain its path."""
        previous_path, file.state = file.state.path, state
        if previous_path == state.path:
            return
        for image in file.images:
            for format, path in self._get_output_paths(image, ["labelme", "csv"]).items():
                if not self._files.is_unmodified(path):
                    continue
                content = path.read_bytes()
                if format == "csv":
                    header = parse_header(content)
                    rows = align_table(content, header, {"source": str(state.path)})
                    self._files.write_file(path, [encode_rows([header]), rows])
                elif image.page is None and image.channels is None:
                    image_path = get_relative_path(state.path, path.parent)
                    document = json.loads(content) | {"imagePath": image_path}
                    self._files.write_file(path, [json.dumps(document).encode()])

    def _create_subdirectories(self) -> None:
        for format in self._formats:
            subdirectory = self._path / OUTPUT_PATHS[format]
            if format != "csv":
                subdirectory.mkdir(exist_ok=True)
                if not any(subdirectory.iterdir()):
                    (subdirectory / OUTPUT_MARKER_FILENAME).touch()

    def _delete_equivalent_parts(
        self, image: ImageRecord, channels: Sequence[int] | None, parts: Collection[str]
    ) -> None:
        """Delete the rows of the same page and `channels` that another selection has produced.

        A channel can be selected by the model in one run, and by the user in another.
        """
        cell = csv_writer.format_channels(channels)
        for other in image.file.images:
            if other is not image and other.page == image.page:
                fragment = self.journal.read_fragment(other, CSV_IMAGE_PART)
                if fragment and csv_writer.read_channels_cell(fragment) == cell:
                    self.journal.delete_parts(other, _AGGREGATE_PARTS.intersection(parts))

    def _record_parts(self, image: ImageRecord, count: int, parts: dict[str, bytes]) -> None:
        self.journal.record_parts(image, self._model_key, PartSummary(self.settings, count), parts)

    def _get_completed_formats(self, image: ImageRecord) -> dict[str, int]:
        """Return the instance count of each requested format whose output is current."""
        parts = {} if self._overwrite else self.journal.get_parts(image)
        paths = self._get_output_paths(image, self._formats)
        counts = {}
        for format in parts.keys() & self._formats:
            settings, count = parts[format]
            has_file = format in paths and (format != "imagej" or count > 0)
            is_missing = has_file and not paths[format].exists()
            is_missing |= format == "yolo" and self._find_yolo_image(image) is None
            if settings == self.settings and not is_missing:
                counts[format] = count
        return counts

    def _get_output_paths(self, image: ImageRecord, formats: Iterable[str]) -> dict[str, Path]:
        """Return the output file of `image` for each of `formats` that has one file per image."""
        paths = {}
        for format in formats:
            if is_video_path(image.path):
                if suffix := VIDEO_FORMAT_SUFFIXES.get(format):
                    paths[format] = self._path / VIDEO_DIRECTORY_NAME / (image.name + suffix)
            elif format not in _AGGREGATE_FORMATS:
                directory = self._path / OUTPUT_PATHS[format]
                if format == "yolo":
                    directory /= "labels"
                paths[format] = directory / (image.name + FORMAT_SUFFIXES[format][0])
        return paths

    def _get_yolo_image_path(self, image: ImageRecord, suffix: str) -> Path:
        # YOLO derives label paths from image paths, so `images` must be beside `labels`.
        return self._path / "yolo" / "images" / (image.name + suffix)

    def _find_yolo_image(self, image: ImageRecord) -> Path | None:
        """Return the existing YOLO image. Its part stores its extension, unless it is migrated."""
        fragment = self.journal.read_fragment(image, YOLO_IMAGE_PART)
        suffix = os.fsdecode(fragment.content) if fragment else image.path.suffix
        path = self._get_yolo_image_path(image, suffix)
        return path if os.path.lexists(path) else None

    def _delete_yolo_image(self, image: ImageRecord) -> None:
        if (path := self._find_yolo_image(image)) and not _is_input(path, image):
            self._files.delete_file(path)

    def _write_yolo_files(
        self, image: ImageRecord, instances: Instances, label_path: Path
    ) -> dict[str, bytes]:
        """Write an image and its labels, and return the parts that are completed."""
        suffix, content = encode_training_image(instances)
        image_path = self._get_yolo_image_path(image, suffix)
        if self._find_yolo_image(image) != image_path:
            self._delete_yolo_image(image)
        if not (_is_input(image_path, image) or self._files.write_file(image_path, [content])):
            return {}
        class_indices = np.array([self._yolo_classes.index(name) for name in instances.names], int)
        labels = encode_instances(replace(instances, labels=class_indices), "yolo", label_path)
        parts = {YOLO_IMAGE_PART: os.fsencode(suffix)}
        return parts | {"yolo": b""} if self._files.write_file(label_path, [labels]) else parts

    def _replace_yolo_links(self) -> None:
        """Replace the symbolic links of format versions 1 and 2 by copies of their targets."""
        if (self._path / "yolo" / "images").is_dir():
            for path in filter(None, map(self._find_yolo_image, self.journal.list_images())):
                if path.is_symlink() and path.is_file():
                    self.journal.record_file_digest(path)  # The link is not a protected file.
                    self._files.write_file(path, [path.read_bytes()])


def _is_input(path: Path, image: ImageRecord) -> bool:
    """Test whether an output path is the input file itself, which must never be replaced."""
    return path.resolve() == image.path.resolve()
