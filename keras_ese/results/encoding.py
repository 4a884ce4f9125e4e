"""Encoding of the instances of one image, in the coordinates that each format's tool expects."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from keras_ese.common.validation import validate_choice
from keras_ese.imaging.planes import (
    PlanePosition,
    convert_to_stored_coordinates,
    locate_plane,
    read_orientation,
)
from keras_ese.results import tables, writers

if TYPE_CHECKING:
    from keras_ese.results.instances import Instances

# LabelMe and YOLO tools read these files as this package does, if they have one 8-bit frame.
_STANDARD_FORMAT_SUFFIXES = {"JPEG": (".jpg", ".jpeg"), "MPO": (".jpg", ".jpeg"), "PNG": (".png",)}
_STANDARD_MODES = ("L", "P", "RGB", "RGBA")


def encode_instances(
    instances: Instances,
    format: str,
    path: Path,
    *,
    image_id: int | str = 1,
    pixel_size: float | None = None,
    unit: str = "um",
) -> bytes:
    """Return the content that `Instances.save` writes for the same arguments.

    `path` is not written. It determines the image encoding, and the relative path of the image.
    """
    validate_choice("format", format, writers.FORMAT_SUFFIXES)
    match format:
        case "overlay":
            return writers.encode_image(instances.plot(), path.suffix)
        case "csv":
            return tables.encode_table(instances.measure(pixel_size=pixel_size, unit=unit))
        case "coco":
            return json.dumps(instances.to_coco(image_id)).encode()
        case "labelme":
            return _encode_labelme(instances, path)
        case "yolo":
            return writers.encode_yolo(instances.polygons, instances.labels, instances.image_size)
        case "labels":
            return writers.encode_label_image(instances.label_image(), path.suffix)
        case "geojson" | "geojson-annotations":
            polygons, image_size, position = _locate_in_file(instances)
            columns = polygons, instances.names, instances.labels, instances.scores
            object_type = "detection" if format == "geojson" else "annotation"
            return writers.encode_geojson(*columns, image_size, position, object_type)
        case "imagej":
            polygons, _, position = _locate_in_file(instances)
            return writers.encode_imagej(polygons, instances.names, position)
    raise AssertionError(f"The format {format!r} has no encoder.")


def encode_training_image(instances: Instances) -> tuple[str, bytes]:
    """Return the file extension and the content of an 8-bit image of the segmented pixels.

    The content is that of the source file, if other tools read the same pixels from it.
    """
    if instances.source and _is_standard_image(instances.source, instances):
        return instances.source.suffix, instances.source.read_bytes()
    pixels = instances.read_pixels()
    assert pixels is not None, "The instances have no image."
    return ".png", writers.encode_8_bit_png(pixels)


def _is_standard_image(path: Path, instances: Instances) -> bool:
    if _is_part_of_file(instances):
        return False
    try:
        with Image.open(path) as image:
            is_png = image.format == "PNG"
            return (
                path.suffix.lower() in _STANDARD_FORMAT_SUFFIXES.get(image.format or "", ())
                and image.mode in _STANDARD_MODES
                # Pillow opens a 16-bit color PNG in an 8-bit mode.
                and ";16" not in str(image.tile[0].args)
                # Tools differ in whether they apply the orientation tag of a PNG.
                and not (is_png and any(read_orientation(path)))
            )
    except OSError:
        return False


def _is_part_of_file(instances: Instances) -> bool:
    return instances.page is not None or instances.channels is not None


def _encode_labelme(instances: Instances, path: Path) -> bytes:
    source = instances.source
    # A path to a whole stack would take precedence over the embedded page in a training run.
    is_referenced = source is not None and not _is_part_of_file(instances)
    image_path = source if source and is_referenced else path.with_suffix(".png")
    is_embedded = source is None or (source.is_file() and not _is_standard_image(source, instances))
    return writers.encode_labelme(
        instances.polygons,
        instances.names,
        instances.scores,
        instances.image_size,
        writers.get_relative_path(image_path, path.parent),
        instances.read_pixels() if is_embedded else None,
    )


def _locate_in_file(
    instances: Instances,
) -> tuple[np.ndarray, tuple[int, int], PlanePosition | None]:
    """Return the polygons, the image size and the plane, in terms of the file's stored pixels."""
    path, image_size = instances.source, instances.image_size
    if path is None or not path.is_file():
        page = instances.page
        position = None if page is None else PlanePosition(0, 0, page, page)
        return instances.polygons, image_size, position
    orientation = read_orientation(path)
    return (
        convert_to_stored_coordinates(instances.polygons, image_size, orientation),
        orientation.transform_size(*image_size),
        locate_plane(path, instances.page, instances.channels),
    )
