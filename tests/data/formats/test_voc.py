import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from keras_ese.data import Dataset
from keras_ese.errors import DataError

EXPECTED_LEAF = ("leaf", 4, 6, 20, 15, 144)


def make_voc_maps():
    ids = np.zeros((30, 40), np.uint8)
    ids[5:16, 3:21], ids[6:15, 4:20], ids[20:22, 20:22] = 255, 1, 2
    return ids, np.select([ids == 1, ids == 2], [15, 3], ids.astype(int)).astype(np.uint8)


def test_load_voc_with_void_border_and_split_lists_reads_train_instances(
    write_file, tmp_path, describe_instances
):
    for name in "abc":
        write_file(f"VOC2012/JPEGImages/{name}.jpg")
        for kind, values in zip(("Object", "Class"), make_voc_maps(), strict=True):
            image = Image.fromarray(values)
            image.putpalette(np.random.default_rng(0).bytes(768))
            write_file(f"VOC2012/Segmentation{kind}/{name}.png", image)
    for split, names in [("train", "a\nb\n"), ("val", "c"), ("trainval", "a\nb\nc")]:
        write_file(f"VOC2012/ImageSets/Segmentation/{split}.txt", names)
    dataset = Dataset.load(tmp_path)
    assert describe_instances(dataset) == [
        ("person", *EXPECTED_LEAF[1:]),
        ("bird", 20, 20, 22, 22, 4),
    ]
    assert (len(dataset), Dataset.splits(tmp_path)) == (2, ("train", "val"))
    assert dataset.category_ids[dataset[0].labels[0]] == 15


def test_load_voc_rgb_masks_uses_labelmap_colors(write_file, tmp_path, describe_instances):
    mask = (make_voc_maps()[0] == 1)[..., None]
    write_file("SegmentationClass/a.png", np.uint8(mask * [50, 183, 250]))
    write_file("JPEGImages/a.jpg")
    with pytest.raises(DataError, match="SegmentationObject is missing"):
        Dataset.load(tmp_path)
    write_file("SegmentationObject/a.png", np.uint8(mask * [128, 0, 0]))
    write_file(
        "labelmap.txt", "# label:color_rgb:parts:actions\nleaf:50,183,250::\nbackground:0,0,0::"
    )
    assert describe_instances(Dataset.load(tmp_path)) == [EXPECTED_LEAF]


def test_load_sbd_reads_valid_file_and_rejects_empty_file(write_file, tmp_path, describe_instances):
    write_file("dataset/img/a.jpg")
    write_file("dataset/train.txt", "a\n")
    write_file("dataset/inst/b.mat", "")
    write_file("dataset/val.txt", "b\n")
    ids = make_voc_maps()[0] % 255
    content = {"Segmentation": ids, "Boundaries": [], "Categories": np.array([[15.0], [3.0]])}
    savemat(tmp_path / "dataset/inst/a.mat", {"GTinst": content})
    assert describe_instances(Dataset.load(tmp_path)) == [
        ("person", *EXPECTED_LEAF[1:]),
        ("bird", 20, 20, 22, 22, 4),
    ]
    with pytest.raises(DataError, match=r"b\.mat"):
        Dataset.load(tmp_path, "val")
