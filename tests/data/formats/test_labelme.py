import base64

import numpy as np
import pytest

from keras_ese.data import Dataset

EXPECTED_LEAF = ("leaf", 4, 6, 20, 15, 144)
CORNERS = [[4, 6], [20, 6], [20, 15], [4, 15]]


def make_labelme(*shapes, **fields):
    return {"shapes": shapes, "imagePath": "a.png", "imageHeight": 30, "imageWidth": 40} | fields


def make_shape(points, shape_type="polygon", **fields):
    return {"label": "leaf", "points": points, "shape_type": shape_type} | fields


def test_load_labelme_shapes_and_groups_gives_expected_instances(
    write_file, tmp_path, describe_instances
):
    ring = np.pad(np.zeros((2, 2), np.uint8), 1, constant_values=1)
    mask = base64.b64encode(write_file("other/mask.png", ring).read_bytes()).decode()
    shapes = [
        make_shape([[20, 15], [4, 6]], "rectangle"),
        make_shape([[20, 15], [26, 23]], "circle"),
        make_shape(CORNERS, group_id=0),
        make_shape([[30.4, 20], [33.4, 23]], "mask", mask=mask, group_id=0),
        make_shape(CORNERS, label="stem", group_id=0),
        make_shape([[1, 1], [9, 9]], "line"),
    ]
    write_file("json/a.json", make_labelme(*shapes, imagePath="..\\img\\a.png"))
    write_file("img/a.png")
    write_file("img/b.png")
    dataset = Dataset.load(tmp_path, format="labelme")
    rectangle, circle, group, stem = describe_instances(dataset)
    assert (rectangle, group, stem[0]) == (EXPECTED_LEAF, ("leaf", 4, 6, 34, 24, 156), "stem")
    assert circle[1:5] == (10, 5, 30, 25) and circle[5] == pytest.approx(314, abs=6)
    assert [fault.kind for fault in dataset.faults] == [
        "point or line, with no area",
        "image with no labels",
    ]


def test_load_labelme_embedded_or_renamed_image_reads_pixels(write_file, tmp_path):
    image_path = write_file("b.png", np.full((30, 40), 9, np.uint8))
    write_file("b.json", make_labelme(make_shape(CORNERS), imagePath="old name.png"))
    write_file(
        "c.json",
        make_labelme(
            make_shape(CORNERS), imageData=base64.b64encode(image_path.read_bytes()).decode()
        ),
    )
    assert [sample.image().mean() for sample in Dataset.load(tmp_path)] == [9, 9]


def test_load_labelme_stale_image_path_prefers_image_with_same_stem(write_file, tmp_path):
    for name, old_name in [("1", "2"), ("2", "1")]:
        write_file(f"{name}.png")
        write_file(
            f"{name}.json",
            make_labelme(make_shape(CORNERS, label=name), imagePath=f"{old_name}.png"),
        )
    assert [(sample.path.stem, sample.labels[0]) for sample in Dataset.load(tmp_path)] == [
        ("1", 0),
        ("2", 1),
    ]
