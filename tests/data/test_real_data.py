"""Tests of the readers on public datasets and on real exports of annotation tools."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from keras_ese.data import Dataset
from keras_ese.shapes.masks import decode_rles


@pytest.mark.parametrize(
    ("name", "split", "image_count", "instance_count"),
    [
        ("nuclei", None, 447, 19_372),
        ("nuclei/test", None, 50, 2460),
        ("people", "test", 209, 209),
        ("carparts", None, 400, 3073),
        ("coco", "val", 206, 1786),
        ("exports/cvat_coco", None, 6, 29),
        ("exports/yolo", "val", 4, 17),
        ("exports/via", None, 4, 8),
        ("exports/labelme/tutorial", None, 1, 4),
        ("exports/labelme/primitives", None, 1, 5),
    ],
)
def test_load_real_dataset_has_expected_counts(data_root, name, split, image_count, instance_count):
    dataset = Dataset.load(data_root / name, split)
    assert (len(dataset), sum(len(sample.labels) for sample in dataset)) == (
        image_count,
        instance_count,
    )
    assert dataset[-1].image().shape[:2] == (dataset[-1].height, dataset[-1].width)


@pytest.mark.parametrize(
    "name",
    [
        "coco/annotations/instances_val2017.json",
        "carparts/test/annotations.json",
        "exports/cvat_coco/annotations/instances_default.json",
    ],
)
def test_load_coco_matches_pycocotools(data_root, name):
    coco, dataset = COCO(data_root / name), Dataset.load(data_root / name)
    for sample in dataset:
        annotations = coco.imgToAnns[sample.image_id]
        assert sample.rles() == [coco.annToRLE(annotation) for annotation in annotations]
        assert sample.crowd.tolist() == [bool(annotation["iscrowd"]) for annotation in annotations]
        categories = [dataset.category_ids[label] for label in sample.labels]
        assert categories == [annotation["category_id"] for annotation in annotations]


def test_load_label_images_matches_source_masks(data_root):
    for sample in Dataset.load(data_root / "nuclei", "test")[::5]:
        ids = tifffile.imread(sample.path.parents[1] / "masks" / sample.path.name)
        assert np.array_equal(decode_rles(sample.rles()), ids == np.unique(ids)[1:, None, None])


def test_load_labelme_matches_its_coco_and_voc_exports(data_root):
    root = data_root / "exports/labelme"
    source = Dataset.load(root / "data_annotated")
    # LabelMe's VOC masks include the boundary pixels, and later instances overwrite earlier ones.
    for name, min_iou in [("data_dataset_coco", 0.999), ("data_dataset_voc", 0.93)]:
        export = Dataset.load(root / name)
        for source_sample, exported_sample in zip(
            source, sorted(export, key=lambda sample: sample.path), strict=True
        ):
            # The exports omit the `__ignore__` shapes.
            rows = np.flatnonzero(source_sample.labels >= 0)
            ious = coco_mask.iou(
                source_sample.rles(), exported_sample.rles(), [0] * len(exported_sample.labels)
            )[rows]
            assert sorted(ious.argmax(axis=1)) == list(range(len(exported_sample.labels)))
            assert ious.max(axis=1).min() > min_iou
            names = [
                export.class_names[label] for label in exported_sample.labels[ious.argmax(axis=1)]
            ]
            assert names == [source.class_names[label] for label in source_sample.labels[rows]]


def test_load_voc_matches_source_masks(data_root):
    root = data_root / "exports/labelme/data_dataset_voc"
    for sample in Dataset.load(root):
        ids = np.asarray(Image.open(root / "SegmentationObject" / f"{sample.path.stem}.png"))
        expected_ids = np.setdiff1d(ids, [0, 255])[:, None, None]
        assert np.array_equal(decode_rles(sample.rles()), ids == expected_ids)


def test_load_yolo_matches_source_coco_annotations(data_root):
    coco_sample_by_id = {sample.image_id: sample for sample in Dataset.load(data_root / "coco")}
    common_samples = [
        sample
        for sample in Dataset.load(data_root / "exports/yolo")
        if int(sample.path.stem) in coco_sample_by_id
    ]
    assert common_samples
    for sample in common_samples:
        coco_sample = coco_sample_by_id[int(sample.path.stem)]
        ious = coco_mask.iou(sample.rles(), coco_sample.rles(), [0] * len(coco_sample.labels))
        assert ious.max(axis=1).min() > 0.97
        assert np.array_equal(sample.labels, coco_sample.labels[ious.argmax(axis=1)])


def test_load_via_matches_pycocotools(data_root):
    images = json.loads((data_root / "exports/via/via_region_data.json").read_text()).values()
    for sample, image in zip(Dataset.load(data_root / "exports/via"), images, strict=True):
        shapes = [region["shape_attributes"] for region in image["regions"].values()]
        rings = [
            np.ravel([shape["all_points_x"], shape["all_points_y"]], "F").tolist()
            for shape in shapes
        ]
        assert sample.rles() == coco_mask.frPyObjects(rings, sample.height, sample.width)
