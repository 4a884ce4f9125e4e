import base64
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from typer.testing import CliRunner

import keras_ese as ese
from keras_ese.cli import app
from keras_ese.errors import ConfigError, DataError

ROWS, COLUMNS = np.ogrid[0.5:50, 0.5:100]
# An ellipse in the box from (20, 10) to (60, 40).
ELLIPSE = np.hypot((COLUMNS - 40) / 20, (ROWS - 25) / 15) < 1
BOX = {"bbox": [20, 10, 40, 30]}
LABELME_BOX = {"label": "leaf", "shape_type": "rectangle", "points": [[60, 40], [20, 10]]}
VOC_XML = (
    "<annotation><filename>stale.png</filename><object><name>leaf</name><bndbox><xmin>20</xmin>"
    "<ymin>10</ymin><xmax>60</xmax><ymax>40</ymax></bndbox></object></annotation>"
)


def make_coco(annotations, filenames=("a.png",), class_names=("leaf",)):
    return {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(filenames)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(class_names)],
        "annotations": [{"image_id": 0, "category_id": 0} | entry for entry in annotations],
    }


def make_cvat(attributes):
    return (
        f'<annotations><image name="a.png"><box label="leaf" {attributes}/></image></annotations>'
    )


def make_label_studio(**value):
    result = {"type": "rectanglelabels", "value": {"rectanglelabels": ["leaf"], **value}}
    return [{"data": {"image": "a.png"}, "annotations": [{"result": [result]}]}]


def make_via(**shape):
    region = {"shape_attributes": shape, "region_attributes": {"class": "leaf"}}
    return {"a.png1": {"filename": "a.png", "regions": [region]}}


def write_files(contents):
    """Write each text or JSON value under `data/`. `None` is the image of `ELLIPSE`."""
    for name, content in contents.items():
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.fromarray(ELLIPSE.astype(np.uint8) * 255).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def encode_mask(mask):
    return coco_mask.encode(np.asfortranarray(mask, np.uint8))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch, predictor):
    monkeypatch.chdir(tmp_path)


LABEL_FILES = {
    "coco": {"labels.json": make_coco([BOX])},
    "coco_with_keypoints": {"labels.json": make_coco([BOX | {"keypoints": []}])},
    "yolo": {"a.txt": "0 0.4 0.5 0.4 0.6", "classes.txt": "leaf"},
    "voc": {"Annotations/a.xml": VOC_XML},
    "cvat": {"labels.xml": make_cvat('xtl="20" ytl="10" xbr="60" ybr="40"')},
    "cvat_rotated": {"labels.xml": make_cvat('xtl="25" ytl="5" xbr="55" ybr="45" rotation="90"')},
    "label_studio": {"labels.json": make_label_studio(x=20, y=20, width=40, height=60)},
    "label_studio_rotated": {
        "labels.json": make_label_studio(x=60, y=20, width=30, height=80, rotation=90)
    },
    "labelme": {"a.json": {"shapes": [LABELME_BOX]}},
    "via": {"labels.json": make_via(name="rect", x=20, y=10, width=40, height=30)},
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_box_of_each_format_becomes_model_labelled_outline(name):
    write_files({"a.png": None, **LABEL_FILES[name]})
    original_files = read_files("data")
    assert ese.outline_boxes("data", "out")["boxes_outlined"] == 1
    dataset = ese.Dataset.load("out")
    assert dataset.class_names == ("leaf",) and not dataset.faults
    assert coco_mask.iou(dataset[0].rles(), [encode_mask(ELLIPSE)], [0]).item() > 0.95
    (shape,) = json.loads(Path("out/a.json").read_text())["shapes"]
    assert shape["flags"] == {"model_labelled": True} and "sam2.1" in shape["description"]
    assert read_files("data") == original_files
    assert Path("out/a.png").read_bytes() == original_files[Path("data/a.png")]
    assert not Path("out/a.png").samefile("data/a.png")


@pytest.mark.parametrize("name", ["coco", "yolo", "voc", "cvat", "label_studio"])
def test_error_for_boxes_only_names_the_command(name):
    write_files({"a.png": None, **LABEL_FILES[name]})
    with pytest.raises(DataError, match="keras-ese outline"):
        ese.Dataset.load("data")


def test_existing_outlines_crowds_and_ignore_regions_are_unchanged():
    mask = np.zeros((50, 100), bool)
    mask[5:20, 70:90], mask[10:15, 75:80] = True, False
    rle = {"size": [50, 100], "counts": encode_mask(mask)["counts"].decode()}
    regions = [
        {"segmentation": [[2, 2, 12, 2, 12, 9, 2, 9]], "category_id": 1},
        {"segmentation": [[2, 20, 9, 20, 9, 28], [2, 30, 9, 30, 9, 38]]},
        {"segmentation": rle},
        {"segmentation": rle, "iscrowd": 1},
    ]
    box_regions = [BOX | {"iscrowd": 1}, BOX | {"category_id": -1}]
    duplicate_box = {"bbox": [2, 2, 10, 7], "category_id": 1}
    content = make_coco([duplicate_box, *regions, *box_regions, BOX], ["a.png"], ["t-1", "t-2"])
    write_files({"a.png": None, "labels.json": content})
    assert ese.outline_boxes("data", "out")["boxes_outlined"] == 1
    original, dataset = ese.Dataset.load("data"), ese.Dataset.load("out")
    assert dataset.class_names == ("t-1", "t-2")
    assert dataset[0].labels.tolist() == [1, 0, 0, 0, 0, -1, 0]
    assert dataset[0].crowd.tolist() == [False] * 3 + [True] * 3 + [False]
    assert dataset[0].rles()[:4] == original[0].rles()
    assert coco_mask.area(dataset[0].rles()[4:6]).tolist() == [1200, 1200]
    shapes = json.loads(Path("out/a.json").read_text())["shapes"]
    assert ["model_labelled" in shape["flags"] for shape in shapes] == [False] * 7 + [True]
    assert any("keras-ese outline" in advice for advice in ese.check(original)["advice"])


def test_splits_empty_images_and_equal_stems_are_kept():
    # `val/b.png` is in the training split, in spite of its directory.
    filenames = ["images/a.png", "images/a.bmp", "val/b.png", "day2/a.png"]
    write_files(dict.fromkeys([*filenames, "c.png", "d.png"]))
    write_files({"train.json": make_coco([BOX, BOX | {"image_id": 1}], filenames)})
    write_files({"val.json": make_coco([BOX], ["c.png"]), "test.json": make_coco([BOX], ["d.png"])})
    ese.outline_boxes("data", "out")
    object_counts = {
        (split, sample.path.relative_to(Path.cwd() / "out" / split).as_posix()): len(sample.labels)
        for split in ese.Dataset.splits("out")
        for sample in ese.Dataset.load("out", split)
    }
    assert object_counts == {
        ("train", "a.png"): 1,
        ("train", "a_2.bmp"): 1,
        ("train", "b.png"): 0,
        ("train", "day2/a.png"): 0,
        ("val", "c.png"): 1,
        ("test", "d.png"): 1,
    }


def test_voc_split_lists_are_kept():
    for stem, split in (("a", "train"), ("b", "val")):
        write_files({f"JPEGImages/{stem}.jpg": None, f"Annotations/{stem}.xml": VOC_XML})
        write_files({f"ImageSets/Main/{split}.txt": stem})
    ese.outline_boxes("data", "out")
    assert sorted(Path("out").rglob("*.jpg")) == [Path("out/train/a.jpg"), Path("out/val/b.jpg")]


def test_masks_have_priority_over_voc_boxes():
    write_files({"a.xml": VOC_XML, "set/images/a.png": None, "set/masks/a.png": None})
    assert ese.Dataset.load("data").format == "label_images"
    assert ese.outline_boxes("data", "out", format="voc_boxes")["boxes_outlined"] == 1


def test_embedded_image_is_written_as_file():
    write_files({"a.png": None})
    content = Path("data/a.png").read_bytes()
    Path("data/a.png").unlink()
    embedded = {"imagePath": "a.png", "imageData": base64.b64encode(content).decode()}
    write_files({"a.json": {"shapes": [LABELME_BOX], **embedded}})
    ese.outline_boxes("data", "out")
    assert Path("out/a.png").read_bytes() == content


def test_second_run_resumes_and_keeps_corrections(predictor):
    content = make_coco([BOX, BOX | {"image_id": 1}], ["a.png", "b.png"])
    write_files({"a.png": None, "b.png": None, "labels.json": content})

    def interrupt_after_first(images):
        yield images[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ese.outline_boxes("data", "out", progress=interrupt_after_first)
    Path("out/a.json").write_text('{"shapes": []}')
    result = CliRunner().invoke(app, ["outline", "data", "--out", "out", "--json"])
    report = json.loads(result.stdout)
    assert (report["already_done"], report["written"], predictor.call_count) == (1, 1, 2)
    assert [len(sample.labels) for sample in ese.Dataset.load("out")] == [0, 1]


def test_undecodable_image_fails_without_stopping_the_others():
    content = make_coco([BOX, BOX | {"image_id": 1}], ["a.png", "b.png"])
    write_files({"a.png": None, "b.png": None, "labels.json": content})
    Path("data/a.png").write_bytes(Path("data/a.png").read_bytes()[:80])
    result = CliRunner().invoke(app, ["outline", "data", "--out", "out", "--json"])
    assert result.exit_code == 1
    assert list(json.loads(result.stdout)["failed"]) == [str(Path.cwd() / "data/a.png")]
    assert sorted(path.name for path in Path("out").iterdir()) == ["b.json", "b.png"]


@pytest.mark.parametrize(
    ("annotation", "output_directory", "error_type", "message"),
    [
        (BOX, "data/out", ConfigError, "overlaps"),
        (BOX, ".", ConfigError, "overlaps"),
        (BOX, "other_image", ConfigError, "a.png exists and differs"),
        (BOX, "other_labels", ConfigError, "a.json exists without a.png"),
        ({"bbox": [1, 2, 3]}, "out", DataError, "annotation 0 on a.png.*`bbox` must be"),
        ({"bbox": [200, 10, 5, 5]}, "out", DataError, "(?s)no usable boxes.*outside the image"),
        (BOX | {"segmentation": [[1, 1, 9, 1, 9, 9]]}, "out", DataError, "no usable boxes"),
    ],
)
def test_invalid_input_is_refused_without_changes(
    annotation, output_directory, error_type, message
):
    write_files({"a.png": None, "labels.json": make_coco([annotation])})
    write_files({"../other_image/a.png": "other", "../other_labels/a.json": "other"})
    original_files = read_files(".")
    with pytest.raises(error_type, match=message):
        ese.outline_boxes("data", output_directory)
    assert read_files(".") == original_files
