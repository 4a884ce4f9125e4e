"""The prediction loop: read images and videos, segment them and write the results."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from keras_ese.client.client import Client
from keras_ese.common.concurrency import prefetch_map
from keras_ese.common.progress import ProgressWrapper
from keras_ese.errors import ImageError, ServingError
from keras_ese.evaluation.evaluator import AP_MIN_SCORE
from keras_ese.imaging.video import VideoReader
from keras_ese.inference.channel_selection import resolve_channels
from keras_ese.inference.predictor import Predictor
from keras_ese.pipelines.prediction.output_directory import OutputDirectory
from keras_ese.pipelines.prediction.records import ImageRecord
from keras_ese.results.instances import Instances
from keras_ese.results.source_image import read_calibration, read_measured_channels

# For each processed image, its instance count or the error that prevented reading it.
type _Outcomes = Iterator[tuple[ImageRecord, int | ImageError]]


class _DecodedImage(NamedTuple):
    """The pixels and the calibration of one image."""

    all_channels: np.ndarray
    calibration: tuple[float | None, str]


class ImageProcessor:
    """Segments images and videos with one version of a model. See `predict` for the arguments."""

    def __init__(
        self,
        predictor: Predictor,
        formats: Collection[str],
        min_score: float | None,
        pixel_size: float | None,
        unit: str,
        progress: ProgressWrapper,
    ) -> None:
        self._predictor = predictor
        self._model_id = predictor.model_id if isinstance(predictor, Client) else None
        self._threshold = predictor.info.min_score if min_score is None else min_score
        self._coco_threshold = self._threshold
        if min_score is None and "coco" in formats:
            self._coco_threshold = min(self._threshold, AP_MIN_SCORE)
        self._calibration = pixel_size, unit
        # Only the CSV and COCO files state a calibration, which can be invalid.
        self._reads_calibration = pixel_size is None and ("csv" in formats or "coco" in formats)
        self._progress = progress

    def process_videos(
        self, directory: OutputDirectory, records: Sequence[ImageRecord]
    ) -> _Outcomes:
        """Segment each video and write its results to `directory`."""
        for record in records:
            try:
                video = VideoReader(record.path)
                results = self._segment_frames(video, record.channels)
                count = directory.write_video(record, results, video.frame_rate, self._calibration)
                yield record, count
            except ImageError as error:
                yield record, error

    def process_images(
        self, directory: OutputDirectory, records: Sequence[ImageRecord]
    ) -> _Outcomes:
        """Segment each image and write its results to `directory`."""
        tracked_paths = self._progress([record.path for record in records])
        images = prefetch_map(self._read_image, records)
        for path, record, image in zip(tracked_paths, records, images, strict=True):
            try:
                if isinstance(image, ImageError):
                    raise image
                pixels = image.all_channels
                detections = self._segment_pixels(pixels, record.channels, self._coco_threshold)
            except ImageError as error:
                yield record, error
                continue
            detections = replace(detections, source=path, image=pixels, page=record.page)
            instances = detections[(detections.scores >= self._threshold) & (detections.areas > 0)]
            directory.write_image(record, instances, detections, image.calibration)
            yield record, len(instances)

    def _read_image(self, record: ImageRecord) -> _DecodedImage | ImageError:
        try:
            pixels = read_measured_channels(record.path, record.page, record.channels)
            if self._reads_calibration:
                return _DecodedImage(pixels, read_calibration(record.path, record.page))
            return _DecodedImage(pixels, self._calibration)
        except ImageError as error:
            return error

    def _segment_frames(
        self, video: VideoReader, channels: tuple[int, ...] | None
    ) -> Iterator[Instances]:
        for frame in self._progress(_PrefetchedFrames(video)):
            instances = self._segment_pixels(frame, channels, self._threshold)
            yield replace(instances, source=video.path)[instances.areas > 0]

    def _segment_pixels(
        self, pixels: np.ndarray, channels: tuple[int, ...] | None, min_score: float
    ) -> Instances:
        """Call `Predictor.segment`, and raise if a server has switched to another model."""
        predictor = self._predictor
        # `segment` would take the fourth channel of an 8-bit array for alpha.
        channels = resolve_channels(predictor.info.scaling, pixels, channels)
        instances = predictor.segment(pixels, min_score, channels=channels)
        if isinstance(predictor, Client) and predictor.model_id != self._model_id:
            raise ServingError(
                f"{predictor.url} switched from model_id={self._model_id} to "
                f"model_id={predictor.model_id} during the run. No result of the new model was "
                "stored. Repeat the command to process every input with the new model, or add "
                "/versions/N to the URL to resume with the previous one."
            )
        return instances


@dataclass(frozen=True)
class _PrefetchedFrames:
    """The frames of a video, decoded in a background thread, with a length hint for progress."""

    video: VideoReader

    def __iter__(self) -> Iterator[np.ndarray]:
        for frame in prefetch_map(self.video.read, itertools.count()):
            if frame is None:
                return
            yield frame

    def __length_hint__(self) -> int:
        return self.video.frame_count
