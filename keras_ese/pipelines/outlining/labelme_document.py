"""The LabelMe document of an image, with its original and its model-labelled shapes."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_ese.common.notebook import encode_png
from keras_ese.data.formats.labelme import CROWD_FLAG, NUMBERED_LABEL
from keras_ese.pipelines.outlining.sources import SourceImage
from keras_ese.results.writers import round_to_list
from keras_ese.shapes.regions import Region
from keras_ese.shapes.rle import decode_cropped_mask

MODEL_LABELLED_FLAG = "model_labelled"


def create_document(
    image: SourceImage, outlines: Iterable[list[np.ndarray]], model: str
) -> dict[str, Any]:
    """Create the content of a LabelMe JSON file.

    Args:
        image: The image and its annotations.
        outlines: The polygons that were predicted for each of `image.list_boxes()`.
        model: The name of the model that predicted `outlines`.
    """
    outlines, shapes = iter(outlines), []
    for number, entry in enumerate(image.objects, 1):
        flags = {CROWD_FLAG: True} if entry.is_crowd else {}
        parts = [
            {"description": "", "flags": flags, **geometry}
            for geometry in _encode_region(entry.region)
        ]
        parts += [
            {
                "description": f"model-labelled from a box by {model}",
                "flags": {MODEL_LABELLED_FLAG: True},
                **geometry,
            }
            for _ in entry.boxes
            for geometry in _encode_region(next(outlines))
        ]
        # Without a `group_id`, a class such as `grade-2` could be read as an instance number.
        needs_group = len(parts) > 1 or NUMBERED_LABEL.fullmatch(entry.class_name)
        group_id = number if needs_group else None
        shapes += [{"label": entry.class_name, "group_id": group_id, **part} for part in parts]
    return {
        "version": "5.5.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": image.relative_path.name,
        "imageData": None,
        "imageHeight": image.sample.height,
        "imageWidth": image.sample.width,
    }


def _encode_region(region: Region) -> Iterator[dict[str, Any]]:
    """Yield the geometry of a polygon shape for each ring, or of one mask shape for an RLE."""
    if isinstance(region, dict):
        mask, origin = decode_cropped_mask(region)
        corners = np.array([origin, origin + mask.shape[::-1] - 1])
        png = base64.b64encode(encode_png(mask.view(np.uint8))).decode()
        yield {"shape_type": "mask", "points": round_to_list(corners), "mask": png}
    else:
        for ring in region:
            yield {"shape_type": "polygon", "points": round_to_list(ring), "mask": None}
