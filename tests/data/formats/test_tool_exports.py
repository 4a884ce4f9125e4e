"""Small exports of annotation tools, each of which labels the same rectangle."""

from dataclasses import replace

import numpy as np
import pytest
import roifile

from keras_ese.data import Dataset
from keras_ese.errors import DataError
from keras_ese.imaging.video import write_video
from keras_ese.results.writers import encode_geojson, encode_imagej

CORNERS = [[4, 6], [20, 6], [20, 15], [4, 15]]
HOLE = [[8, 8], [12, 8], [12, 12], [8, 12]]
LEAF = ("leaf", 4, 6, 20, 15, 144)
LEAF_WITH_HOLE = ("leaf", 4, 6, 20, 15, 128)
OBJECT = ("object", *LEAF[1:])
YOLO_POLYGON = "0.1 0.2 0.5 0.2 0.5 0.5 0.1 0.5"
MASK = np.zeros((30, 40), np.uint8)
MASK[6:15, 4:20] = 1
RLE = {"size": [30, 40], "counts": [126, *[9, 21] * 15, 9]}


def make_coco(names=("a.png",), supercategory=None, **fields):
    return {
        "images": [{"id": id_, "file_name": name} for id_, name in enumerate(names)],
        "categories": [{"id": 1, "name": "leaf", "supercategory": supercategory}],
        "annotations": [
            {"image_id": id_, "category_id": 1, "segmentation": [CORNERS]} | fields
            for id_ in range(len(names))
        ],
    }


def make_cvat_polygon(points, attributes):
    return f'<polygon points="{";".join(f"{x},{y}" for x, y in points)}" {attributes}/>'


def make_label_studio(result_type, **value):
    result = {"type": result_type, "value": value | {result_type: ["leaf"]}}
    annotations = [{"result": [result]}, {"result": [], "was_cancelled": True}]
    return [{"data": {"image": "/data/upload/1/0a1b2c3d-a.png"}, "annotations": annotations}]


def make_labelme(*labels):
    shapes = [{"label": label, "points": CORNERS} for label in labels]
    return {"shapes": shapes, "imagePath": "a.png"}


def make_yolo(row):
    return {"labels/a.txt": row, "classes.txt": "leaf"}


CVAT_CUTOUT = f"""<annotations><meta><task><labels><label><name>background</name></label>
<label><name>blurry</name><type>tag</type></label><label><name>tip</name><parent>x</parent></label>
</labels></task></meta><image name="a.png" width="40" height="30">
{make_cvat_polygon(CORNERS, 'label="background" z_order="-1"')}
{make_cvat_polygon(HOLE, 'label="background" z_order="1"')}
{make_cvat_polygon(CORNERS, 'label="leaf"')}</image></annotations>"""
ISAT = {
    "info": {"description": "ISAT", "name": "a.png"},
    "objects": [
        {"category": "leaf", "group": 1, "segmentation": CORNERS, "layer": 1},
        {"category": "leaf", "group": 1, "segmentation": HOLE, "layer": 2},
        {"category": "__background__", "group": 0, "segmentation": HOLE, "layer": 3},
    ],
}
GEOJSON_FEATURE = {
    "type": "Feature",
    "geometry": {"type": "MultiPolygon", "coordinates": [[CORNERS, HOLE]]},
    "properties": {"classification": {"name": "leaf"}},
}
SEGMENTS = [{"id": 258, "category_id": 1}, {"id": 7, "category_id": 2}]
PANOPTIC_FILES = {
    "panoptic.json": make_coco(file_name="a.png", segments_info=SEGMENTS)
    | {"categories": [{"id": 1, "name": "leaf"}, {"id": 2, "name": "sky", "isthing": 0}]},
    "panoptic/a.png": np.uint8([[7, 0, 0], [2, 1, 0]])[MASK],
}
READABLE_EXPORTS = [
    ({"a.json": make_coco() | {"annotations": {"9": make_coco()["annotations"][0]}}}, LEAF),
    ({"a.json": make_coco(supercategory="common-objects", segmentation=RLE, iscrowd=1)}, LEAF),
    (PANOPTIC_FILES, LEAF),
    ({"a.xml": CVAT_CUTOUT}, LEAF_WITH_HOLE),
    ({"a.json": ISAT}, LEAF_WITH_HOLE),
    ({"a.png.geojson": [GEOJSON_FEATURE]}, LEAF_WITH_HOLE),
    (
        {
            "b.json": make_label_studio(
                "polygonlabels", points=(np.divide(CORNERS, (0.4, 0.3)).tolist())
            )
        },
        LEAF,
    ),
    (make_yolo(f"0 {YOLO_POLYGON} 0.93"), LEAF),
    (make_yolo(f"0 {YOLO_POLYGON} 0.93 7"), LEAF),
    (make_yolo(f"0 0.3 0.35 0.4 0.3 {YOLO_POLYGON}"), LEAF),
    (make_yolo(f"0.000e+00 {YOLO_POLYGON}"), LEAF),
    (
        {
            "t/gtFine/a_gtFine_instanceIds.png": np.uint16([7, 26001])[MASK],
            "t/a_leftImg8bit.png": None,
        },
        ("26 (car)", *LEAF[1:]),
    ),
    (
        {"01/t007.tif": None, "01_GT/SEG/man_seg007.tif": MASK, "01_GT/TRA/man_track007.tif": MASK},
        OBJECT,
    ),
    (
        {
            "JPEGImages/plate1/a.png": None,
            "JPEGImages/plate2/a.png": MASK[1:],
            "SegmentationObject/plate1/a.png": MASK,
            "SegmentationClass/plate1/a.png": MASK * np.uint8(8),
        },
        ("cat", *LEAF[1:]),
    ),
]


@pytest.fixture
def load_files(write_file, tmp_path):
    def load_files(files, path=""):
        for name, content in ({"images/a.png": None} | files).items():
            write_file(name, content)
        return Dataset.load(tmp_path / path)

    return load_files


@pytest.mark.parametrize(("files", "expected_instance"), READABLE_EXPORTS)
def test_load_export_gives_expected_instance(
    load_files, describe_instances, files, expected_instance
):
    dataset = load_files(files)
    assert len(dataset) == 1 and not dataset.faults and not dataset[0].crowd.any()
    assert describe_instances(dataset) == [expected_instance]
    assert dataset.format == "voc" or dataset.class_names == expected_instance[:1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a_seg.npy": ""}, "Cellpose"),
        ({"masks/task-1-annotation-1-by-1-tag-leaf-0.png": MASK}, "Label Studio brush"),
        ({"b.json": make_label_studio("brushlabels", rle=[0])}, "Label Studio brush"),
        ({"01/t000.tif": None, "01_GT/TRA/man_track000.tif": MASK}, "tracking markers"),
        (
            make_yolo(f"0 {YOLO_POLYGON}") | {"labels/a.yaml": "kpt_shape: [2, 2]\nnames: [a]"},
            "pose",
        ),
        (make_yolo("0 .5 .5 .2 .2 .45 .45 2 .55 .5 1"), "pose"),
        (make_yolo("0 .5 .5 .2 .2 .45 .45 .55 .5 0 0\n" * 3), "pose"),
    ],
)
def test_load_unsupported_export_names_cause(load_files, files, message):
    with pytest.raises(DataError, match=message):
        load_files(files)


@pytest.mark.parametrize("name", ["a.geojson", "a.zip", "a_rois.zip", "RoiSet.zip"])
def test_load_prediction_output_round_trips(write_file, tmp_path, describe_instances, name):
    write_file("a.tif")
    polygons = np.array([CORNERS], float)
    if name.endswith(".zip"):
        content = encode_imagej(polygons, ["leaf"])
    else:
        content = encode_geojson(polygons, ["leaf"], np.zeros(1), np.ones(1), (30, 40))
    (tmp_path / name).write_bytes(content)
    assert describe_instances(Dataset.load(tmp_path)) == [LEAF]


def test_load_imagej_roi_types_gives_their_areas(write_file, tmp_path, describe_instances):
    write_file("a.tif")
    box = {"left": 4, "top": 6, "right": 20, "bottom": 15}
    rois = [
        roifile.ImagejRoi(roitype=roifile.ROI_TYPE[name], name=name, **box)
        for name in ("RECT", "OVAL", "LINE")
    ]
    # Java path segments: 0 moves to a point, 1 draws a line to it, and 4 closes the path.
    rings = [np.column_stack([[0, 1, 1, 1], ring]).ravel() for ring in (CORNERS, HOLE)]
    path = np.float32([*rings[0], 4, *rings[1], 4])
    rois.append(replace(rois[0], name="ring", multi_coordinates=path, shape_roi_size=len(path)))
    roifile.roiwrite(tmp_path / "a.zip", rois)
    areas = [row[-1] for row in describe_instances(Dataset.load(tmp_path))]
    assert areas == [144, pytest.approx(np.pi * 8 * 4.5, rel=0.05), 128]


@pytest.mark.parametrize(
    ("labels", "expected_classes", "expected_count"),
    [
        (["cow-1", "cow-2", "cow-2"], ("cow",), 2),
        (["cow-2", "cow-3", "cow-4", " cow-5 "], ("cow",), 4),
        (["caf\u00e9", "cafe\u0301"], ("caf\u00e9",), 2),
        (["tooth-11", "tooth-12"], ("tooth-11", "tooth-12"), 2),
        (["grade-1", "grade-2"] * 2, ("grade-1", "grade-2"), 4),
    ],
)
def test_load_labelme_merges_only_instance_numbers(
    load_files, labels, expected_classes, expected_count
):
    dataset = load_files({"labelme/a.json": make_labelme(*labels)}, "labelme")
    assert (dataset.class_names, len(dataset[0].labels)) == (expected_classes, expected_count)
    assert dataset[0].path.is_file()


def test_load_image_listed_twice_merges_distinct_objects(load_files, describe_instances):
    content = make_coco(["a.png", "a.png"])
    content["annotations"].append({"image_id": 1, "category_id": 1, "segmentation": [HOLE]})
    dataset = load_files({"a.json": content})
    assert len(dataset) == 1 and describe_instances(dataset) == [LEAF, ("leaf", 8, 8, 12, 12, 16)]
    assert [fault.kind for fault in dataset.faults] == ["image listed twice"]


def test_split_keeps_samples_of_one_file_together(load_files):
    dataset = load_files({"images/b.png": None, "a.json": make_coco(["a.png", "b.png"])})
    dataset[1].path.write_bytes(b"other content")
    dataset = replace(dataset, samples=[*dataset, *map(replace, dataset)])
    for seed in range(8):
        train, val = dataset.split(0.5, seed)
        assert not {sample.path for sample in train} & {sample.path for sample in val}


def test_load_val_omits_image_that_train_lists(load_files, tmp_path):
    files = {"train.json": make_coco(), "val.json": make_coco(["a.png", "b.png"])}
    train = load_files(files | {"images/b.png": None})
    val = Dataset.load(tmp_path, "val")
    assert [sample.path.name for sample in (*train, *val)] == ["a.png", "b.png"]
    assert [fault.kind for fault in (*train.faults, *val.faults)] == ["image in two splits"] * 2


def make_cvat_track(frame_index, attributes=""):
    polygon = make_cvat_polygon(CORNERS, f'frame="{frame_index}"')
    return f'<track label="leaf" {attributes}>{polygon}</track>'


def test_load_cvat_project_uses_size_of_each_task(load_files):
    tasks = "".join(
        f"<task><id>{id_}</id><original_size><width>40</width><height>{height}</height>"
        "</original_size></task>"
        for id_, height in [(1, 30), (2, 20)]
    )
    tracks = make_cvat_track(0, 'task_id="1"') + make_cvat_track(1, 'task_id="2"')
    xml = (
        f"<annotations><meta><project><tasks>{tasks}</tasks></project></meta>{tracks}</annotations>"
    )
    dataset = load_files({"a.xml": xml, "frame_000000.png": MASK, "frame_000001.png": MASK[:20]})
    assert [sample.height for sample in dataset] == [30, 20] and not dataset.faults


def test_load_cvat_video_without_images_reads_frames(load_files, tmp_path):
    frames = [np.full((32, 48, 3), (red, 0, 0), np.uint8) for red in (0, 100, 200)]
    write_video(tmp_path / "clip.mp4", frames, 5)
    meta = "<meta><task><source>clip.mp4</source></task></meta>"
    (sample,) = load_files({"a.xml": f"<annotations>{meta}{make_cvat_track(1)}</annotations>"})
    assert sample.image().mean(axis=(0, 1)) == pytest.approx([100, 0, 0], abs=10)
