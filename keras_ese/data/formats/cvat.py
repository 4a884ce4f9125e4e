"""CVAT XML 1.1, for images and for video: polygons, masks, ellipses and groups."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import cv2
import numpy as np
from defusedxml import ElementTree

from keras_ese.data.boxes import add_box, rotate_ring
from keras_ese.data.builder import NO_AREA, DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.faults import BOX_ONLY
from keras_ese.data.image_record import ImageRecord
from keras_ese.data.naming_conventions import parse_split_name
from keras_ese.data.shape_group import ShapeGroup, add_layered_groups
from keras_ese.data.text_files import read_head, wrap_parse_errors
from keras_ese.errors import DataError
from keras_ese.imaging.decoding import MAX_PIXELS
from keras_ese.imaging.video import VideoReader, is_video_path
from keras_ese.shapes.masks import Rle
from keras_ese.shapes.primitives import make_ellipse, make_rectangle
from keras_ese.shapes.rle import encode_cropped_mask

_NO_GROUP_ID = "0"
_BACKGROUND_CLASS = "background"
_LABEL_TYPES_WITHOUT_AREA = ("tag", "skeleton", "points", "polyline")
_MAX_EXTRACTED_FRAME_BYTES = 2**30


class _Frame(NamedTuple):
    """An image or a video frame.

    `shapes` holds `(class_name, element)` pairs. `video_position` holds the filename of the video
    and the index of the frame in it, if the file names its video.
    """

    name: str
    size: tuple[int, int]
    subset: str
    shapes: list[tuple[str, Element]]
    video_position: tuple[str, int] | None = None


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the CVAT files. A file that has several splits is listed once for each."""
    label_files = []
    for path in directory.list_files(".xml"):
        if re.search(rb"<annotations[\s>]", read_head(path)[:4096]):
            with wrap_parse_errors(path):
                root = ElementTree.parse(path).getroot()
                subsets = {frame.subset for frame in _parse_frames(root)}
            splits = {_infer_split(subset, path, directory) for subset in subsets}
            label_files += [LabelFile(path, split) for split in sorted(splits, key=str)]
    return label_files


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add the frames that belong to each label file's split to `builder`."""
    builder.annotation_term = "shape"
    for path, split, _ in label_files:
        with wrap_parse_errors(path):
            root = ElementTree.parse(path).getroot()
            frames = [
                frame
                for frame in _parse_frames(root)
                if _infer_split(frame.subset, path, directory) == split
            ]
        for label in root.iterfind("meta/*/labels/label"):
            name = label.findtext("name", "").strip()
            has_area = label.findtext("type") not in _LABEL_TYPES_WITHOUT_AREA
            if name not in ("", _BACKGROUND_CLASS) and has_area and not label.findtext("parent"):
                builder.declare_class(name, name)
        image_paths = directory.resolve_image_paths([frame.name for frame in frames], path, split)
        has_images = any(image_path.is_file() for image_path in image_paths)
        contents = {} if has_images else _extract_video_frames(frames, path)
        for frame, image_path in zip(frames, image_paths, strict=True):
            content = contents.get(frame.name)
            if record := builder.add_image(image_path, path, frame.size, content=content):
                _add_shapes(frame.shapes, record, builder)


def _extract_video_frames(frames: list[_Frame], label_path: Path) -> dict[str, bytes]:
    """Map frame names to PNG images from the source video, if that is next to `label_path`."""
    positions = {frame.video_position: frame.name for frame in frames if frame.video_position}
    if not positions:
        return {}
    video_name, last_index = max(positions)
    video_path = label_path.parent / Path(video_name).name
    if not (is_video_path(video_path) and video_path.is_file()):
        return {}
    reader, contents, byte_count = VideoReader(video_path), {}, 0
    for frame_index in range(last_index + 1):
        pixels = reader.read(frame_index)
        if pixels is None:
            raise DataError(f"{label_path} labels frame {last_index}, after the end of the video.")
        if name := positions.get((video_name, frame_index)):
            contents[name] = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
            byte_count += len(contents[name])
            if byte_count > _MAX_EXTRACTED_FRAME_BYTES:
                raise DataError(
                    f"{label_path}: the labeled frames of the video {video_name} exceed "
                    f"{_MAX_EXTRACTED_FRAME_BYTES:,} bytes. Export the task with its images."
                )
    return contents


def _infer_split(subset: str, path: Path, directory: DatasetDirectory) -> str | None:
    """Infer a split from a CVAT subset name, or else from the path of the XML file."""
    return parse_split_name(subset) or directory.infer_split(path, use_filename=True)


def _parse_frames(root: Element) -> Iterator[_Frame]:
    """Yield the `<image>` elements, and then the video frames in which a `<track>` is visible."""
    for image in root.iterfind("image"):
        subset = image.get("subset", "")
        shapes = [(shape.attrib["label"], shape) for shape in image if shape.tag != "tag"]
        # A project export has one directory per subset.
        name = f"{subset}/{image.attrib['name']}" if subset else image.attrib["name"]
        size = (int(image.get("height", 0)), int(image.get("width", 0)))
        yield _Frame(name, size, subset, shapes)

    shapes_by_frame = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track:
            if shape.get("outside") != "1":
                shape.set("group_id", track.get("group_id", _NO_GROUP_ID))
                frame_index = int(shape.attrib["frame"])
                frame_key = (track.get("subset", ""), frame_index, track.get("task_id"))
                shapes_by_frame[frame_key].append((track.attrib["label"], shape))
    # Each task of a project has its own video, and so its own frame size.
    size_by_task = {
        task.findtext("id"): _parse_size(element)
        for task in root.iterfind("meta/project/tasks/task")
        for element in task.iterfind("original_size")
    }
    declared_sizes = set(map(_parse_size, root.iterfind("meta//original_size")))
    default_size = declared_sizes.pop() if len(declared_sizes) == 1 else (0, 0)
    video_name = root.findtext("meta/task/source") or root.findtext("meta/source")
    for frame_key in sorted(shapes_by_frame, key=lambda key: key[:2]):
        subset, frame_index, task_id = frame_key
        name = f"{subset}/frame_{frame_index:06}".lstrip("/")
        size = size_by_task.get(task_id, default_size)
        position = (video_name, frame_index) if video_name else None
        yield _Frame(name, size, subset, shapes_by_frame[frame_key], position)


def _parse_size(element: Element) -> tuple[int, int]:
    """Parse the height and width of an `<original_size>`."""
    return int(element.findtext("height", "0")), int(element.findtext("width", "0"))


def _add_shapes(
    shapes: list[tuple[str, Element]], record: ImageRecord, builder: DatasetBuilder
) -> None:
    """Add the shapes of one frame. Those with the same class and `group_id` form one instance."""
    groups: dict[Hashable, ShapeGroup] = {}
    for number, (class_name, shape) in enumerate(shapes, 1):
        if shape.tag == "box" and class_name != _BACKGROUND_CLASS:
            add_box(builder, record, class_name, number, partial(_parse_box, shape.attrib))
            continue
        if shape.tag not in ("polygon", "ellipse", "mask"):
            kind = BOX_ONLY if shape.tag in ("box", "cuboid") else NO_AREA
            builder.skip_annotation(record, number, kind)
            continue
        group_id = shape.get("group_id", _NO_GROUP_ID)
        is_single = group_id == _NO_GROUP_ID or class_name == _BACKGROUND_CLASS
        group_key = number if is_single else (class_name, group_id)
        group = groups.setdefault(group_key, ShapeGroup(class_name, number))
        with wrap_parse_errors(f"{record.label_path}, shape {number} on {record.path.name}"):
            group.layer = int(shape.get("z_order", 0))
            if shape.tag == "mask":
                group.masks.append(_parse_mask(shape.attrib, record.size))
            else:
                group.rings.append(_parse_ring(shape))
    add_layered_groups(groups.values(), _BACKGROUND_CLASS, record, builder)


def _parse_box(attributes: dict[str, str]) -> list[float]:
    """Convert a `<box>`, which is rotated about its center, to a flat list of coordinates."""
    left, top, right, bottom = (float(attributes[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
    ring, center = make_rectangle(left, top, right, bottom), complex(left + right, top + bottom) / 2
    return rotate_ring(ring, float(attributes.get("rotation", 0)), center)


def _parse_ring(shape: Element) -> list[float]:
    """Convert an `<ellipse>` or a `<polygon>` to a flat list of coordinates."""
    if shape.tag == "ellipse":
        x, y, x_radius, y_radius = (float(shape.attrib[key]) for key in ("cx", "cy", "rx", "ry"))
        rotation = math.radians(float(shape.get("rotation", 0)))
        return make_ellipse(x, y, x_radius, y_radius, rotation)
    return [float(value) for value in re.findall(r"[^,;\s]+", shape.attrib["points"])]


def _parse_mask(attributes: dict[str, str], image_size: tuple[int, int]) -> Rle:
    """Convert a `<mask>`, whose runs are row-major within its box and start with background."""
    run_lengths = [int(length) for length in attributes["rle"].split(",")]
    left, top, width, height = (
        int(float(attributes[key])) for key in ("left", "top", "width", "height")
    )
    pixel_count = sum(run_lengths)
    # Some CVAT releases write a width and a height that are both one pixel too small.
    if pixel_count == (width + 1) * (height + 1):
        width += 1
    if not 0 < pixel_count <= min(width * (height + 1), MAX_PIXELS) or pixel_count % width:
        raise ValueError(
            f"the runs in `rle` sum to {pixel_count} pixels, but the mask is {width} x {height} px"
        )
    is_foreground_run = np.arange(len(run_lengths)) % 2 == 1
    mask = np.repeat(is_foreground_run, run_lengths).reshape(-1, width)
    return encode_cropped_mask(mask, left, top, *image_size)
