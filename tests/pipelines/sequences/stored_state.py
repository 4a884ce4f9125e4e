"""The images of the random sequences, and the comparison of stored results with expected ones."""

import functools
import hashlib
import io
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile

from retrieval import Filter, ShapeIndex
from tests.prediction_helpers import read_coco, read_measurements


class Row(NamedTuple):
    """What is stored for one image. `centers` has the `(x, y)` of each object, in pixels."""

    path: Path
    digest: str
    page: int | None
    channel: int | None
    pixel_size: float | None
    centers: tuple
    has_new_ids: bool = False


def count_pages(content):
    return 2 if content % 3 == 0 else 1


def list_centers(content, page, channel):
    """List the centers of the 0 to 2 squares of a plane. Their positions differ between planes."""
    plane = 2 * (page or 0) + (channel or 0)
    square_count = (content // 2 + plane) % 3
    return tuple((4 + plane + 8 * index, 4 + content) for index in range(square_count))


@functools.cache
def encode_file(content):
    """Encode an RGB TIFF without compression, so that different contents have the same size."""
    pixels = np.zeros((count_pages(content), 48, 20, 3), np.uint8)
    for page, channel in np.ndindex(len(pixels), 2):
        for x, y in list_centers(content, page, channel):
            pixels[page, y - 2 : y + 2, x - 2 : x + 2, channel] = 255
    pixels[:, 0, 0, 2] = content  # Images without squares differ too.
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, photometric="rgb")
    return buffer.getvalue()


def build_expected_rows(images):
    """Convert the images of the reference model to a `Counter` of rows."""
    return Counter(
        Row(
            image.path,
            hashlib.sha256(encode_file(image.content)).hexdigest(),
            *image.selection,
            image.pixel_size,
            centers := list_centers(image.content, *image.selection),
            image.has_new_ids and bool(centers),
        )
        for image in images
    )


def read_coco_rows(directory):
    coco = read_coco(directory)
    image_ids = [image["id"] for image in coco["images"]]
    assert len(set(image_ids)) == len(image_ids)
    annotated_ids = [annotation["image_id"] for annotation in coco["annotations"]]
    assert set(annotated_ids) <= set(image_ids)
    assert [result["image_id"] for result in read_coco(directory, "results.json")] == annotated_ids
    return Counter(
        Row(
            Path(os.path.normpath(directory / image["path"])),
            image["digest"],
            image.get("page"),
            *image.get("channels", [None]),
            image.get("pixel_size"),
            _compute_centers(
                annotation["segmentation"]
                for annotation in coco["annotations"]
                if annotation["image_id"] == image["id"]
            ),
        )
        for image in coco["images"]
    )


def assert_tables_match(directory, rows):
    """Compare both CSV files with `rows`."""
    expected_images, expected_objects = Counter(), Counter()
    for row in rows.elements():
        key = str(row.path), str(row.page or 0), "" if row.channel is None else str(row.channel)
        scale = row.pixel_size or 1
        expected_images[*key, len(row.centers), scale] += 1
        expected_objects.update((*key, x * scale, y * scale) for x, y in row.centers)

    def read_table(file_name, *columns):
        return Counter(
            (
                *(cells[column] for column in ("source", "page", "segmented_channels")),
                *(round(float(cells[column]), 1) for column in columns),
            )
            for cells in read_measurements(directory, file_name)
        )

    assert read_table("images.csv", "count", "pixel_size") == expected_images
    assert read_table("measurements.csv", "centroid_x", "centroid_y") == expected_objects


def read_index_rows(path, previous_max_id):
    """Return the rows of an index, and its highest shape id."""
    rows, ids = Counter(), []
    with ShapeIndex(path, create=False) as index:
        for source in index.list_sources():
            shapes = index.shapes(Filter(source=source.name))
            ids += [shape.id for shape in shapes]
            row = Row(
                source.file.path,
                source.file.digest,
                source.image_options.get("page"),
                *source.image_options.get("channels", [None]),
                None if source.unit == "px" else source.pixel_size,
                _compute_centers(shape.polygon for shape in shapes),
                any(shape.id > previous_max_id for shape in shapes),
            )
            rows[row] += 1
        assert len(index) == len(ids) and index.vectors()[0].tolist() == sorted(ids)
    return rows, max([previous_max_id, *ids])


def _compute_centers(polygons):
    centers = (np.reshape(polygon, (-1, 2)).mean(axis=0) for polygon in polygons)
    return tuple(sorted((round(x), round(y)) for x, y in centers))
