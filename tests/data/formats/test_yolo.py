import pytest

from keras_ese.data import Dataset
from keras_ese.errors import DataError

EXPECTED_LEAF = ("leaf", 4, 6, 20, 15, 144)
YOLO_POLYGON = "0.1 0.2 0.5 0.2 0.5 0.5 0.1 0.5"


@pytest.mark.parametrize(
    ("config", "image_template", "label_template"),
    [
        ("train: images/train\nval: images/val", "images/{}", "labels/{}"),
        (
            "train: ../train/images\nval: ../val/images\ntest: ../test/images",
            "{}/images",
            "{}/labels",
        ),
        ("path: D:\\x\ntrain: D:\\x\\images\\train\nval: [images\\val]", "images/{}", "labels/{}"),
        ("train: train.txt\nval: val.txt", "images/{}_half", "labels/{}_half"),
        ("train: missing\nval: missing", "{}", "{}"),
    ],
)
def test_load_yolo_layout_reads_splits_and_class_names(
    write_file, tmp_path, describe_instances, config, image_template, label_template
):
    path = write_file("data.yaml", f"{config}\nnames: [no, leaf, 007]")
    for split, index in [("train", 1), ("val", 0)]:
        write_file(f"{image_template.format(split)}/a.b.png")
        write_file(f"{image_template.format(split)}/empty.png")
        write_file(
            f"{label_template.format(split)}/a.b.txt",
            f"{index} {YOLO_POLYGON}\n1 0.5 0.5 0.1 0.1\n3 {YOLO_POLYGON}",
        )
        write_file(
            f"{split}.txt",
            "".join(
                f"data/{image_template.format(split)}/{stem}.png\n" for stem in ("a.b", "empty")
            ),
        )
    for dataset_path in (tmp_path, path):
        dataset = Dataset.load(dataset_path)
        assert dataset.class_names == ("no", "leaf", "007") and dataset.category_ids == (0, 1, 2)
        assert [describe_instances(dataset, index) for index in range(len(dataset))] == [
            [EXPECTED_LEAF],
            [],
        ]
        assert len(dataset.faults) == 3 and Dataset.splits(dataset_path) == ("train", "val")
        assert describe_instances(Dataset.load(dataset_path, "val"))[0][0] == "no"


def test_splits_yolo_val_equal_to_train_returns_no_splits(write_file, tmp_path):
    write_file("data.yaml", "train: images\nval: images\nnames: {0: leaf}")
    write_file("images/a.png")
    write_file("labels/a.txt", f"0 {YOLO_POLYGON}")
    assert Dataset.splits(tmp_path) == ()


def test_load_yolo_without_images_or_names_uses_defaults(write_file, tmp_path):
    write_file("labels/a.txt", f"2 {YOLO_POLYGON}")
    write_file("README.txt", "Exported on 1 2 2024")
    dataset = Dataset.load(tmp_path)
    assert dataset.class_names == ("class_2",) and dataset.faults[0].kind == "missing image"
    write_file("labels/a.txt", f"2 {YOLO_POLYGON}\n2 0,1 0,2 0,5 0,2 0,5 0,5")
    with pytest.raises(DataError, match=r"a\.txt, line 2.*0,1"):
        Dataset.load(tmp_path)
