import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from keras_ese.data import Dataset, builder
from keras_ese.errors import DataError

SQUARE = [5, 5, 15, 5, 15, 15, 5, 15]
EXPECTED_LEAF = ("leaf", 5, 5, 15, 15, 100)


def make_coco(names=("a.png",), segmentations=([SQUARE],), **annotation_fields):
    return {
        "images": [
            {"id": id_, "file_name": name, "height": 30, "width": 40}
            for id_, name in enumerate(names)
        ],
        "annotations": [
            {"id": 0, "image_id": 0, "category_id": 7, "segmentation": segmentation}
            | {"bbox": [0, 0, 1, 1], **annotation_fields}
            for segmentation in segmentations
        ],
        "categories": [{"id": 7, "name": "leaf"}],
    }


@pytest.mark.parametrize(
    ("label_path", "name", "image_path"),
    [
        ("annotations/instances_default.json", "a.png", "images/default/a.png"),
        ("train/_annotations.coco.json", "a.png", "train/a.png"),
        ("result.json", "images\\cb06-a.png", "images/cb06-a.png"),
        ("result.json", "..\\..\\label-studio\\media\\upload\\4\\a.png", "images/a.png"),
        ("result.json", "/data/local-files/?d=my%20photos/a%20b.png", "images/a b.png"),
        ("annotations.json", "C:\\Users\\x\\A.PNG", "JPEGImages/a.png"),
        ("annotations.json", "caf\u00e9.png", "images/cafe\u0301.png"),
        ("annotations.json", "batch_1/a.png", "batch_1/a.png"),
    ],
)
def test_load_tool_specific_image_name_resolves_to_file(
    write_file, tmp_path, describe_instances, label_path, name, image_path
):
    path, expected_path = write_file(label_path, make_coco([name])), write_file(image_path)
    write_file("masks/a.png")
    for dataset_path in (tmp_path, path):
        dataset = Dataset.load(dataset_path)
        assert (
            dataset[0].path == expected_path
            and describe_instances(dataset) == [EXPECTED_LEAF]
            and not dataset.faults
        )
        assert dataset.category_ids == (7,) and dataset[0].image_id == 0


def test_load_lvis_url_resolves_to_image_of_other_split(write_file, tmp_path):
    content = make_coco()
    content["images"][0] |= {"file_name": None, "coco_url": "http://example.org/train2017/a.png"}
    write_file("lvis_v1_val.json", content)
    write_file("lvis_v1_train.json", make_coco(["b.png"]))
    expected_path = write_file("train2017/a.png")
    write_file("val2017/a.png")
    assert Dataset.load(tmp_path, "validation")[0].path == expected_path


def test_load_missing_image_ignores_other_files_with_same_name(write_file, tmp_path):
    write_file("train/annotations.json", make_coco(["one/a.png", "two/a.png", "b.png"]))
    write_file("test/annotations.json", make_coco(["b.png"]))
    write_file("test/b.png")
    expected_path = write_file("train/images/one/a.png")
    dataset = Dataset.load(tmp_path)
    assert [sample.path for sample in dataset] == [expected_path]
    assert [fault.kind for fault in dataset.faults] == ["missing image"] * 2
    assert len(Dataset.load(tmp_path, keep_missing=True)) == 3


def test_load_with_several_splits_reads_only_requested_split(write_file, tmp_path):
    for split, count in [("train2017", 1), ("val2017", 2)]:
        write_file(
            f"annotations/instances_{split}.json", make_coco([f"{split}.png"], [[SQUARE]] * count)
        )
        write_file(f"annotations/person_keypoints_{split}.json", make_coco([f"{split}.png"]))
    assert Dataset.splits(tmp_path) == ("train", "val")
    assert [len(Dataset.load(tmp_path, split)[0].labels) for split in (None, "valid")] == [1, 2]
    with pytest.raises(DataError, match=r"no labels in a 'test' split.*splits are: train, val"):
        Dataset.load(tmp_path, "test")


def test_load_single_split_is_default_unless_train_is_unlabeled(write_file, tmp_path):
    write_file("test/annotations.json", make_coco())
    assert Dataset.load(tmp_path).split_name == "test" and Dataset.splits(tmp_path) == ()
    write_file("train/annotations.json", "")
    with pytest.raises(DataError, match="no labels in a 'train' split"):
        Dataset.load(tmp_path)


def test_load_several_files_merges_classes_by_name(write_file, tmp_path, describe_instances):
    second_content = make_coco() | {
        "categories": [{"id": 7, "name": "stem"}, {"id": 1, "name": "leaf"}]
    }
    write_file("one/labels.json", make_coco())
    write_file("two/labels.json", second_content)
    write_file("one/a.png")
    write_file("two/a.png")
    dataset = Dataset.load(tmp_path)
    assert [describe_instances(dataset, index)[0][0] for index in (0, 1)] == ["leaf", "stem"]
    assert len({sample.image_id for sample in dataset}) == len(set(dataset.category_ids)) == 2
    write_file("one/again.json", make_coco())
    with pytest.raises(DataError, match="both label"):
        Dataset.load(tmp_path)


def test_load_duplicate_category_names_drops_unused_and_renames_used(write_file):
    content = make_coco(segmentations=[[SQUARE]] * 2)
    content["annotations"][1]["category_id"] = 9
    content["categories"] = [
        {"id": 0, "name": "plants", "supercategory": "none"},
        {"id": 1, "name": "leaf"},
        {"id": 2, "name": "stem", "supercategory": "plants"},
        {"id": 7, "name": "leaf"},
        {"id": 9, "name": "leaf"},
    ]
    dataset = Dataset.load(write_file("a.json", content))
    assert dataset.class_names == ("stem", "leaf", "leaf (9)")
    assert dataset.category_ids == (2, 7, 9) and dataset[0].labels.tolist() == [1, 2]


def test_load_each_segmentation_encoding_gives_same_mask(write_file, describe_instances):
    mask = np.zeros((30, 40), np.uint8, order="F")
    mask[5:15, 5:15] = 1
    pairs, runs = np.reshape(SQUARE, (-1, 2)).tolist(), [155, *[10, 20] * 9, 10]
    segmentations = [SQUARE, pairs, [pairs], [list(map(str, SQUARE))], [SQUARE + SQUARE[:2]]]
    for counts in (coco_mask.encode(mask)["counts"].decode(), runs, [*runs, 1200 - sum(runs)]):
        segmentations.append({"size": [30, 40], "counts": counts})
    assert describe_instances(
        Dataset.load(write_file("a.json", make_coco(segmentations=segmentations)))
    ) == [EXPECTED_LEAF] * len(segmentations)


def test_load_iscrowd_marks_crowd_except_for_cvat_masks(write_file):
    mask = [{"size": [30, 40], "counts": [100, 20, 1080]}]
    brush_mask = make_coco(segmentations=mask, iscrowd=1, attributes={"occluded": False})
    assert not Dataset.load(write_file("a.json", brush_mask))[0].crowd[0]
    dataset = Dataset.load(write_file("a.json", make_coco(segmentations=mask, iscrowd=1)))
    assert dataset[0].crowd[0] and dataset.outlines() == []


@pytest.mark.parametrize(
    ("segmentation", "kind"),
    [
        ([[1, 2, 3, 4]], "polygon of under 3 points"),
        ([[*SQUARE, 3]], "polygon with an odd number"),
        ([[1, 1, 5, 5, 9, 9]], "polygon with no area"),
        ([[50, 5, 60, 5, 60, 15]], "polygon outside"),
        ([[5, 5, 1e12, 5, 9, 9]], "polygon that reaches far"),
        ([[5, 5, float("nan"), 5, 9, 9]], "polygon with a coordinate that is not"),
        ([[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]], "polygon within the first pixel"),
        ([[0, 0, 399, 0, 0, 399] * 10_000], "polygon over"),
        ([], "box with no outline"),
        (None, "box with no outline"),
        ({"size": [30, 40], "counts": [1200]}, "empty mask"),
        ({"size": [3, 4], "counts": [2, 10]}, "mask of another size"),
    ],
)
def test_load_invalid_segmentation_records_fault(
    write_file, describe_instances, caplog, segmentation, kind
):
    write_file("a.png")
    dataset = Dataset.load(
        write_file("a.json", make_coco(segmentations=[segmentation, [SQUARE]], id=812))
    )
    assert describe_instances(dataset) == [EXPECTED_LEAF]
    (fault,) = dataset.faults
    assert fault.kind.startswith(kind) and "annotation 812" in fault.detail and kind in caplog.text


def test_load_only_boxes_raises(write_file):
    with pytest.raises(DataError, match="box with no outline"):
        Dataset.load(write_file("a.json", make_coco(segmentations=[[]])))


def test_load_image_size_mismatch_skips_image_or_raises_on_decode(write_file, monkeypatch):
    path = write_file("a.json", make_coco(["a.png", "b.jpg"]))
    write_file("a.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("L", (40, 30)).save(path.with_name("b.jpg"), exif=exif)
    dataset = Dataset.load(path)
    assert len(dataset) == 1 and "EXIF" in dataset.faults[0].detail
    monkeypatch.setattr(builder, "_MAX_HEADER_CHECKS", 0)
    with pytest.raises(DataError, match=r"b\.jpg: the labels are for 40 x 30"):
        Dataset.load(path)[1].image()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"id": 1,', '"id": 0,', "both have the image id 0"),
        ('"height": 30', '"height": 3000000000', "pixels"),
        ('"height": 30', '"height": []', r"images\[0\].height"),
        ('"leaf"}]}', '"le', "line 1 column"),
        (str([SQUARE]), '{"size": [30, 40], "counts": "9z"}', "annotation 0.*runs"),
        (str([SQUARE]), '{"size": [30, 40], "counts": [9, 9999]}', "annotation 0.*runs"),
        (str([SQUARE]), "[" * 100_000 + "]" * 100_000, "nested too deeply"),
        (str([SQUARE]), str([[1] * 2_000_002]), "the limit is 1,000,000"),
    ],
    ids=range(8),
)
def test_load_malformed_file_raises_with_filename(write_file, old, new, message):
    path = write_file("bad.json", json.dumps(make_coco(["a.png", "b.png"])).replace(old, new, 1))
    with pytest.raises(DataError, match=rf"bad\.json.*{message}"):
        Dataset.load(path.parent)


coordinate_strategy = st.lists(
    st.integers(-50, 450).map(lambda value: value / 10), min_size=6, max_size=16
)
ring_strategy = coordinate_strategy.map(lambda values: values[: len(values) // 2 * 2])


@given(st.lists(st.lists(ring_strategy, min_size=1, max_size=3), max_size=4))
def test_load_random_polygons_matches_pycocotools(segmentations):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "a.json")
        path.write_text(json.dumps(make_coco(segmentations=[[SQUARE], *segmentations])))
        sample = Dataset.load(path)[0]
    expected = [coco_mask.merge(coco_mask.frPyObjects(rings, 30, 40)) for rings in segmentations]
    actual = [rle for rle in sample.rles()[1:] if coco_mask.area(rle) > 3]
    expected = [rle for rle in expected if coco_mask.area(rle) > 3]
    assert actual == expected and all(sample.pieces())
