import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from typer.testing import CliRunner

import keras_ese
from keras_ese.cli import app
from keras_ese.common.files import JOURNAL_FILENAME
from keras_ese.data import Dataset
from keras_ese.errors import ConfigError, DataError
from keras_ese.evaluation.evaluator import evaluate
from keras_ese.imaging.video import VideoReader
from keras_ese.results.writers import FORMAT_SUFFIXES
from retrieval import Filter, ShapeIndex
from tests.prediction_helpers import (
    BlobPredictor,
    draw_squares,
    read_columns,
    read_files,
    read_measurements,
    write_blob_image,
    write_moving_square_video,
    write_stack,
)

ALL_FORMAT_OPTIONS = [f"--format={name}" for name in FORMAT_SUFFIXES]


@pytest.fixture
def model(monkeypatch):
    """The predictor that `keras_ese.load` returns for any name."""
    predictor = BlobPredictor()
    monkeypatch.setitem(vars(keras_ese), "load", lambda name: predictor)
    return predictor


@pytest.fixture
def invoke_predict(model, tmp_path):
    """A function that runs the command with an output directory in `tmp_path`."""

    def invoke_predict(*arguments, output_name="out"):
        # The command hashes the model's file. Any existing file serves for that.
        arguments = [__file__, *arguments, "--out", tmp_path / output_name, "--json"]
        return CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)

    return invoke_predict


@pytest.fixture
def run_predict(invoke_predict):
    """A function that runs the command, checks its exit code and returns its report."""

    def run_predict(*arguments, exit_code=0, output_name="out"):
        result = invoke_predict(*arguments, output_name=output_name)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout or "null")

    return run_predict


def test_predict_writes_overlay_csv_and_coco_by_default(run_predict, tmp_path):
    path = write_blob_image(tmp_path / "in/é a.PNG")
    write_blob_image(tmp_path / "in/empty.png", 0)
    report = run_predict(tmp_path / "in", "--pixel-size", 0.5)
    assert (report["images"], report["instances"]) == (2, 2)
    assert sorted(map(str, read_files(tmp_path / "out"))) == [
        "coco/annotations.json",
        "coco/results.json",
        "images.csv",
        "measurements.csv",
        "overlays/empty.jpg",
        "overlays/é a.jpg",
    ]
    rows = [
        (row["source"], row["object"], row["class"], row["unit"])
        for row in read_measurements(tmp_path / "out")
    ]
    assert rows == [(str(path), "0", "no", "um"), (str(path), "1", "épi", "um")]


@pytest.mark.parametrize("subdirectory", ["coco", "labelme", "yolo", "label_images"])
def test_predict_outputs_load_as_dataset(run_predict, model, tmp_path, subdirectory):
    paths = [
        write_blob_image(tmp_path / "in" / name, blob_count)
        for blob_count, name in enumerate(["a.png", "images/a.png", "sub/a.png", "sub/z.tif"])
    ]
    run_predict(tmp_path / "in", *ALL_FORMAT_OPTIONS)
    if subdirectory == "label_images":
        shutil.copytree(tmp_path / "out" / subdirectory, tmp_path / "out" / "masks")
        subdirectory = "masks"
    dataset = Dataset.load(tmp_path / "out" / subdirectory)
    for path, sample in zip(paths, dataset, strict=True):
        instances = model.segment(path)
        assert len(sample.labels) == len(instances)
        if len(instances):
            ious = coco_mask.iou(instances.rles(), sample.rles(), [0] * len(instances))
            assert ious.diagonal().min() > 0.98
        if subdirectory != "masks":
            assert np.array_equal(sample.image()[..., 0], Image.open(path)) and not dataset.faults
            assert [dataset.class_names[label] for label in sample.labels] == instances.names


def write_coco_dataset(directory):
    """Write images of rectangles with inexact annotations, and return the annotation count."""
    rng, images, annotations = np.random.default_rng(0), [], []
    (directory / "images").mkdir(parents=True)
    for image_id in (40, 0, 7):
        pixels = np.zeros((60, 200), np.uint8)
        for x in range(5, 190, 24):
            width, height = rng.integers(8, 20, 2).tolist()
            pixels[9 : 9 + height, x : x + width] = rng.integers(10, 255)
            right, bottom = x + width + int(rng.integers(3)), 9 + height + int(rng.integers(4))
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": 17 if width > height else 3,
                    "segmentation": [[x, 9, right, 9, right, bottom, x, bottom]],
                    "iscrowd": 0,
                    "area": 99,
                }
            )
        images.append({"id": image_id, "file_name": f"x{image_id}.png", "height": 60, "width": 200})
        Image.fromarray(pixels).save(directory / f"images/x{image_id}.png")
    categories = [{"id": 3, "name": "no"}, {"id": 17, "name": "épi"}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "annotations.json").write_text(json.dumps(document))
    return len(annotations)


def test_predict_coco_results_score_same_in_pycocotools_as_evaluate(run_predict, model, tmp_path):
    annotation_count = write_coco_dataset(tmp_path / "set")
    annotation_path = tmp_path / "set/annotations.json"
    expected = evaluate(model, Dataset.load(annotation_path))["mask_ap"]
    assert 0.2 < expected < 0.9
    for index, path in enumerate([annotation_path, tmp_path / "set", tmp_path / "set/images"]):
        assert run_predict(path, output_name=str(index))["instances"] < annotation_count
        ground_truth = COCO(annotation_path)
        results = ground_truth.loadRes(f"{tmp_path}/{index}/coco/results.json")
        evaluation = COCOeval(ground_truth, results, "segm")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        assert evaluation.stats[0] == pytest.approx(expected, abs=1e-12)


def test_predict_after_interrupt_resumes_to_identical_files(run_predict, model, tmp_path):
    for index in range(5):
        write_blob_image(tmp_path / f"in/{index}.png", index)
    run_predict(tmp_path / "in", *ALL_FORMAT_OPTIONS, output_name="uninterrupted")
    model.call_count, model.interrupt_after = 0, 3
    run_predict(tmp_path / "in", *ALL_FORMAT_OPTIONS, exit_code=130)
    model.call_count, model.interrupt_after = 0, None
    report = run_predict(tmp_path / "in", *ALL_FORMAT_OPTIONS)
    assert (model.call_count, report["already_done"], report["instances"]) == (2, 3, 10)
    assert read_files(tmp_path / "out") == read_files(tmp_path / "uninterrupted")


def test_predict_after_input_output_or_option_change_recomputes(run_predict, tmp_path):
    first_path = write_blob_image(tmp_path / "in/a.png")
    write_blob_image(tmp_path / "in/b.png")
    run_predict(tmp_path / "in")
    write_blob_image(first_path, 3)
    assert run_predict(tmp_path / "in")["already_done"] == 1
    assert len(read_measurements(tmp_path / "out")) == 5
    (tmp_path / "out/overlays/b.jpg").unlink()
    assert run_predict(tmp_path / "in")["already_done"] == 1
    assert run_predict(tmp_path / "in", "--format=geojson")["already_done"] == 0
    assert run_predict(tmp_path / "in", "--min-score", 0.97)["already_done"] == 0
    assert len(read_measurements(tmp_path / "out")) == 2


def test_predict_with_unreadable_images_processes_remaining_images(run_predict, tmp_path):
    write_blob_image(tmp_path / "in/a.png")
    write_blob_image(tmp_path / "in/c.png")
    corrupt_path, stack_path = tmp_path / "in/b.jpg", tmp_path / "in/d.tif"
    corrupt_path.write_text("not an image")
    tifffile.imwrite(stack_path, np.zeros((5, 9, 9), np.uint8))
    report = run_predict(tmp_path / "in", exit_code=1)
    assert report["images"] == 3 and len(read_measurements(tmp_path / "out")) == 4
    assert list(report["failed"]) == [str(corrupt_path)]
    report = run_predict(tmp_path / "in", "--page", 5, exit_code=1)
    assert list(report["failed"]) == [str(corrupt_path), str(stack_path)]
    report = run_predict(tmp_path / "in", "--page", 2, exit_code=1)
    assert list(report["failed"]) == [str(corrupt_path)]


def test_predict_with_colliding_names_writes_distinct_files(run_predict, tmp_path):
    names = ["x/a.png", "x/a.tif", "x/A.png", "x/a_tif.png", "y/a.png", "z/a.png"]
    paths = [write_blob_image(tmp_path / name, 1) for name in names]
    options = ["--format=labelme", "--format=csv", "--format=coco"]
    run_predict(*paths[:4], *options)
    for path in paths[4:]:
        run_predict(path, *options)
    for subdirectory in ("labelme", "coco"):
        dataset = Dataset.load(tmp_path / "out" / subdirectory)
        assert sorted(sample.path.resolve() for sample in dataset) == sorted(paths)
    assert len(read_measurements(tmp_path / "out")) == 6


def test_predict_with_parent_paths_in_annotations_writes_only_output_directory(
    run_predict, tmp_path
):
    inner_path = write_blob_image(tmp_path / "a/b/set/in.png")
    outer_path = write_blob_image(tmp_path / "out.png")
    names = ["in.png", "../../../out.png", str(outer_path), "..\\..\\..\\out.png"]
    images = [{"id": image_id, "file_name": name} for image_id, name in enumerate(names)]
    annotation_path = inner_path.with_name("labels.json")
    annotation_path.write_text(json.dumps({"images": images}))
    original_files = read_files(tmp_path)
    assert run_predict(annotation_path, *ALL_FORMAT_OPTIONS, output_name="a/out")["images"] == 2
    other_files = {
        path: content
        for path, content in read_files(tmp_path).items()
        if not path.is_relative_to("a/out")
    }
    assert other_files == original_files


def test_predict_replaces_edited_and_foreign_files_only_with_overwrite(run_predict, tmp_path):
    path = write_blob_image(tmp_path / "in/a.png")
    run_predict(path, "--format=labelme")
    edited_path = tmp_path / "out/labelme/a.json"
    edited_path.write_text("corrected")
    (tmp_path / "out/measurements.csv").write_text("written by the user")
    report = run_predict(path, "--format=labelme", "--format=csv", "--min-score=0.1", exit_code=1)
    assert len(report["not_replaced"]) == 2 and edited_path.read_text() == "corrected"
    run_predict(path, "--format=labelme", "--format=csv", "--overwrite")
    shapes = json.loads(edited_path.read_text())["shapes"]
    assert len(read_measurements(tmp_path / "out")) == len(shapes) == 2


@pytest.mark.parametrize("output_name", ["set", "set/predictions"])
def test_predict_excludes_masks_and_own_outputs_from_inputs(run_predict, tmp_path, output_name):
    write_blob_image(tmp_path / "set/images/a.png")
    write_blob_image(tmp_path / "set/masks/a.png", 3)
    for _ in range(2):
        report = run_predict(tmp_path / "set", *ALL_FORMAT_OPTIONS, output_name=output_name)
        assert report["images"] == 1
    assert len(Dataset.load(tmp_path / "set")[0].labels) == 3


def test_predict_csv_rows_join_shape_index_by_source_and_object(run_predict, model, tmp_path):
    paths = [write_blob_image(tmp_path / f"in/{count}.png", count) for count in (2, 4)]
    run_predict(tmp_path / "in")
    rows = read_measurements(tmp_path / "out")
    assert len(rows) == 6
    with ShapeIndex(tmp_path / "index") as index:
        for instances in model.segment(paths):
            index.add(instances)
        for row in rows:
            name = index.name_for(row["source"])
            shape = index.shapes(Filter(source=name))[int(row["object"])]
            expected = [float(row["score"]), float(row["area"])]
            assert [shape.score, shape.area] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--format=lableme", "Did you mean 'labelme'"),
        ("--pixel-size=0", "pixel size"),
        ("--filename-pattern=(", "not a valid regular expression"),
        ("--filename-pattern=a", "named group"),
        ("--filename-pattern=(?P<count>a)", "built-in column"),
        ("--filename-pattern=(?P<max_channel_7>a)", "built-in column"),
        ("--filename-pattern=(?P<well>B)", "matches no input file"),
    ],
)
def test_predict_rejects_invalid_option(run_predict, tmp_path, option, message):
    with pytest.raises(ConfigError, match=message):
        run_predict(write_blob_image(tmp_path / "a.png"), option)


@pytest.mark.parametrize(
    ("statement", "message"),
    [("BEGIN EXCLUSIVE", "another `predict`"), ("PRAGMA user_version = 99", "newer release")],
)
def test_predict_rejects_locked_or_newer_journal(run_predict, tmp_path, statement, message):
    path = write_blob_image(tmp_path / "a.png")
    run_predict(path)
    with closing(sqlite3.connect(tmp_path / "out" / JOURNAL_FILENAME)) as connection:
        connection.execute(statement)
        with pytest.raises(DataError, match=message):
            run_predict(path)


@pytest.mark.parametrize(
    ("channel_count", "axes"), [(2, "CYX"), (4, "CYX"), (5, "CYX"), (5, "QYX")]
)
def test_predict_segments_selected_channel_and_measures_all(
    run_predict, tmp_path, channel_count, axes
):
    planes = np.random.default_rng(0).integers(1, 255, (channel_count, 60, 80), np.uint8)
    planes[1] = draw_squares(1)
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="minisblack", metadata={"axes": axes})
    run_predict(
        tmp_path / "a.tif", "--channel", 1, "--format=csv", "--format=labels", "--format=overlay"
    )
    (row,) = read_measurements(tmp_path / "out")
    mask = tifffile.imread(tmp_path / "out/label_images/a_channel1.tif") == 1
    for channel, plane in enumerate(planes):
        values = plane[mask]
        expected = [values.mean(), values.min(), values.max(), values.std(), values.sum()]
        names = [
            f"{name}_channel_{channel}" for name in ("mean", "min", "max", "std", "integrated")
        ]
        assert [float(row[name]) for name in names] == pytest.approx(expected)
    assert (row["mean_intensity"], row["mean_red"]) == (row["mean_channel_1"], "")


def test_predict_rejects_four_channels_without_selection(run_predict, tmp_path):
    planes = np.stack([draw_squares(1)] * 4)
    tifffile.imwrite(tmp_path / "a.tif", planes, imagej=True, metadata={"axes": "CYX"})
    (reason,) = run_predict(tmp_path / "a.tif", exit_code=1)["failed"].values()
    assert "4 channels" in reason


def test_predict_segments_alpha_channel_if_selected(run_predict, tmp_path):
    pixels = np.dstack([np.full((60, 80, 3), 7, np.uint8), draw_squares(1)])
    Image.fromarray(pixels).save(tmp_path / "a.png")
    run_predict(tmp_path / "a.png", "--channel", 3)
    cells = read_columns(tmp_path / "out", "measurements.csv", "max_channel_0", "max_channel_3")
    assert cells == [("7", "250")]


def test_predict_aligns_columns_of_images_with_different_channel_counts(run_predict, tmp_path):
    Image.fromarray(draw_squares(1)).save(tmp_path / "a.png")
    Image.fromarray(np.dstack([draw_squares(1) // n for n in (1, 1, 2)])).save(tmp_path / "b.png")
    run_predict(tmp_path / "a.png")
    run_predict(tmp_path / "b.png")
    cells = read_columns(tmp_path / "out", "measurements.csv", "max_channel_0", "max_channel_2")
    assert cells == [("250", ""), ("250", "125")]


def test_predict_processes_each_page_of_stack(run_predict, tmp_path):
    path = write_stack(tmp_path / "a.tif", [2, 0, 1])
    other_path = write_blob_image(tmp_path / "a_page0000.png", 4)
    report = run_predict(path, other_path, *ALL_FORMAT_OPTIONS)
    assert (report["images"], report["instances"]) == (2, 7)
    output_directory = tmp_path / "out"
    counts = read_columns(output_directory, "images.csv", "page", "count")
    assert counts == [("0", "2"), ("1", "0"), ("2", "1"), ("0", "4")]
    assert [row["page"] for row in read_measurements(output_directory)] == list("0020000")
    label_paths = sorted(output_directory.glob("label_images/*.tif"))
    assert [tifffile.imread(label_path).max() for label_path in label_paths] == [2, 4, 0, 1]
    images = COCO(output_directory / "coco/annotations.json").imgs.values()
    assert [image.get("page") for image in images] == [0, 1, 2, None]


def test_predict_resumes_stack_at_interrupted_page(run_predict, model, tmp_path):
    path = write_stack(tmp_path / "a.tif", [2, 0, 1])
    model.interrupt_after = 2
    run_predict(path, exit_code=130)
    model.interrupt_after = None
    assert (run_predict(path)["instances"], model.call_count) == (3, 3)
    assert run_predict(path)["already_done"] == 1


@pytest.mark.parametrize("square_counts", [[3, 1], [3]])
def test_predict_removes_rows_of_deleted_pages(run_predict, tmp_path, square_counts):
    run_predict(write_stack(tmp_path / "a.tif", [2, 0, 1]))
    run_predict(write_stack(tmp_path / "a.tif", square_counts))
    rows = read_measurements(tmp_path / "out", "images.csv")
    assert [int(row["count"]) for row in rows] == square_counts


def test_predict_writes_selected_page_in_page_column(run_predict, tmp_path):
    paths = write_stack(tmp_path / "a.tif", [2, 0, 1]), write_blob_image(tmp_path / "b.png")
    run_predict(*paths, "--page", 2)
    assert read_columns(tmp_path / "out", "images.csv", "page", "count") == [("2", "1"), ("0", "2")]


def test_predict_uses_file_calibration_unless_overridden(run_predict, tmp_path):
    paths = tmp_path / "a.tif", tmp_path / "b.tif"
    pixels = draw_squares(1)
    tifffile.imwrite(
        paths[0], pixels, imagej=True, resolution=(0.25, 0.25), metadata={"unit": "nm"}
    )
    tifffile.imwrite(paths[1], pixels, resolution=(72, 72), resolutionunit="inch")
    for options, expected in [
        ([], [(4, "nm"), (1, "px")]),
        (["--pixel-size", 2], [(2, "um"), (2, "um")]),
    ]:
        run_predict(*paths, *options)
        rows = read_measurements(tmp_path / "out")
        assert [(round(float(row["centroid_y"]) / 15, 2), row["unit"]) for row in rows] == expected
        rows = read_measurements(tmp_path / "out", "images.csv")
        assert [(float(row["pixel_size"]), row["unit"]) for row in rows] == expected


def test_predict_adds_filename_fields_without_segmenting_again(run_predict, model, tmp_path):
    for name, blob_count in [("P1_A01.png", 1), ("P2_B12.png", 0), ("overview.png", 1)]:
        write_blob_image(tmp_path / "in" / name, blob_count)
    run_predict(tmp_path / "in")
    for options in (["--filename-pattern", r"(?P<plate>P\d)_(?P<well>[A-P]\d+)"], []):
        run_predict(tmp_path / "in", *options)
        cells = read_columns(tmp_path / "out", "images.csv", "plate", "well", "count")
        assert cells == [("P1", "A01", "1"), ("P2", "B12", "0"), ("", "", "1")]
        assert read_columns(tmp_path / "out", "measurements.csv", "well") == [("A01",), ("",)]
    assert model.call_count == 3
    run_predict(tmp_path / "in", "--filename-pattern", "(?P<plate>[^/]+)/[^/]+$")
    assert read_columns(tmp_path / "out", "images.csv", "plate") == [("in",)] * 3


def test_predict_reports_unsupported_files_in_directory(invoke_predict, tmp_path):
    write_blob_image(tmp_path / "in/a.png")
    for name in ("b.CR3", "c.mp4", "notes.txt"):
        (tmp_path / "in" / name).write_text("not an image")
    result = invoke_predict(tmp_path / "in")
    report = json.loads(result.stdout)
    assert (report["images"], list(report["failed"])) == (1, [str(tmp_path / "in/b.CR3")])
    assert result.exit_code == 1 and "c.mp4: skipping a video" in result.stderr
    (tmp_path / "in/a.png").unlink()
    assert json.loads(invoke_predict(tmp_path / "in").stdout)["failed"] == report["failed"]


def test_predict_decodes_image_once(run_predict, tmp_path, monkeypatch):
    path = write_blob_image(tmp_path / "a.png")
    decoder_calls = []
    create_decoder = Image._getdecoder
    monkeypatch.setattr(
        Image, "_getdecoder", lambda *args: decoder_calls.append(args) or create_decoder(*args)
    )
    run_predict(path, "--channel=0", *ALL_FORMAT_OPTIONS)
    assert [name for _, name, *_ in decoder_calls].count("zip") == 1  # The decoder of PNG.


@pytest.fixture
def video_paths(model, tmp_path):
    """A valid video and a corrupt one."""
    model.background_level = 128  # Video compression adds noise to the background.
    (tmp_path / "junk.mov").write_text("not a video")
    return write_moving_square_video(tmp_path / "clip.mp4"), tmp_path / "junk.mov"


def test_predict_video_writes_overlay_csv_and_coco(invoke_predict, video_paths, tmp_path):
    result = invoke_predict(*video_paths)
    assert result.exit_code == 1 and "junk.mov: not a video" in result.stderr
    directory = tmp_path / "out" / "videos"
    rows = read_measurements(directory, "clip.csv")
    assert [int(row["frame"]) for row in rows] == list(range(1, 12))
    centroids = [float(row["centroid_x"]) for row in rows]
    np.testing.assert_allclose(centroids, range(20, 64, 4), atol=0.5)
    detections = json.loads((directory / "clip.json").read_text())
    assert [detection["image_id"] for detection in detections] == list(range(1, 12))
    overlay = VideoReader(directory / "clip.mp4")
    assert (overlay.frame_count, overlay.frame_rate) == (12, 10)


def test_predict_video_second_run_skips_completed_video(run_predict, model, video_paths):
    run_predict(*video_paths, "--format=csv", exit_code=1)
    assert run_predict(*video_paths, "--format=csv", exit_code=1)["already_done"] == 1
    assert model.call_count == 12


def test_predict_video_rejects_image_only_format(run_predict, video_paths):
    with pytest.raises(ConfigError, match="a video's formats are"):
        run_predict(*video_paths, "--format", "yolo")
