"""The migration of prediction journals of format versions 1 and 2.

These versions identify an image by its path, and version 2 also by the page of a stack that was
processed page by page. The `--page` and `--channel` options are recovered from the stored rows.
"""

import json
import os
import re
import sqlite3
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from keras_ese.imaging.video import is_video_path
from keras_ese.pipelines.prediction.records import (
    COCO_ANNOTATIONS_PART,
    COCO_IMAGE_PART,
    CSV_IMAGE_PART,
)
from keras_ese.results.tables import encode_rows, parse_rows

# The stored page of a whole file.
_NO_PAGE = -1
# The CSV fragments of version 1 have no header row.
_VERSION_1_CSV_HEADER = (
    b"source,object,class,score,unit,area,perimeter,centroid_x,centroid_y,major_axis,minor_axis,"
    b"orientation,circularity,solidity,mean_intensity,mean_red,mean_green,mean_blue,"
    b"touches_border\r\n"
)
# The files of these parts lack the page or the orientation, or link to the image. Without their
# records, the next run that requests the format writes them again.
_OUTDATED_PARTS = ("yolo", "geojson", "imagej")


class _Part(NamedTuple):
    settings: str
    stamp: str
    instance_count: int
    content: bytes


def copy_earlier_tables(connection: sqlite3.Connection, version: int, directory: Path) -> None:
    """Fill the current tables from `earlier_images` and `earlier_parts`.

    Args:
        connection: The journal, in a transaction.
        version: The format version of the earlier tables.
        directory: The output directory, whose files have the class names.
    """
    if version < 2:
        for table in ("earlier_images", "earlier_parts"):
            connection.execute(f"ALTER TABLE {table} ADD page INTEGER DEFAULT {_NO_PAGE}")
        connection.execute("ALTER TABLE earlier_images ADD fields TEXT DEFAULT '{}'")
    listed_categories = _read_coco_categories(directory)
    categories_by_settings: dict[str, dict[int, str]] = {}
    model_keys: dict[str, int] = {}
    query = "SELECT DISTINCT source FROM earlier_parts"
    for file_key, (encoded_path,) in enumerate(connection.execute(query).fetchall(), start=1):
        for image_key, parts in _copy_file(connection, version, file_key, encoded_path).items():
            for name, part in parts.items():
                model_key = model_keys.setdefault(part.settings, len(model_keys) + 1)
                connection.execute(
                    "INSERT INTO parts VALUES (?, ?, ?, ?, ?, ?)",
                    (image_key, name, model_key, part.settings, part.instance_count, part.content),
                )
            if "coco" in parts:
                categories = categories_by_settings.setdefault(parts["coco"].settings, {})
                for category_id in map(int, re.findall(rb'y_id": (-?\d+)', parts["coco"].content)):
                    categories.setdefault(category_id, str(category_id))
                categories |= _recover_categories(parts)
    for settings, model_key in model_keys.items():
        categories = categories_by_settings.get(settings, {})
        recovered = {key: name for key, name in categories.items() if name != str(key)}
        # The COCO file lists the classes of the last model only.
        if recovered.items() <= listed_categories.items():
            categories |= listed_categories
        row = model_key, json.dumps(list(categories.items()))
        connection.execute("INSERT INTO models VALUES (?, NULL, ?)", row)
    rows = [(name,) for name in _read_yolo_classes(directory)]
    connection.executemany("INSERT OR IGNORE INTO yolo_classes (name) VALUES (?)", rows)


def _copy_file(
    connection: sqlite3.Connection, version: int, file_key: int, encoded_path: bytes
) -> dict[int, dict[str, _Part]]:
    """Insert a file and its images, and return the parts of each image by its key."""
    query = (
        "SELECT page, part, settings, stamp, objects, content FROM earlier_parts "
        "WHERE source = ? ORDER BY rowid DESC"
    )
    rows = [(row[0], row[1], _Part(*row[2:])) for row in connection.execute(query, [encoded_path])]
    size, mtime_ns = _parse_stamp(rows[0][2].stamp)
    parts_by_page: dict[int, dict[str, _Part]] = {}
    for page, name, part in rows:
        # Parts with another stamp than the newest one describe earlier content of the file.
        if _parse_stamp(part.stamp) == (size, mtime_ns) and name not in _OUTDATED_PARTS:
            parts_by_page.setdefault(page, {})[name] = part
    query = "SELECT page, name, id, fields FROM earlier_images WHERE source = ?"
    images = {row[0]: row[1:] for row in connection.execute(query, [encoded_path])}
    file_row = file_key, encoded_path, size, mtime_ns, images[rows[0][0]][2]
    connection.execute("INSERT INTO files VALUES (?, ?, ?, ?, NULL, ?)", file_row)

    parts_by_key, selections = {}, set()
    for stored_page in dict.fromkeys(page for page, _, _ in rows):
        parts = parts_by_page.get(stored_page, {})
        if version < 2 and not is_video_path(Path(os.fsdecode(encoded_path))):
            _upgrade_version_1_tables(parts)
        _copy_calibration(parts)
        page = _recover_page(parts) if stored_page == _NO_PAGE else stored_page
        channels = json.dumps(_recover_channels(parts))
        if page is not None:
            parts.pop("labelme", None)  # The file refers to the first page of the stack.
        if (page, channels) not in selections:  # The newest result of a page takes precedence.
            selections.add((page, channels))
            image_row = file_key, page, channels, *images[stored_page][:2]
            statement = "INSERT INTO images VALUES (NULL, ?, ?, ?, ?, ?) RETURNING key"
            [(image_key,)] = connection.execute(statement, image_row)
            parts_by_key[image_key] = parts
    return parts_by_key


def _parse_stamp(stamp: str) -> tuple[int, int]:
    """Return the size and the modification time in a stamp such as `(100, 17) 1`."""
    match = re.match(r"\((\d+), (-?\d+)\)", stamp)
    return (int(match[1]), int(match[2])) if match else (-1, -1)


def _upgrade_version_1_tables(parts: dict[str, _Part]) -> None:
    if part := parts.get("csv"):
        parts["csv"] = part._replace(content=_VERSION_1_CSV_HEADER + part.content)
        count_table = encode_rows([("count",), (part.instance_count,)])
        parts[CSV_IMAGE_PART] = part._replace(content=count_table)


def _parse_part_rows(parts: Mapping[str, _Part], name: str) -> list[dict[str, str]]:
    return list(parse_rows(parts[name].content)) if name in parts else []


def _copy_calibration(parts: dict[str, _Part]) -> None:
    """Add the calibration in the row of `images.csv` to the COCO image."""
    rows = _parse_part_rows(parts, CSV_IMAGE_PART)
    if (part := parts.get(COCO_IMAGE_PART)) and rows and rows[0].get("unit", "px") != "px":
        calibration = {"pixel_size": float(rows[0]["pixel_size"]), "unit": rows[0]["unit"]}
        content = json.dumps(json.loads(part.content) | calibration).encode()
        parts[COCO_IMAGE_PART] = part._replace(content=content)


def _recover_page(parts: Mapping[str, _Part]) -> int | None:
    if COCO_IMAGE_PART in parts:
        page: int | None = json.loads(parts[COCO_IMAGE_PART].content).get("page")
        return page
    rows = _parse_part_rows(parts, CSV_IMAGE_PART)
    return (int(rows[0].get("page", 0)) or None) if rows else None


def _recover_channels(parts: Mapping[str, _Part]) -> list[int] | None:
    """Find the stored channels whose means equal those of the segmented channels."""
    rows = _parse_part_rows(parts, "csv")
    if not rows:
        return None
    means = [[row[name] for row in rows] for name in rows[0] if name.startswith("mean_channel_")]
    names = [name for name in ("mean_red", "mean_green", "mean_blue") if rows[0][name]]
    channels: list[int] = []
    for name in names or ["mean_intensity"]:
        column = [row[name] for row in rows]
        matches = (i for i, mean in enumerate(means) if mean == column and i not in channels)
        channels += list(matches)[:1]
    return channels if channels and channels != list(range(len(means))) else None


def _recover_categories(parts: Mapping[str, _Part]) -> dict[int, str]:
    """Pair the category ids of an image's annotations with the class names of its CSV rows."""
    if "csv" not in parts or COCO_ANNOTATIONS_PART not in parts:
        return {}
    if parts["csv"].settings != parts[COCO_ANNOTATIONS_PART].settings:
        return {}
    lines = parts[COCO_ANNOTATIONS_PART].content.splitlines()
    rows = _parse_part_rows(parts, "csv")
    return {
        json.loads(line)["category_id"]: re.sub(r"^'(?=[=+@\t\r-])", "", row["class"])
        for line, row in zip(lines, rows, strict=True)
    }


def _read_coco_categories(directory: Path) -> dict[int, str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        document = json.loads((directory / "coco" / "annotations.json").read_bytes())
        return {category["id"]: category["name"] for category in document["categories"]}
    return {}


def _read_yolo_classes(directory: Path) -> list[str]:
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError, AttributeError):
        names = yaml.safe_load((directory / "yolo" / "data.yaml").read_bytes())["names"]
        return list(map(str, names.values()))
    return []
