import numpy as np
import pytest

from keras_ese.data import Dataset
from keras_ese.evaluation.average_precision import compute_precisions
from keras_ese.evaluation.matching import IouMatrix, Masks
from keras_ese.shapes.masks import decode_rles, rasterize_polygons

OBJECT = [[2, 2], [10, 2], [10, 10], [2, 10]]
LOWER_HALF = [[0, 15], [40, 15], [40, 30], [0, 30]]
IDS = np.zeros((30, 40), np.int16)
IDS[2:10, 2:10], IDS[15:] = 1, -1


def make_labelme(label):
    shapes = [{"label": "leaf", "points": OBJECT}, {"label": label, "points": LOWER_HALF}]
    return {"a.json": {"shapes": shapes, "imagePath": "images/a.png"}}


def make_coco(category_id):
    annotations = [
        {"image_id": 1, "category_id": id_, "segmentation": [points]}
        for id_, points in [(1, OBJECT), (category_id, LOWER_HALF)]
    ]
    categories = [{"id": 1, "name": "leaf"}, {"id": 2, "name": "ignored regions"}]
    images = [{"id": 1, "file_name": "a.png"}]
    return {"a.json": {"images": images, "annotations": annotations, "categories": categories}}


@pytest.mark.parametrize(
    "files",
    [
        make_labelme("__ignore__"),
        make_labelme(-1),
        make_coco(-1),
        make_coco(2),
        {"masks/a.tif": IDS},
        {"masks/a.png": IDS > 0, "ignore_masks/a.png": IDS < 0},
        {"masks/a_mask.png": IDS > 0, "masks/a_ignore_mask.png": IDS < 0},
        {"labels/a.txt": "0 .05 .0667 .25 .0667 .25 .3333 .05 .3333\n-1 0 .5 1 .5 1 1 0 1"},
    ],
)
def test_load_ignore_region_gives_crowd_region_without_class(write_file, tmp_path, files):
    write_file("images/a.png")
    for name, content in files.items():
        write_file(name, content)
    dataset = Dataset.load(tmp_path)
    (sample,) = dataset
    areas = decode_rles(sample.rles()).sum(axis=(1, 2))
    rows = sorted(zip(sample.labels, sample.crowd, areas, strict=True))
    assert rows == [(-1, True, 600), (0, False, 64)]
    assert len(dataset.class_names) == 1 and not dataset.faults


def test_pieces_of_ignore_region_exclude_labeled_windows():
    ids = np.full((30, 40), -1)
    ids[3:12, 3:12], ids[15:25, 8:30], ids[5:9, 5:9], ids[18:20, 20:22] = 0, 0, 1, -1
    (sample,) = Dataset.from_arrays([np.zeros((30, 40), np.uint8)], [ids])
    covered = decode_rles(rasterize_polygons(sample.pieces()[1], 30, 40)).any(axis=0)
    assert sample.labels.tolist() == [0, -1] and (covered == (ids < 0)).all()


@pytest.mark.parametrize(("region_label", "expected_precision"), [(-1, 1), (0, 0.5)])
def test_score_prediction_in_ignore_region_is_ignored_for_any_class(
    region_label, expected_precision
):
    polygons = np.array([OBJECT, LOWER_HALF, np.add(OBJECT, 18)], float)
    target, region, extra = rasterize_polygons(polygons, 30, 40)
    truth = Masks([target, region], np.array([1, region_label]), np.arange(2) > 0, np.ones(2))
    predictions = Masks([extra, target], np.ones(2, int), np.zeros(2, bool), np.array([0.9, 0.8]))
    assert compute_precisions([predictions], [truth], 2).mean() == pytest.approx(expected_precision)
    match_count, total_count = IouMatrix.from_masks(predictions, truth).count_matches(0, 0.5)
    assert match_count / total_count == expected_precision
