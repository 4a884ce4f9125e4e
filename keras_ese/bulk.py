"""Apache Beam transforms that segment millions of images into shards for a shape index."""

import argparse
import hashlib
import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from keras_ese.common.extras import import_extra
from keras_ese.errors import ConfigError, ImageError

import_extra("apache_beam", "beam")

import apache_beam as beam
from apache_beam.io.filesystem import BeamIOError, FileSystem
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from keras_ese.imaging.identity import compute_content_digest
from keras_ese.imaging.listing import is_image_filename, is_unsupported_image_filename
from keras_ese.inference.channel_selection import list_selections
from keras_ese.loading import compute_fingerprint, load
from keras_ese.pipelines.prediction.sources import find_sources
from keras_ese.runtimes.manifest import find_version
from retrieval.descriptors.descriptor import Descriptor
from retrieval.image_files import escape_undecodable, read_file_state
from retrieval.shards import SHARD_PREFIX, SHARD_SUFFIX, ShardRecord
from retrieval.units import read_scale, validate_square_pixels

FAILURES_FILENAME = "failures.jsonl"

_METRICS_NAMESPACE = "keras_ese"
_WILDCARD = re.compile(r"[*?[]")
_MODEL_LOCK = threading.Lock()
_THREAD_LIMIT_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")


class FindImages(beam.PTransform):
    """A transform from a pipeline to the paths of the images that match a glob pattern.

    Hidden files are skipped. In a local directory, so is everything else that `predict` skips, such
    as masks. A path that is not UTF-8 is output as bytes.

    Args:
        pattern: A local directory, or a glob pattern on any of Beam's file systems, such as
            `"gs://bucket/**.jpg"`. The pipeline fails if no image matches.

    Example:
        ```python
        results = pipeline | FindImages("gs://bucket/**.jpg") | SegmentImages("/shared/model")
        results | WriteShards("gs://bucket/shards")
        ```
    """

    def __init__(self, pattern: str) -> None:
        super().__init__()
        self._pattern = _resolve_pattern(os.fspath(pattern))

    def expand(self, pipeline: Any) -> Any:
        return (
            pipeline
            | beam.Create([os.fsencode(self._pattern)])
            | beam.FlatMap(_list_encodable_paths)
            | beam.Reshuffle()  # Otherwise the worker that lists the files processes all of them.
        )


class SegmentImages(beam.PTransform):
    """A transform from image paths to a dictionary of two collections.

    `"records"` has a `retrieval.shards.ShardRecord` for each image, or page of a stack, that was
    segmented. `"failures"` has a `{"source": path, "error": reason}` dictionary for each one that
    could not be read.

    Args:
        model: A path, preset or URL that `keras_ese.load` can open on every worker. Each process
            loads it once.
        min_score: The score threshold, from 0 to 1. The default is the model's tuned threshold.
        sensitive_to: The `sensitive_to` argument of the `ShapeIndex` that will store the records.
        page: The zero-based page to read from a stack. The default is every page.
        channels: The zero-based channels to read.
    """

    def __init__(
        self,
        model: str,
        min_score: float | None = None,
        sensitive_to: Sequence[str] = (),
        *,
        page: int | None = None,
        channels: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        descriptor = Descriptor.from_options("invariant", tuple(sensitive_to), None)
        selected_channels = None if channels is None else tuple(channels)
        self._options = str(model), min_score, descriptor, page, selected_channels

    def expand(self, paths: Any) -> Any:
        segment = beam.FlatMap(_segment_file, *self._options)
        results = paths | segment.with_outputs("failures", main="records")
        return {name: results[name] for name in ("records", "failures")}


class WriteShards(beam.PTransform):
    """A transform that writes the output of `SegmentImages` as input for `keras-ese index add`.

    Args:
        folder: The output directory, on any of Beam's file systems. It receives the
            `shapes-*.jsonl` shards and `failures.jsonl`.
    """

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._output_directory = str(folder)

    def expand(self, results: Any) -> Any:
        failures_path = FileSystems.join(self._output_directory, FAILURES_FILENAME)
        _ = (
            results["failures"]
            | "Failures as JSON" >> beam.Map(json.dumps)
            | "Write failures" >> beam.io.WriteToText(failures_path, shard_name_template="")
        )
        shard_prefix = FileSystems.join(self._output_directory, SHARD_PREFIX)
        return (
            results["records"]
            | beam.Map(_encode_record)
            | "Write shards" >> beam.io.WriteToText(shard_prefix, SHARD_SUFFIX)
        )


class SegmentationJob:
    """The pipeline of `keras-ese bulk`: `FindImages`, `SegmentImages` and `WriteShards`.

    The constructor validates the arguments, so that an error is raised before any worker starts.

    Args:
        model: A path, preset or URL that `keras_ese.load` can open on every worker.
        pattern: A local directory, or a glob pattern on any of Beam's file systems.
        output_directory: The directory for the shards. It must not contain `.jsonl` files.
        min_score: The score threshold, from 0 to 1. The default is the model's tuned threshold.
        sensitive_to: The `sensitive_to` argument of the `ShapeIndex` that will store the shapes.
        page: The zero-based page to read from a stack. The default is every page.
        channels: The zero-based channels to read.

    Raises:
        ImageError: If no image matches `pattern`.
        ConfigError: If `output_directory` already contains shards, or a URL's file system is
            not installed.
        ModelError: If `model` cannot be loaded.

    Example:
        ```python
        report = SegmentationJob("nuclei", "images/", "shards/").run()
        ```
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        pattern: str | os.PathLike[str],
        output_directory: str | os.PathLike[str],
        *,
        min_score: float | None = None,
        sensitive_to: Sequence[str] = (),
        page: int | None = None,
        channels: Sequence[int] | None = None,
    ) -> None:
        self._pattern = _resolve_pattern(os.fspath(pattern))
        self._output_directory = os.fspath(output_directory)
        _list_images(self._pattern, limit=1)
        if _has_shards(self._output_directory):
            raise ConfigError(
                f"{self._output_directory} holds shards already. Choose another output directory."
            )
        self._segment = SegmentImages(
            _resolve_model(os.fspath(model)), min_score, sensitive_to, page=page, channels=channels
        )

    def run(self, beam_args: Sequence[str] = ()) -> dict[str, Any]:
        """Run the pipeline, and wait until it finishes.

        Args:
            beam_args: Beam's command-line options, such as `["--direct_num_workers=8"]`. Without
                `--runner`, the pipeline runs on Beam's local Python runner.

        Returns:
            A dictionary of the counts `images`, `shapes` and `failed`, the output directory as
            `out`, and the path of the failure log as `failures` if `failed` is not 0.

        Raises:
            ConfigError: If Beam does not know one of `beam_args`.
        """
        validate_beam_args(beam_args)
        options = PipelineOptions(list(beam_args))
        # Beam's default runner would download a binary.
        runner = options.get_all_options()["runner"] or FnApiRunner()
        pipeline = beam.Pipeline(runner, options)
        results = pipeline | FindImages(self._pattern) | self._segment
        _ = results | WriteShards(self._output_directory)
        pipeline_result = pipeline.run()
        pipeline_result.wait_until_finish()

        report: dict[str, Any] = {"images": 0, "shapes": 0, "failed": 0}
        for counter in pipeline_result.metrics().query()["counters"]:
            if counter.key.metric.namespace == _METRICS_NAMESPACE:
                report[counter.key.metric.name] += counter.result
        report["out"] = self._output_directory
        if report["failed"]:
            report["failures"] = FileSystems.join(self._output_directory, FAILURES_FILENAME)
        return report


def validate_beam_args(beam_args: Sequence[str]) -> None:
    """Raise `ConfigError` for command-line arguments that Beam would discard."""
    parsers: list[argparse.ArgumentParser] = []
    PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)
    [parser] = parsers
    parser.exit_on_error = False
    try:
        _, unknown_args = parser.parse_known_args(beam_args)
    except argparse.ArgumentError as error:
        raise ConfigError(f"Invalid Beam option: {error}.") from error
    if unknown_args:
        raise ConfigError(
            f"Neither `bulk` nor Beam has the arguments: {' '.join(unknown_args)}. "
            "See `keras-ese bulk --help`."
        )


def _resolve_pattern(pattern: str) -> str:
    return pattern if "://" in pattern else os.path.abspath(pattern)


def _list_images(pattern: str, limit: int | None = None) -> list[str]:
    """List the images of a resolved pattern. With `limit`, only test that some file matches."""
    if "://" not in pattern:
        paths = _list_local_images(Path(pattern))
    elif limit:
        paths = _match_urls(pattern, limit)
    else:
        root_length = _WILDCARD.split(pattern)[0].rfind("/") + 1
        paths = [
            url
            for url in _match_urls(pattern, None)
            if is_image_filename(url) or is_unsupported_image_filename(url)
            if not any(name.startswith((".", "__MACOSX")) for name in url[root_length:].split("/"))
        ]
    if not paths:
        raise ImageError(f"No file matches the pattern {pattern}, or none of them is an image.")
    return paths


def _list_local_images(pattern: Path) -> list[str]:
    if pattern.exists():
        return list(map(str, find_sources([pattern])))
    # The part of the pattern that exists is literal, even if it has brackets.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    relative_pattern = str(pattern.relative_to(root))
    if not _WILDCARD.search(pattern.relative_to(root).parts[0]):
        return []
    expression = re.compile(FileSystem.translate_pattern(relative_pattern))
    try:
        paths = find_sources([root])
    except ImageError:
        return []
    return [str(path) for path in paths if expression.match(str(path.relative_to(root)))]


def _match_urls(pattern: str, limit: int | None) -> list[str]:
    try:
        [result] = FileSystems.match([pattern], [limit])
    except (BeamIOError, ImportError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"Cannot list {pattern}: {error} A cloud file system requires one of Beam's own "
            "extras: apache-beam[gcp], apache-beam[aws] or apache-beam[azure]."
        ) from error
    return [file.path for file in result.metadata_list]


def _list_encodable_paths(encoded_pattern: bytes) -> Iterator[str | bytes]:
    for path in _list_images(os.fsdecode(encoded_pattern)):
        # Beam encodes strings as strict UTF-8.
        yield path if escape_undecodable(path) == path else os.fsencode(path)


def _has_shards(directory: str) -> bool:
    if "://" in directory:
        return bool(_match_urls(f"{directory.rstrip('/')}/*{SHARD_SUFFIX}", 1))
    return any(Path(directory).glob(f"*{SHARD_SUFFIX}"))


def _resolve_model(name: str) -> str:
    """Make a local path absolute, and check that the model exists."""
    if os.path.exists(name):
        name = os.path.abspath(name)
    if find_version(Path(name)) is None:
        load(name)  # An invalid name fails once here, instead of on every worker.
    return name


@cache
def _load_model(name: str) -> tuple[Any, str]:
    """Return the model and its fingerprint, loading them once per process."""
    # Beam starts one process per core. A runtime would start one thread per core in each of them.
    if "WORKER_ID" in os.environ:
        for variable in _THREAD_LIMIT_VARIABLES:
            os.environ.setdefault(variable, "1")
    model = load(name)
    return model, compute_fingerprint(name, model)


def _segment_file(
    encoded_path: str | bytes,
    model_name: str,
    min_score: float | None,
    descriptor: Descriptor,
    page: int | None,
    channels: tuple[int, ...] | None,
) -> Iterator[Any]:
    # Beam's workers call this function from several threads.
    with _MODEL_LOCK:
        model, fingerprint = _load_model(model_name)
    path = os.fsdecode(encoded_path)
    # The state comes first, so that a file that changes afterwards is hashed again by the index.
    file_state = None if "://" in path else read_file_state(Path(path))
    try:
        with FileSystems.open(path) as file:
            content = file.read()
    except (OSError, BeamIOError) as error:
        yield _build_failure(path, str(error))
        return
    digest = compute_content_digest(content)
    stamp = hashlib.sha256(f"{fingerprint} {min_score} {digest}".encode()).hexdigest()[:16]
    for selection in list_selections(model.info.scaling, content, page, channels):
        try:
            validate_square_pixels(content, selection.page)
            instances = model.segment(content, min_score, **selection._asdict())
            pixel_size, unit = read_scale(content, selection.page) or (None, None)
        except ImageError as error:
            prefix = "" if selection.page is None else f"page {selection.page}: "
            yield _build_failure(path, prefix + error.reason)
            continue
        record = ShardRecord.from_instances(
            instances,
            path,
            stamp,
            descriptor,
            digest=digest,
            page=selection.page,
            channels=selection.channels,
            model=fingerprint,
            pixel_size=pixel_size,
            unit=unit,
            file_state=file_state,
        )
        _increment_counter("images")
        _increment_counter("shapes", len(record.labels))
        yield record


def _build_failure(path: str, reason: str) -> beam.pvalue.TaggedOutput:
    _increment_counter("failed")
    failure = {"source": escape_undecodable(path), "error": escape_undecodable(reason)}
    return beam.pvalue.TaggedOutput("failures", failure)


def _increment_counter(name: str, amount: int = 1) -> None:
    beam.metrics.Metrics.counter(_METRICS_NAMESPACE, name).inc(amount)


def _encode_record(record: ShardRecord) -> str:
    return msgspec.json.encode(record).decode()
