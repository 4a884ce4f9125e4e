"""Files that commit 4cf83d5 wrote give the results that they gave then."""

import csv
import json
import os
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import keras_ese as ese
from keras_ese.cli import app
from retrieval import ShapeIndex
from retrieval.shards import read_shard

MIN_SCORE = 0.15
MODEL_PATHS = [
    *(f"{name}.keras" for name in ("peaks", "yolo", "retinanet", "faster_rcnn", "polarmask")),
    *("savedmodel", "openvino", "onnx"),
]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Extract the archive into the working directory, and return the recorded results."""
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def run_command(command):
    result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def read_csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def get_confident_polygons(expected):
    """Return the ONNX model's polygons at its default threshold, for all images in order."""
    return np.concatenate(
        [
            np.array(row["polygons"])[np.array(row["scores"]) >= 0.3]
            for row in expected["instances"]["onnx"]
        ]
    )


@pytest.mark.parametrize("model_path", MODEL_PATHS)
def test_stored_model_returns_recorded_instances(expected, model_path):
    # OpenVINO runs the network in bfloat16 only on processors that support it.
    is_exact = model_path != "openvino"
    model = ese.load(model_path)
    assert model.info.class_names == ese.draw_scenes(1, size=96).class_names
    results = model.segment(sorted(Path("images").iterdir()), MIN_SCORE)
    compared_count = 0
    for instances, columns in zip(results, expected["instances"][model_path], strict=True):
        assert not is_exact or len(instances) == len(columns["scores"])
        for row, center in enumerate(columns["centers"]):
            if is_exact or columns["scores"][row] > 0.4:
                errors = np.abs(instances.centers - center).sum(axis=1)
                match = np.argmin(errors + (instances.labels != columns["labels"][row]) * 100)
                for name, values in columns.items():
                    tolerance = 0.01 if is_exact else 0.1 if name in ("scores", "labels") else 2
                    actual = getattr(instances, name)[match]
                    np.testing.assert_allclose(actual, values[row], atol=tolerance, err_msg=name)
                compared_count += 1
    assert compared_count >= 3


def test_stored_checkpoint_restores_optimizer_and_resumes_training(expected):
    model = ese.load("peaks.keras")
    sums = [np.abs(variable.numpy()).sum() for variable in model.optimizer.variables]
    np.testing.assert_allclose(sums, expected["optimizer_sums"], rtol=1e-5)
    batches = model.batches(ese.draw_scenes(4, size=96), crop_size=96, steps_per_epoch=2)
    model.fit(batches, verbose=0)
    assert int(model.optimizer.iterations) == 602


@pytest.mark.parametrize("descriptor", ["invariant", "coefficients"])
def test_stored_index_returns_recorded_shapes_and_matches(expected, descriptor):
    recorded = expected["indexes"][descriptor]
    with ShapeIndex(f"{descriptor}.index") as index:
        shapes = index.shapes()
        matches = index.search(shapes[0].polygon, k=5)
    for shape, recorded_shape in zip(shapes, recorded["shapes"], strict=True):
        for name in ("id", "source", "label", "score", "area", "on_border", "fields"):
            assert getattr(shape, name) == recorded_shape[name]
        assert (shape.polygon.tolist(), shape.pixel_size) == (recorded_shape["polygon"], 0.5)
    assert [str(match.id) for match in matches] == list(recorded["matches"])
    distances = [match.distance for match in matches]
    np.testing.assert_allclose(distances, list(recorded["matches"].values()), atol=0.005)


def test_stored_index_recognizes_unchanged_images(expected):
    result = run_command(
        "index add invariant.index images --model onnx --field plate=7 --pixel-size 0.5"
    )
    assert (result["sources_unchanged"], result["shapes_added"]) == (3, 0)


@pytest.mark.parametrize("directory", ["predictions", "shards"])
def test_stored_predictions_are_added_to_new_index(expected, directory):
    run_command(f"index add new.index {directory}")
    with ShapeIndex("new.index") as index:
        shapes = sorted(index.shapes(), key=lambda shape: (shape.source, shape.id))
    polygons = [shape.polygon for shape in shapes]
    np.testing.assert_allclose(polygons, get_confident_polygons(expected), atol=0.02)


def test_stored_shard_returns_recorded_columns(expected):
    records = [record for path in Path("shards").glob("shapes-*") for record in read_shard(path)]
    records.sort(key=lambda record: record.source)
    for record, columns in zip(records, expected["instances"]["onnx"], strict=True):
        count = len(record.labels)
        assert count == sum(score >= 0.3 for score in columns["scores"])
        np.testing.assert_allclose(record.scores, columns["scores"][:count], atol=1e-4)
        coefficients = np.frombuffer(record.coefficients, "<f4")
        np.testing.assert_allclose(
            coefficients, np.ravel(columns["coefficients"][:count]), atol=1e-3
        )


@pytest.fixture
def relocated_journal(expected):
    # The journal stores absolute paths. This substitution stands for images that have not moved.
    with closing(sqlite3.connect("predictions/.keras-ese-predict.sqlite")) as journal, journal:
        for table in ("images", "parts"):
            journal.execute(
                f"UPDATE {table} SET source = CAST(replace(source, ?, ?) AS BLOB)",
                (expected["directory"], os.getcwd()),
            )


def test_stored_prediction_directory_keeps_rows_when_fingerprint_changes(relocated_journal):
    stored_rows = read_csv_rows("predictions/measurements.csv")
    shutil.copy("images/0.png", "new.png")  # The original exists, so this is another image.
    result = run_command("predict peaks.keras new.png --out predictions --pixel-size 0.5")
    rows = read_csv_rows("predictions/measurements.csv")
    assert len(rows) == len(stored_rows) + result["instances"]
    assert {row["area"] for row in stored_rows} <= {row["area"] for row in rows}


def test_stored_prediction_directory_resumes_with_same_outputs(expected):
    paths = [path for path in Path("predictions").rglob("[!.]*") if path.is_file()]
    paths.remove(csv_path := Path("predictions/measurements.csv"))
    paths.remove(coco_path := Path("predictions/coco/annotations.json"))
    stored_coco = json.loads(coco_path.read_text())
    stored_rows = read_csv_rows(csv_path)
    contents = [path.read_bytes() for path in paths]
    result = run_command("predict onnx images --out predictions --pixel-size 0.5")
    assert (result["already_done"], result["not_replaced"]) == (3, [])
    assert result["instances"] == len(get_confident_polygons(expected))
    assert [path.read_bytes() for path in paths] == contents
    coco = json.loads(coco_path.read_text())
    assert all(coco[key] == stored_coco[key] for key in ("categories", "annotations"))
    for image, stored_image in zip(coco["images"], stored_coco["images"], strict=True):
        stored_image["path"] = stored_image.pop("file_name").removeprefix("../")
        assert image.items() >= stored_image.items() and image["model"] and image["digest"]

    shutil.copy(min(Path("images").iterdir()), "new.png")
    result = run_command("predict onnx new.png --out predictions --pixel-size 0.5")
    rows = read_csv_rows(csv_path)
    new_rows = [row for row in rows if row["source"].endswith("new.png")]
    assert len(new_rows) == result["instances"] > 0
    assert all(row["mean_channel_0"] for row in new_rows)
    columns = list(stored_rows[0])
    assert list(rows[0])[: len(columns)] == columns
    old_rows = [{name: row[name] for name in columns} for row in rows if row not in new_rows]
    assert old_rows == [
        row | {"source": row["source"].replace(expected["directory"], os.getcwd())}
        for row in stored_rows
    ]
    counts = [int(row["count"]) for row in read_csv_rows("predictions/images.csv")]
    assert (len(counts), sum(counts)) == (4, len(rows))
    assert len(json.loads(coco_path.read_text())["images"]) == 4
