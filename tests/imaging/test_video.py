import numpy as np
import pytest

from keras_ese.errors import ImageError
from keras_ese.imaging.video import VideoReader, write_video

FRAMES = np.random.default_rng(0).integers(0, 256, (40, 32, 48, 3), np.uint8)


def count_frames(path):
    video, frame_count = VideoReader(path), 0
    while video.read(frame_count) is not None:
        frame_count += 1
    return frame_count


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mov", ".mp4"])
def test_video_without_its_last_frames_is_rejected(tmp_path, suffix):
    path = tmp_path / f"clip{suffix}"
    write_video(path, FRAMES, 25)
    assert count_frames(path) == 40
    content = path.read_bytes()
    path.write_bytes(content[: int(0.95 * len(content))])
    with pytest.raises(ImageError, match=r"clip.*(truncated|corrupt)"):
        count_frames(path)


def test_mp4_with_leading_index_and_truncated_media_is_rejected(tmp_path):
    path = tmp_path / "clip.mp4"
    write_video(path, FRAMES, 25)
    content = path.read_bytes()
    media_start, index_start = content.index(b"mdat") - 4, content.rindex(b"moov") - 4
    index = bytearray(content[index_start:])
    # The media is one chunk, whose offset increases by the length of the index.
    field = slice(index.index(b"stco") + 12, index.index(b"stco") + 16)
    index[field] = (int.from_bytes(index[field]) + len(index)).to_bytes(4)
    content = content[:media_start] + index + content[media_start:index_start]
    path.write_bytes(content + b"a trailer that the camera appends")
    assert count_frames(path) == 40
    path.write_bytes(content[:-1000])
    with pytest.raises(ImageError, match="truncated"):
        count_frames(path)


def test_matroska_live_recording_of_unknown_length_is_read(tmp_path):
    path = tmp_path / "clip.mkv"
    write_video(path, FRAMES, 25)
    content = bytearray(path.read_bytes())
    offset = content.index(b"\x18\x53\x80\x67") + 4
    content[offset : offset + 8] = b"\x01" + b"\xff" * 7
    path.write_bytes(content)
    assert count_frames(path) == 40
