import cv2
import numpy as np
import pytest
from PIL import Image

from keras_ese.data import Dataset
from keras_ese.errors import DataError

LABEL_IMAGE = np.zeros((30, 40), np.uint8)
LABEL_IMAGE[2:8, 3:9], LABEL_IMAGE[10:26, 16:32] = 1, 2
EXPECTED_INSTANCES = [("object", 3, 2, 9, 8, 36), ("object", 16, 10, 32, 26, 256)]


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("train/img/{}.TIF", "train/Labels/{}.tif"),
        ("images/train/{}.png", "annotations/train/{}.png"),
        ("train/{}.png", "train_masks/{}_mask.png"),
        ("PNGImages/{}.png", "PedMasks/{}_mask.png"),
        ("tissue/{}.png", "Ground Truth/{}.png"),
        ("{}.png", "{}_cp_masks.png"),
        ("{}_img.png", "{}_masks.tif"),
        ("{}.png", "{}-label.png"),
        ("image_{}.png", "mask_{}.png"),
        ("images/img{}.png", "masks/mask{}.png"),
        ("{}/image.png", "{}/mask.png"),
        ("plate{}/images/a.png", "plate{}/masks/a.png"),
        ("images/plate{}/a.png", "masks/plate{}/a.png"),
        ("images/face_mask_{}.png", "masks/face_mask_{}.png"),
        ("segmentation/{}.png", "segmentation/{}_mask.png"),
        ("labelled cells/{}.png", "labelled cells/masks/{}.png"),
    ],
)
def test_load_label_image_layout_matches_masks_to_images(
    write_file, tmp_path, describe_instances, image_template, mask_template
):
    image_paths = [write_file(image_template.format(number)) for number in (1, 2)]
    write_file(mask_template.format(1), LABEL_IMAGE)
    write_file(mask_template.format(2), LABEL_IMAGE * (LABEL_IMAGE == 2))
    dataset = Dataset.load(tmp_path)
    assert [sample.path for sample in dataset] == image_paths and not dataset.faults
    assert (describe_instances(dataset, 0), describe_instances(dataset, 1)) == (
        EXPECTED_INSTANCES,
        EXPECTED_INSTANCES[1:],
    )


@pytest.mark.parametrize(
    ("image_template", "mask_template", "class_name"),
    [
        ("{0}/images/{0}.png", "{0}/masks/x{1}.png", "object"),
        ("{0}/images/{0}.png", "{0}/masks/{1}0.png", "object"),
        ("images/{}.png", "masks/{}/{}.png", "object"),
        ("images/{}.png", "masks/{}/Leaf/{}.png", "Leaf"),
        ("images/{}.png", "masks/{}_{}.png", "object"),
        ("{}.png", "{}_mask_{}.png", "object"),
        ("train2018/{}.jpg", "annotations/{}_oak_leaf_{}.png", "oak_leaf"),
    ],
)
def test_load_instance_mask_layout_reads_one_instance_per_file(
    write_file, tmp_path, describe_instances, image_template, mask_template, class_name
):
    for number in (1, 2):
        write_file(image_template.format(number))
        write_file(mask_template.format(number, 1), LABEL_IMAGE > 0)
        write_file(mask_template.format(number, 2), LABEL_IMAGE == 2)
    dataset = Dataset.load(tmp_path)
    assert len(dataset) == 2 and not dataset.faults
    assert describe_instances(dataset, 1) == [
        (class_name, 3, 2, 32, 26, 292),
        (class_name, *EXPECTED_INSTANCES[1][1:]),
    ]


def make_palette_image():
    image = Image.fromarray(LABEL_IMAGE)
    image.putpalette([9] * 768)
    return image


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.png", LABEL_IMAGE * np.uint16(256)),
        ("a.tif", LABEL_IMAGE * np.int32(70_000)),
        ("a.tif", LABEL_IMAGE.astype(np.float32)),
        ("a.png", make_palette_image()),
        ("a.png", np.uint8([[0, 0, 0], [0, 9, 9], [9, 0, 9]])[LABEL_IMAGE]),
        (
            "a.png",
            np.uint8([[68, 1, 84, 255], [33, 145, 140, 255], [253, 231, 37, 255]])[LABEL_IMAGE],
        ),
        ("a.png", LABEL_IMAGE > 0),
        ("a.png", np.uint8([0, 1, 255])[LABEL_IMAGE]),
        (
            "a.png",
            np.where(cv2.dilate(LABEL_IMAGE, None) > LABEL_IMAGE, np.uint8(255), LABEL_IMAGE),
        ),
        ("a.jpg", (LABEL_IMAGE > 0) * np.uint8(255)),
    ],
)
def test_load_each_pixel_format_gives_same_instances(
    write_file, tmp_path, describe_instances, name, content
):
    write_file("images/a.png")
    write_file(f"masks/{name}", content)
    assert describe_instances(Dataset.load(tmp_path)) == EXPECTED_INSTANCES


def test_load_antialiased_mask_gives_one_instance(write_file, tmp_path):
    write_file("images/a.png")
    write_file("masks/a.png", cv2.circle(LABEL_IMAGE * 0, (20, 15), 9, 255, -1, cv2.LINE_AA))
    assert len(Dataset.load(tmp_path)[0].labels) == 1


def test_load_unmatched_or_invalid_files_records_faults(write_file, tmp_path):
    write_file("plate1/images/a.png")
    write_file("plate1/masks/a.png", LABEL_IMAGE)
    write_file("plate2/masks/a.png", LABEL_IMAGE)
    write_file("plate1/images/unlabeled.png")
    write_file("plate1/images/small.png")
    write_file("plate1/masks/small.png", LABEL_IMAGE[1:])
    write_file("plate1/images/soft.png")
    write_file("plate1/masks/soft.tif", LABEL_IMAGE / 3)
    dataset = Dataset.load(tmp_path)
    assert len(dataset) == 1
    assert {fault.file.removeprefix(f"{tmp_path}/"): fault.kind for fault in dataset.faults} == {
        "plate2/masks/a.*": "missing image",
        "plate1/images/unlabeled.png": "image with no labels",
        "plate1/images/small.png": "image of the wrong size",
        "plate1/masks/soft.tif": "unreadable image",
    }


def test_load_two_mask_directories_requires_explicit_path(write_file, tmp_path, describe_instances):
    write_file("images/a.png")
    write_file("masks/a.png", LABEL_IMAGE > 0)
    write_file("labels/a.png", LABEL_IMAGE)
    with pytest.raises(DataError, match="both label images"):
        Dataset.load(tmp_path)
    assert describe_instances(Dataset.load(tmp_path / "labels")) == EXPECTED_INSTANCES


def test_load_stack_reads_every_page_or_the_selected_one(write_file, tmp_path, describe_instances):
    write_file("images/a.tif", np.arange(5, dtype=np.uint8)[:, None, None] + LABEL_IMAGE * 0)
    write_file("masks/a.tif", np.stack([LABEL_IMAGE * 0] * 4 + [LABEL_IMAGE]))
    dataset = Dataset.load(tmp_path)
    assert [(sample.page, sample.image().max()) for sample in dataset] == [(i, i) for i in range(5)]
    assert [bool(len(sample.labels)) for sample in dataset] == [False] * 4 + [True]
    assert describe_instances(dataset[4:]) == EXPECTED_INSTANCES and not dataset.faults
    assert [len(part) for part in dataset.split(0.4)] == [3, 2]
    dataset = Dataset.load(tmp_path, page=4)
    assert describe_instances(dataset) == EXPECTED_INSTANCES and (dataset[0].image() == 4).all()


def test_split_keeps_pages_of_each_stack_together(write_file, tmp_path):
    for index in range(2):
        write_file(f"images/{index}.tif", np.stack([LABEL_IMAGE + index] * 5))
        write_file(f"masks/{index}.tif", np.stack([LABEL_IMAGE] * 5))
    _, val = Dataset.load(tmp_path).split(0.2)
    assert len(val) == 5 and len({sample.path for sample in val}) == 1


def test_load_rejects_label_stack_with_other_page_count(write_file, tmp_path):
    write_file("images/a.tif", np.stack([LABEL_IMAGE] * 6))
    write_file("masks/a.tif", np.stack([LABEL_IMAGE] * 5))
    with pytest.raises(DataError, match=r"a.tif has 5 pages, but its image .* has 6"):
        Dataset.load(tmp_path)
