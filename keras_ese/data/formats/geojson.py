"""GeoJSON in pixel coordinates, one file per image, as QuPath writes it."""

from collections.abc import Sequence
from typing import Any

from pycocotools import mask as coco_mask

from keras_ese.data.builder import NO_AREA, DatasetBuilder
from keras_ese.data.directory import DatasetDirectory, LabelFile
from keras_ese.data.formats.viewer_files import Plane, ViewerImage, add_images, match_viewer_files
from keras_ese.data.region_operations import subtract_masks
from keras_ese.data.shape_group import rasterize_rings
from keras_ese.data.text_files import read_json, wrap_parse_errors


def find_label_files(directory: DatasetDirectory) -> list[LabelFile]:
    """Find the GeoJSON files that are named after an image."""
    paths = [*directory.list_files(".geojson"), *directory.list_json_files("geojson")]
    return match_viewer_files(paths, directory)


def read_labels(
    label_files: Sequence[LabelFile], directory: DatasetDirectory, builder: DatasetBuilder
) -> None:
    """Add the image and the features of each file to `builder`."""
    builder.annotation_term = "feature"
    for image in add_images(label_files, builder):
        content = read_json(image.record.label_path)
        with wrap_parse_errors(image.record.label_path):
            features = content.get("features", [content]) if isinstance(content, dict) else content
            _add_features(features, image, builder)
    if directory.path.is_dir():
        builder.report_unlabeled_images(directory.image_paths)


def _add_features(features: list[Any], image: ViewerImage, builder: DatasetBuilder) -> None:
    """Add one instance, or one fault, for each feature of an image."""
    record, planes = image.record, _read_planes(features)
    image.validate_planes(planes)
    all_properties = [feature.get("properties") or {} for feature in features]
    has_detections = any(
        entry.get("objectType") in ("detection", "cell") for entry in all_properties
    )
    for number, (feature, properties) in enumerate(zip(features, all_properties, strict=True), 1):
        if not image.contains_plane(planes[number - 1]):
            continue
        geometry = feature["geometry"] or {"type": None}
        classification = properties.get("classification") or {}
        if isinstance(classification, dict):
            classification = classification.get("name") or ": ".join(
                classification.get("names", ())
            )
        class_name = classification or "object"
        # QuPath detects objects inside a parent annotation, and exports that too.
        is_parent = (
            has_detections and not classification and properties.get("objectType") == "annotation"
        )
        if is_parent or class_name == "Region*":
            builder.skip_annotation(record, number, "region of interest, not an object")
        elif geometry["type"] == "Polygon":
            _add_polygons([geometry["coordinates"]], class_name, number, image, builder)
        elif geometry["type"] == "MultiPolygon":
            _add_polygons(geometry["coordinates"], class_name, number, image, builder)
        else:
            builder.skip_annotation(record, number, NO_AREA)


def _read_planes(features: list[Any]) -> list[Plane]:
    """Return the plane of each feature. If none states one, the file applies to any page."""
    planes = [(feature["geometry"] or {}).get("plane") or {} for feature in features]
    if not any(planes):
        return [Plane()] * len(planes)
    # QuPath omits the first plane.
    return [Plane(int(plane.get("z", 0)), int(plane.get("t", 0))) for plane in planes]


def _add_polygons(
    polygons: list[Any], class_name: str, number: int, image: ViewerImage, builder: DatasetBuilder
) -> None:
    """Add the union of `polygons`, each of which is an exterior ring followed by its holes."""
    record, rings, masks = image.record, [], []
    for polygon in polygons:
        exterior, *interiors = (
            image.convert_ring([(float(x), float(y)) for x, y, *_ in ring]) for ring in polygon
        )
        holes = rasterize_rings(interiors, record.size)
        if holes and (filled := rasterize_rings([exterior], record.size)):
            masks.append(subtract_masks(coco_mask.merge(filled), holes))
        else:
            rings.append(exterior)
    builder.add_instance(record, class_name, number, rings, masks)
