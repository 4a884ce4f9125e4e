"""Encoders of the output file formats.

Each encoder takes plain columns with one row per instance, and returns the content of a file.
`polygons` is always a `(count, points, 2)` array of `(x, y)` pixel coordinates, and `image_size` is
always `(height, width)`.
"""

import base64
import io
import json
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import roifile
import shapely
import tifffile
from PIL import Image

from keras_ese.common.validation import validate_choice
from keras_ese.imaging.drawing import get_palette_color, to_display_rgb
from keras_ese.imaging.planes import PlanePosition
from keras_ese.shapes.regions import repair_and_clip_polygons

# Every output format, with the file extensions that select it. The first one is its default.
# An extension that several formats have selects the first of them.
FORMAT_SUFFIXES: dict[str, tuple[str, ...]] = {
    "overlay": (".jpg", ".jpeg", ".png"),
    "csv": (".csv",),
    "coco": (),
    "labelme": (".json",),
    "yolo": (".txt",),
    "labels": (".tif", ".tiff"),
    "geojson": (".geojson",),
    "geojson-annotations": (".geojson",),
    "imagej": (".zip",),
}


def infer_format(path: Path) -> str:
    """Return the format that the extension of `path` selects, or raise `ConfigError`."""
    formats: dict[str, str] = {}
    for name, suffixes in FORMAT_SUFFIXES.items():
        for suffix in suffixes:
            formats.setdefault(suffix, name)
    validate_choice("file extension", path.suffix.lower(), formats)
    return formats[path.suffix.lower()]


def round_to_list(values: np.ndarray) -> Any:
    """Convert an array to nested lists of floats, rounded to three decimals."""
    return np.round(values.astype(np.float64), 3).tolist()


def get_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, so that it stays valid if both are moved together.

    The result has forward slashes. It is absolute if the two are on different Windows drives.
    """
    path, directory = path.parent.resolve() / path.name, directory.resolve()
    if path.drive != directory.drive:
        return path.as_posix()
    return Path(os.path.relpath(path, directory)).as_posix()


def encode_image(image: Image.Image, suffix: str) -> bytes:
    """Encode an image in the format of the file extension `suffix`, or as PNG if it is unknown."""
    buffer = io.BytesIO()
    image.save(buffer, Image.registered_extensions().get(suffix.lower(), "PNG"), quality=92)
    return buffer.getvalue()


def encode_8_bit_png(pixels: np.ndarray) -> bytes:
    """Encode `(height, width, channels)` pixels as a PNG. A higher bit depth is stretched."""
    channel_count = pixels.shape[2]
    if pixels.dtype != np.uint8 or channel_count not in (1, 3):
        pixels = to_display_rgb(pixels)
    return encode_image(Image.fromarray(pixels[..., 0] if channel_count == 1 else pixels), ".png")


def encode_label_image(label_image: np.ndarray, suffix: str) -> bytes:
    """Encode `(height, width)` ids as PNG if `suffix` is `.png` and they are uint16, else TIFF."""
    if suffix.lower() == ".png" and label_image.dtype == np.uint16:
        return encode_image(Image.fromarray(label_image), ".png")
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, label_image, compression="zlib", photometric="minisblack")
    return buffer.getvalue()


def encode_yolo(polygons: np.ndarray, labels: np.ndarray, image_size: tuple[int, int]) -> bytes:
    """Encode a YOLO segmentation label file: a class index and a normalized polygon per line."""
    normalized_polygons = (polygons / np.array(image_size[::-1])).clip(0, 1)
    lines = []
    for label, polygon in zip(labels, normalized_polygons, strict=True):
        coordinates = " ".join(f"{value:.6f}" for value in polygon.ravel().tolist())
        lines.append(f"{label} {coordinates}\n")
    return "".join(lines).encode()


def encode_labelme(
    polygons: np.ndarray,
    names: Sequence[str],
    scores: np.ndarray,
    image_size: tuple[int, int],
    image_path: str,
    embedded_image: np.ndarray | None,
) -> bytes:
    """Encode a LabelMe JSON file.

    Args:
        polygons: The outline of each instance.
        names: The class name of each instance.
        scores: The score of each instance, which is stored as its description.
        image_size: The height and width of the image.
        image_path: The path of the image, relative to the JSON file.
        embedded_image: `(height, width, 1 or 3)` pixels to store in the file, or `None`.
    """
    shapes = [
        {
            "label": name,
            "points": points,
            "group_id": None,
            "description": f"score {score:.3f}",
            "shape_type": "polygon",
            "flags": {},
            "mask": None,
        }
        for name, points, score in zip(names, round_to_list(polygons), scores, strict=True)
    ]
    document: dict[str, Any] = {
        "version": "5.5.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": image_path,
        "imageData": None if embedded_image is None else _encode_base64_png(embedded_image),
        "imageHeight": int(image_size[0]),
        "imageWidth": int(image_size[1]),
    }
    return json.dumps(document).encode()


def _encode_base64_png(pixels: np.ndarray) -> str:
    return base64.b64encode(encode_8_bit_png(pixels)).decode()


def encode_geojson(
    polygons: np.ndarray,
    names: Sequence[str],
    labels: np.ndarray,
    scores: np.ndarray,
    image_size: tuple[int, int],
    position: PlanePosition | None = None,
    object_type: str = "detection",
) -> bytes:
    """Encode a GeoJSON feature collection of QuPath objects, omitting empty polygons.

    Args:
        polygons: The outline of each instance.
        names: The class name of each instance.
        labels: The class index of each instance, which selects its color.
        scores: The score of each instance.
        image_size: The height and width of the image.
        position: The plane of the objects in a stack.
        object_type: `"detection"`, or `"annotation"` for objects that QuPath can reshape.
    """
    # A channel of -1 shows an object in all channels.
    plane = {"plane": {"c": -1, "z": position.z, "t": position.t}} if position else {}
    features = []
    for row, (points, name) in enumerate(zip(round_to_list(polygons), names, strict=True)):
        geometry = shapely.polygons(points)
        # QuPath rejects invalid geometry, so a self-intersecting polygon is split into parts.
        if not geometry.is_valid:
            geometry = shapely.MultiPolygon(repair_and_clip_polygons([geometry], *image_size))
        if geometry.is_empty:
            continue
        properties = {
            "objectType": object_type,
            "classification": {"name": name, "color": get_palette_color(int(labels[row]))},
            "measurements": {"object": row, "score": round(float(scores[row]), 4)},
        }
        geometry_fields = geometry.__geo_interface__ | plane
        features.append({"type": "Feature", "geometry": geometry_fields, "properties": properties})
    return json.dumps({"type": "FeatureCollection", "features": features}).encode()


def encode_imagej(
    polygons: np.ndarray, names: Sequence[str], position: PlanePosition | None = None
) -> bytes:
    """Encode a ZIP archive of ImageJ polygon ROIs with subpixel coordinates, at `position`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for row, (points, name) in enumerate(zip(polygons, names, strict=True)):
            roi = roifile.ImagejRoi.frompoints(points.astype(np.float32), name=f"{row:04} {name}")
            roi.roitype = roifile.ROI_TYPE.POLYGON
            # ImageJ counts from 1, and ignores the stack index of a ROI with a hyperstack position.
            if position and position.stack_index is not None:
                roi.position = position.stack_index + 1
            elif position:
                roi.c_position = position.channel + 1
                roi.z_position, roi.t_position = position.z + 1, position.t + 1
            # The ROI Manager lists the names of the entries, which must be valid file names.
            entry = zipfile.ZipInfo(re.sub(r"[^\w -]", "_", roi.name) + ".roi")
            archive.writestr(entry, roi.tobytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
