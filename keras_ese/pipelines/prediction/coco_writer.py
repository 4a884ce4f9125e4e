"""COCO files that are assembled from one JSON fragment per image.

The fragments are streamed, so memory use does not grow with the number of images. Their image ids,
category ids and paths are set on assembly, because a later run can change them.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_ese.pipelines.prediction.journal import Journal
from keras_ese.pipelines.prediction.naming import find_common_directory
from keras_ese.pipelines.prediction.records import (
    COCO_ANNOTATIONS_PART,
    COCO_IMAGE_PART,
    Fragment,
    ModelRecord,
)
from keras_ese.results.instances import Instances
from keras_ese.results.writers import get_relative_path, round_to_list

# The first two members of every result and annotation.
_ID_MEMBERS = re.compile(rb'"image_id": (?:-?\d+|"(?:[^"\\]|\\.)*"), "category_id": (-?\d+)')


def encode_results_fragment(instances: Instances, image_id: int | str) -> bytes:
    """Encode the COCO results of one image as the items of a JSON array, without its brackets."""
    return json.dumps(instances.to_coco(image_id))[1:-1].encode()


def encode_image_fragment(instances: Instances, pixel_size: float | None, unit: str) -> bytes:
    """Encode the size and the calibration of an image. `pixel_size` is `None` without one."""
    height, width = instances.image_size
    calibration = {} if pixel_size is None else {"pixel_size": float(pixel_size), "unit": unit}
    return json.dumps({"height": height, "width": width} | calibration).encode()


def encode_annotations_fragment(instances: Instances, image_id: int | str) -> bytes:
    """Encode the COCO annotations of one image, one per line and without their `id` fields."""
    top_left, bottom_right = instances.polygons.min(axis=1), instances.polygons.max(axis=1)
    boxes = round_to_list(np.hstack([top_left, bottom_right - top_left]))
    areas, scores = round_to_list(instances.areas), instances.scores.tolist()
    annotations = (
        {
            "image_id": image_id,
            "category_id": int(instances.category_ids[instances.labels[row]]),
            "segmentation": [round_to_list(polygon.ravel())],
            "bbox": boxes[row],
            "area": areas[row],
            "iscrowd": 0,
            "score": round(scores[row], 4),
        }
        for row, polygon in enumerate(instances.polygons)
    )
    return "\n".join(map(json.dumps, annotations)).encode()


class CocoAssembler:
    """The COCO files of all images in a journal.

    Classes with the same name are one category. A class keeps the category id of its model, unless
    an earlier model in the journal uses that id or that name.

    Args:
        journal: The journal with the fragments.
        directory: The output directory, to which paths are relative.
    """

    def __init__(self, journal: Journal, directory: Path) -> None:
        self._journal = journal
        self._directory = directory
        self._models = journal.list_models(COCO_IMAGE_PART)
        self._category_names, self._category_ids = _merge_categories(self._models)

    def stream_results(self) -> Iterator[bytes]:
        """Yield the chunks of a COCO results file."""
        return _stream_json_array(map(self._replace_ids, self._journal.iter_fragments("coco")))

    def stream_dataset(self, model_fingerprint: str) -> Iterator[bytes]:
        """Yield the chunks of a COCO annotation file, with annotation ids counted from 1."""
        iter_fragments = self._journal.iter_fragments
        root = find_common_directory(item.image.path for item in iter_fragments(COCO_IMAGE_PART))
        info = {"model": model_fingerprint}
        if root:
            info["image_directory"] = get_relative_path(root, self._directory)
        categories = [{"id": key, "name": name} for key, name in self._category_names.items()]
        yield b'{"info": %b, "categories": %b, "images": ' % (
            json.dumps(info).encode(),
            json.dumps(categories).encode(),
        )
        yield from _stream_json_array(
            self._encode_image(fragment, root) for fragment in iter_fragments(COCO_IMAGE_PART)
        )
        yield b', "annotations": '
        fragments = map(self._replace_ids, iter_fragments(COCO_ANNOTATIONS_PART))
        lines = (line for fragment in fragments for line in fragment.splitlines())
        yield from _stream_json_array(
            b'{"id": %d, %b' % (annotation_id, line.removeprefix(b"{"))
            for annotation_id, line in enumerate(lines, start=1)
        )
        yield b"}"

    def _encode_image(self, fragment: Fragment, root: Path | None) -> bytes:
        image = fragment.image
        entry: dict[str, Any] = json.loads(fragment.content) | {
            "id": image.image_id,
            # Other tools reject a `file_name` that leaves the directory of the images.
            "file_name": (image.path.relative_to(root) if root else image.path).as_posix(),
            "path": get_relative_path(image.path, self._directory),
            "digest": image.file.state.digest,
            "page": image.page,
            "channels": image.channels,
            "model": self._models[fragment.model].fingerprint,
        }
        return json.dumps({key: item for key, item in entry.items() if item is not None}).encode()

    def _replace_ids(self, fragment: Fragment) -> bytes:
        image_id = json.dumps(fragment.image.image_id).encode()
        category_ids = self._category_ids[fragment.model]
        template = b'"image_id": %b, "category_id": %d'
        return _ID_MEMBERS.sub(
            lambda match: template % (image_id, category_ids[int(match[1])]), fragment.content
        )


def _merge_categories(
    models: Mapping[int, ModelRecord],
) -> tuple[dict[int, str], dict[int, dict[int, int]]]:
    """Return the name of each merged category id, and each model's mapping to those ids."""
    names: dict[int, str] = {}
    id_mappings: dict[int, dict[int, int]] = {}
    for model_key, (_, categories) in models.items():
        id_by_name = {name: category_id for category_id, name in names.items()}
        id_mappings[model_key] = {}
        for category_id, name in categories.items():
            merged_id = category_id
            if names.get(category_id) != name and name in id_by_name:
                merged_id = id_by_name[name]
            elif names.get(category_id, name) != name:
                merged_id = max([*names, *categories]) + 1
            names[merged_id] = name
            id_mappings[model_key][category_id] = merged_id
    return names, id_mappings


def _stream_json_array(fragments: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the chunks of a JSON array. Each fragment holds one or more encoded items."""
    yield b"["
    for index, fragment in enumerate(fragments):
        yield b",\n" + fragment if index else fragment
    yield b"]"
