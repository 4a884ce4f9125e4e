"""The output files of one video, written frame by frame."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from keras_ese.errors import ImageError
from keras_ese.imaging.video import VideoReader, write_video
from keras_ese.pipelines.prediction.coco_writer import encode_results_fragment
from keras_ese.pipelines.prediction.csv_writer import measure_objects
from keras_ese.results.instances import Instances
from keras_ese.results.tables import encode_table

# The formats that support videos, with their file extensions.
VIDEO_FORMAT_SUFFIXES = {"overlay": ".mp4", "csv": ".csv", "coco": ".json"}


def write_video_results(
    frame_results: Iterable[Instances],
    frame_rate: float,
    paths: Mapping[str, Path],
    pixel_size: float | None,
    unit: str,
) -> int:
    """Write the results of a video in one pass, without keeping its frames in memory.

    Args:
        frame_results: The instances of each frame. The index of a frame is its COCO image id.
        frame_rate: Frames per second of the overlay video.
        paths: The file to write for each requested format of `VIDEO_FORMAT_SUFFIXES`.
        pixel_size: The side length of a pixel for the measurements, in `unit`.
        unit: The name of the unit of `pixel_size`.

    Returns:
        The total number of instances in all frames.
    """
    instance_count = 0
    with ExitStack() as stack:
        csv_file = stack.enter_context(paths["csv"].open("wb")) if "csv" in paths else None
        coco_file = stack.enter_context(paths["coco"].open("wb")) if "coco" in paths else None

        def write_rows() -> Iterator[Instances]:
            """Write the CSV and COCO rows of each frame, and pass its instances on."""
            nonlocal instance_count
            for frame_index, instances in enumerate(frame_results):
                if csv_file and (len(instances) or frame_index == 0):
                    measurements = measure_objects(instances, pixel_size, unit)
                    del measurements["page"]
                    measurements["frame"] = np.full(len(instances), frame_index)
                    csv_file.write(encode_table(measurements, has_header=frame_index == 0))
                if coco_file and len(instances):
                    separator = b",\n" if instance_count else b""
                    coco_file.write(separator + encode_results_fragment(instances, frame_index))
                instance_count += len(instances)
                yield instances

        if coco_file:
            coco_file.write(b"[")
        if "overlay" in paths:
            overlays = (np.asarray(instances.plot()) for instances in write_rows())
            write_video(paths["overlay"], overlays, frame_rate)
            _check_video_is_complete(paths["overlay"])
        else:
            for _ in write_rows():
                pass
        if coco_file:
            coco_file.write(b"]")
    return instance_count


def _check_video_is_complete(path: Path) -> None:
    """Raise `OSError` if the video cannot be opened, because OpenCV ignores failed writes."""
    try:
        VideoReader(path)
    except ImageError:
        raise OSError(f"{path} is incomplete. Check that its disk is not full.") from None
