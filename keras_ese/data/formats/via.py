"""The VGG Image Annotator (VIA), versions 1 and 2: project files, and JSON or CSV exports."""

import csv
import json
import logging
import math
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from keras_ese.data.boxes import mark_box
from keras_ese.data.builder import NO_AREA, DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.text_files import read_head, read_json, read_lines, wrap_parse_errors
from keras_ese.shapes.primitives import make_ellipse, make_rectangle

logger = logging.getLogger(__name__)

# VIA has user-defined attributes instead of classes. The attribute whose name contains the earliest
# of these keywords is used as the class.
_CLASS_ATTRIBUTE_KEYWORDS = ("class", "label", "category", "type", "species", "object", "name")
_SHAPE_COLUMN = "region_shape_attributes"
# Annotators close a polyline manually, so its endpoints may be this fraction of its length apart.
_MAX_POLYLINE_GAP_FRACTION = 0.1


class _AnnotatedImage(NamedTuple):
    filename: str
    regions: list[dict[str, Any]]


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the VIA JSON files, or the VIA CSV files if there are none."""
    csv_paths = [
        path
        for path in directory.list_files(".csv")
        if _SHAPE_COLUMN.encode() in read_head(path)[:500].lower()
    ]
    paths = directory.list_json_files("via") or csv_paths
    return [LabelFile(path, directory.infer_split(path, use_filename=True)) for path in paths]


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add the images and the regions of each VIA file to `builder`."""
    builder.annotation_term = "region"
    for label_file in label_files:
        path = label_file.path
        with wrap_parse_errors(path):
            images = _parse_csv(path) if path.suffix.lower() == ".csv" else _parse_json(path)
            class_attribute = _select_class_attribute(images, path)
            image_paths = directory.resolve_image_paths([image.filename for image in images], path)
        for image_path, (filename, regions) in zip(image_paths, images, strict=True):
            with wrap_parse_errors(f"{path}, {filename}"):
                rings = [_parse_ring(region["shape_attributes"]) for region in regions]
                # VIA stores no image size, so a missing image is assumed to enclose its regions.
                extent = math.ceil(max([1, *chain.from_iterable(filter(None, rings))]))
            record = builder.add_image(image_path, path, fallback_size=(extent, extent))
            if record is None:
                continue
            for number, (region, ring) in enumerate(zip(regions, rings, strict=True), 1):
                if ring is None:
                    builder.skip_annotation(record, number, NO_AREA)
                else:
                    class_name = _parse_attributes(region).get(class_attribute, "object")
                    builder.add_instance(record, class_name, number, [ring])
                    if region["shape_attributes"]["name"] == "rect":
                        mark_box(builder, record, ring)


def _parse_json(path: Path) -> list[_AnnotatedImage]:
    """Parse a project file or a JSON export."""
    content = read_json(path, dict[str, Any])
    images = []
    for image in content.get("_via_img_metadata", content).values():
        regions = image.get("regions") or []
        if isinstance(regions, dict):  # VIA 1 keys the regions by their index.
            regions = [regions[key] for key in sorted(regions, key=int)]
        images.append(_AnnotatedImage(image["filename"], [region for region in regions if region]))
    return images


def _parse_csv(path: Path) -> list[_AnnotatedImage]:
    """Parse a CSV export, which has one row per region."""
    lines = [line for line in read_lines(path) if line.strip(",;")]
    delimiter = max(",;\t", key=lines[0].count)
    columns = [name.strip('#" ').lower() for name in lines[0].split(delimiter)]
    regions_by_filename: dict[str, list[dict[str, Any]]] = {}
    for row in csv.DictReader(lines[1:], columns, delimiter=delimiter, skipinitialspace=True):
        regions = regions_by_filename.setdefault(row["filename"], [])
        if shape := json.loads(row[_SHAPE_COLUMN]):
            attributes = json.loads(row["region_attributes"] or "{}")
            regions.append({"shape_attributes": shape, "region_attributes": attributes})
    return [_AnnotatedImage(name, regions) for name, regions in regions_by_filename.items()]


def _parse_attributes(region: dict[str, Any]) -> dict[str, str]:
    """Convert a region's non-empty attributes to text, joining checked options with `+`."""
    attributes = {}
    for name, value in (region.get("region_attributes") or {}).items():
        if isinstance(value, dict):
            value = "+".join(sorted(option for option, is_checked in value.items() if is_checked))
        if value is not None and (text := str(value).strip()):
            attributes[name] = text
    return attributes


def _select_class_attribute(images: list[_AnnotatedImage], path: Path) -> str:
    """Select the name of the attribute that holds the class, or `""` if there are no attributes."""
    regions = [region for image in images for region in image.regions]
    names = sorted({name for region in regions for name in _parse_attributes(region)})
    if len(names) <= 1:
        return names[0] if names else ""
    for keyword in _CLASS_ATTRIBUTE_KEYWORDS:
        for name in names:
            if keyword in name.lower():
                logger.info("%s: using %r as the class, of the attributes %s.", path, name, names)
                return name
    raise ValueError(f"any of the attributes {names} may be the class; rename that one to 'class'")


def _parse_ring(shape: dict[str, Any]) -> list[float] | None:
    """Convert a shape to a flat list of coordinates, or to `None` for a point or an open line."""
    shape_type = shape["name"]
    if shape_type == "rect":
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        return make_rectangle(x, y, x + width, y + height)
    if shape_type in ("circle", "ellipse"):
        keys = ("cx", "cy", "r", "r") if shape_type == "circle" else ("cx", "cy", "rx", "ry")
        x, y, x_radius, y_radius = (float(shape[key]) for key in keys)
        return make_ellipse(x, y, x_radius, y_radius, float(shape.get("theta", 0)))
    if shape_type == "point":
        return None
    if shape_type not in ("polygon", "polyline"):
        raise ValueError(f"{shape_type!r} is not a VIA shape type")
    coordinates = zip(shape["all_points_x"], shape["all_points_y"], strict=True)
    points = [(float(x), float(y)) for x, y in coordinates]
    if shape_type == "polyline" and not _is_closed_polyline(points):
        return None
    return list(chain.from_iterable(points))


def _is_closed_polyline(points: list[tuple[float, float]]) -> bool:
    """Test whether the endpoints of a polyline approximately coincide."""
    length = sum(math.dist(start, end) for start, end in pairwise(points))
    return bool(points) and math.dist(points[0], points[-1]) < _MAX_POLYLINE_GAP_FRACTION * length
