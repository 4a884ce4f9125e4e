"""Tests that every text format tolerates variations of encoding and whitespace."""

import codecs
import json

import pytest

from keras_ese.data import Dataset

EXPECTED_LEAF = ("leaf", 4, 6, 20, 15, 144)
CORNERS = [[4, 6], [20, 6], [20, 15], [4, 15]]
YOLO_POLYGON = "0.1 0.2 0.5 0.2 0.5 0.5 0.1 0.5"
VIA_POLYGON = {"name": "polygon", "all_points_x": [4, 20, 20, 4], "all_points_y": [6, 6, 15, 15]}
CLASS_NAME = "épi d'été"
FLAT_CORNERS = [value for corner in CORNERS for value in corner]
VIA_REGION = {"shape_attributes": VIA_POLYGON, "region_attributes": {"kind": CLASS_NAME}}
CVAT_XML = f"""<?xml version="1.0" encoding="utf-8"?>
<annotations>
<meta><task><labels><label><name>{CLASS_NAME}</name></label></labels></task></meta>
<image name="é a.png"><polygon label="{CLASS_NAME}" points="4,6;20,6;20,15;4,15"/></image>
</annotations>"""
FILES_BY_FORMAT = {
    "coco": {
        "a.json": {
            "images": [{"id": 1, "file_name": "é a.png"}],
            "categories": [{"id": 1, "name": CLASS_NAME}],
            "annotations": [{"image_id": "1", "category_id": 1, "segmentation": [FLAT_CORNERS]}],
        }
    },
    "labelme": {
        "a.json": {
            "shapes": [{"label": CLASS_NAME, "points": CORNERS, "shape_type": "polygon"}],
            "imagePath": "é a.png",
            "imageHeight": 30,
            "imageWidth": 40,
        }
    },
    "via": {"a.json": {"a": {"filename": "é a.png", "regions": [VIA_REGION]}}},
    "cvat": {"a.xml": CVAT_XML},
    "yolo": {
        "é a.txt": f"0 {YOLO_POLYGON}\n",
        "data.yaml": f"train: .\nnames:\n  0: {CLASS_NAME}\n",
    },
    "yolo names": {"é a.txt": f"0 {YOLO_POLYGON}\n", "classes.txt": f"{CLASS_NAME}\n"},
}
TEXT_ENCODERS = {
    "plain": str.encode,
    "byte order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: text.replace("\n", " \n\n").encode(),
}


@pytest.mark.parametrize("sort_keys", [False, True])
@pytest.mark.parametrize("encoder_name", TEXT_ENCODERS)
@pytest.mark.parametrize("format_name", FILES_BY_FORMAT)
def test_load_with_bom_crlf_or_blank_lines_gives_same_instances(
    write_file, tmp_path, describe_instances, format_name, encoder_name, sort_keys
):
    write_file("é a.png")
    for name, text in FILES_BY_FORMAT[format_name].items():
        if isinstance(text, dict):
            text = json.dumps(text, indent=1, sort_keys=sort_keys, ensure_ascii=sort_keys)
        (tmp_path / name).write_bytes(TEXT_ENCODERS[encoder_name](text))
    dataset = Dataset.load(tmp_path)
    assert describe_instances(dataset) == [(CLASS_NAME, *EXPECTED_LEAF[1:])] and not dataset.faults
