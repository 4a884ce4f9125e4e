"""Reading and writing of video files."""

from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from keras_ese.errors import ImageError
from keras_ese.imaging.containers import read_declared_size

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg"})

_DEFAULT_FRAME_RATE = 25.0


def is_video_path(path: Path) -> bool:
    """Test whether a path has one of `VIDEO_SUFFIXES`, ignoring case."""
    return path.suffix.lower() in VIDEO_SUFFIXES


class VideoReader:
    """A sequential reader of the upright RGB frames of a video file.

    Attributes:
        path: The video file.
        frame_rate: The frame rate, in frames per second.
        frame_count: The frame count that the container declares, or 0 if it declares none.
    """

    def __init__(self, path: Path) -> None:
        """Open a video file, or raise `ImageError` if it is truncated or cannot be decoded."""
        self.path = path
        self._capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
        if not self._capture.isOpened():
            raise ImageError("not a video in a supported format, or corrupt.", path)
        size, declared_size = path.stat().st_size, read_declared_size(path)
        if size < declared_size:
            raise ImageError(f"truncated; it has {size:,} of {declared_size:,} bytes.", path)
        self.frame_rate = self._capture.get(cv2.CAP_PROP_FPS) or _DEFAULT_FRAME_RATE
        self.frame_count = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))

    def read(self, frame_index: int) -> np.ndarray | None:
        """Read the next frame.

        Args:
            frame_index: The number of frames read so far, which is used to detect truncation.

        Returns:
            A uint8 array of shape `(height, width, 3)`, or `None` after the last frame.

        Raises:
            ImageError: If the video has no frames, or ends well before its declared length.
        """
        frame = self._capture.read()[1]
        # Some containers only estimate their frame count.
        if frame is None and frame_index < max(1, 0.9 * self.frame_count - 1):
            raise ImageError(
                f"corrupt; only {frame_index} of {self.frame_count} frames were read.", self.path
            )
        return None if frame is None else cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


def write_video(path: Path, frames: Iterable[np.ndarray], frame_rate: float) -> None:
    """Write frames to an MPEG-4 file.

    Args:
        path: The file to write. It is not created if `frames` is empty.
        frames: RGB uint8 arrays of one shape, `(height, width, 3)`.
        frame_rate: The number of frames per second.

    Raises:
        OSError: If the file cannot be opened for writing.
    """
    writer = cv2.VideoWriter()
    try:
        for frame in frames:
            if not writer.isOpened():
                height, width = frame.shape[:2]
                fourcc = cv2.VideoWriter.fourcc(*"mp4v")
                if not writer.open(str(path.absolute()), fourcc, frame_rate, (width, height)):
                    raise OSError(f"{path} cannot be written.")
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    finally:
        writer.release()
