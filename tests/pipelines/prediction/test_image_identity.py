"""An output directory loses and doubles nothing, whatever happens to its inputs."""

import errno
import hashlib
import json
import shutil
import sqlite3
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import yaml

from keras_ese.client.client import Client
from keras_ese.errors import ServingError
from keras_ese.pipelines.prediction import (
    file_matching,
    journal,
    output_files,
    runner,
    video_writer,
)
from keras_ese.results.writers import FORMAT_SUFFIXES
from tests import prediction_helpers
from tests.imaging.test_microscopy import STACK, encode_czi
from tests.prediction_helpers import (
    BlobPredictor,
    draw_squares,
    read_coco,
    read_columns,
    read_files,
    read_measurements,
    run_job,
    write_blob_image,
    write_moving_square_video,
    write_stack,
)

OUT = Path("out")
ALL_FORMATS = list(FORMAT_SUFFIXES)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return BlobPredictor()


def write_plate(name, blob_counts):
    for index, blob_count in enumerate(blob_counts):
        write_blob_image(Path(name, f"w{index}.png"), blob_count)
    return name


def read_counts():
    """Return the path and the object count of each image, on which all files must agree."""
    rows = read_columns(OUT, "images.csv", "source", "count")
    sources = [source for source, count in rows for _ in range(int(count))]
    assert [row["source"] for row in read_measurements(OUT)] == sources
    coco = read_coco(OUT)
    paths = {image["id"]: str((OUT / image["path"]).resolve()) for image in coco["images"]}
    assert list(paths.values()) == [source for source, _ in rows]
    assert [paths[annotation["image_id"]] for annotation in coco["annotations"]] == sources
    return [(Path(source).relative_to(Path.cwd()).as_posix(), int(count)) for source, count in rows]


@pytest.mark.parametrize("options", [{"pixel_size": 2}, {"min_score": 0.1}, {"overwrite": True}])
def test_other_settings_keep_rows_of_other_plate(model, options):
    run_job(model, write_plate("a", [1, 2]), OUT, pixel_size=0.5)
    rows = read_measurements(OUT)
    run_job(model, write_plate("b", [3]), OUT, **options)
    assert read_counts() == [("a/w0.png", 1), ("a/w1.png", 2), ("b/w0.png", 3)]
    assert read_measurements(OUT)[:3] == rows


def test_coco_images_have_identity_calibration_and_model(model):
    path = write_stack(Path("in/sub/a.tif"), [1, 2])
    run_job(model, path, OUT, page=1, channels=[0], pixel_size=0.5, min_score=0.2)
    other_path = write_blob_image(Path("in/b.png"))
    run_job(model, other_path, OUT)
    fingerprint = runner.compute_fingerprint(prediction_helpers.__file__, model)
    common = {"height": 60, "width": 80, "model": fingerprint}
    coco = read_coco(OUT)
    assert coco["info"] == {"model": fingerprint, "image_directory": "../in"}
    assert coco["images"] == [
        common
        | {"id": 2, "file_name": "b.png", "path": "../in/b.png"}
        | {"digest": hashlib.sha256(other_path.read_bytes()).hexdigest()},
        common
        | {"id": 1, "file_name": "sub/a.tif", "path": "../in/sub/a.tif"}
        | {"digest": hashlib.sha256(path.read_bytes()).hexdigest()}
        | {"page": 1, "channels": [0], "pixel_size": 0.5, "unit": "um"},
    ]


def test_other_model_keeps_class_names_in_coco_and_yolo(model):
    formats = ["csv", "coco", "yolo"]
    other_model = BlobPredictor(("cell", "no"), (3, 5))
    run_job(model, write_blob_image(Path("a.png")), OUT, formats)
    run_job(other_model, write_blob_image(Path("b.png"), 3), OUT, formats)
    expected = ["no", "épi", "cell", "no", "cell"]
    coco = read_coco(OUT)
    names = {category["id"]: category["name"] for category in coco["categories"]}
    assert names == {3: "no", 17: "épi", 18: "cell"}
    for rows in (coco["annotations"], read_coco(OUT, "results.json")):
        assert [names[row["category_id"]] for row in rows] == expected
    yolo_names = yaml.safe_load((OUT / "yolo/data.yaml").read_bytes())["names"]
    text = "".join((OUT / f"yolo/labels/{name}.txt").read_text() for name in "ab")
    assert [yolo_names[int(line.split()[0])] for line in text.splitlines()] == expected
    assert len(set(read_columns(OUT, "images.csv", "model_fingerprint"))) == 2

    run_job(other_model, "a.png", OUT)
    assert read_coco(OUT)["categories"] == [{"id": 3, "name": "cell"}, {"id": 5, "name": "no"}]


def test_other_channel_or_page_adds_objects(model):
    planes = np.array([[draw_squares(2 * t + c + 1) for c in range(2)] for t in range(2)])
    tifffile.imwrite("a.tif", planes, imagej=True, metadata={"axes": "TCYX"})
    for page, channel in [(1, 0), (1, 1), (0, 1), (None, 1)]:
        run_job(model, "a.tif", OUT, ["csv", "coco", "labels"], page=page, channels=[channel])
    assert model.call_count == 3
    assert read_counts() == [("a.tif", 2), ("a.tif", 3), ("a.tif", 4)]
    keys = [("0", "1")] * 2 + [("1", "0")] * 3 + [("1", "1")] * 4
    assert read_columns(OUT, "measurements.csv", "page", "segmented_channels") == keys
    counts = {path.stem: tifffile.imread(path).max() for path in OUT.glob("label_images/*.tif")}
    assert counts == {"a_page0000_channel1": 2, "a_page0001_channel0": 3, "a_page0001_channel1": 4}


@pytest.mark.parametrize("runs", [[["a.czi", "a.tif"]], ["a.tif", "a.czi"]])
def test_inputs_with_same_stem_share_no_output_file(model, runs):
    Path("a.czi").write_bytes(encode_czi(STACK))
    write_stack(Path("a.tif"), [1, 2])
    for inputs in runs:
        report = run_job(model, inputs, OUT, ALL_FORMATS, page=0, channels=[0], min_score=0)
        assert not report["failed"] and not report["not_replaced"]
    for name in ("overlays", "labelme", "yolo/images", "yolo/labels", "geojson", "imagej"):
        assert len({path.read_bytes() for path in (OUT / name).glob("a*")}) == 2, name


def test_renamed_directory_is_neither_doubled_nor_recomputed(model):
    run_job(model, write_plate("a", [1, 2, 2]), OUT, ALL_FORMATS)
    output_paths = read_files(OUT).keys()
    Path("a").rename("b")
    Path("b/w0.png").rename("b/x.png")
    assert run_job(model, "b", OUT, ALL_FORMATS)["already_done"] == model.call_count == 3
    assert read_counts() == [("b/w1.png", 2), ("b/w2.png", 2), ("b/x.png", 1)]
    assert read_files(OUT).keys() == output_paths
    assert json.loads((OUT / "labelme/w0.json").read_text())["imagePath"] == "../../b/x.png"


def test_renamed_video_is_not_recomputed(model):
    model.background_level = 128
    run_job(model, write_moving_square_video(Path("a.mp4")), OUT)
    path = Path("a.mp4").rename("b.mp4")
    assert run_job(model, path, OUT)["already_done"] == 1
    assert read_columns(OUT, "videos/a.csv", "source") == [(str(path.absolute()),)] * 11


def test_swapped_files_keep_their_own_rows(model):
    run_job(model, write_plate("a", [1, 2]), OUT)
    for source, target in [("w0", "x"), ("w1", "w0"), ("x", "w1")]:
        Path(f"a/{source}.png").rename(f"a/{target}.png")
    run_job(model, "a", OUT)
    assert (read_counts(), model.call_count) == ([("a/w0.png", 2), ("a/w1.png", 1)], 2)


def test_copy_beside_original_is_another_image(model):
    run_job(model, write_plate("a", [1]), OUT)
    run_job(model, shutil.copytree("a", "b"), OUT)
    assert read_counts() == [("a/w0.png", 1), ("b/w0.png", 1)]


def test_image_edited_in_renamed_directory_replaces_its_rows(model):
    run_job(model, write_plate("a", [1, 2]), OUT)
    write_blob_image(Path("a").rename("b") / "w1.png", 3)
    run_job(model, "b", OUT)
    assert read_counts() == [("b/w0.png", 1), ("b/w1.png", 3)]


def test_identical_blank_image_does_not_merge_archived_plate(model):
    run_job(model, write_plate("a", [0, 1, 2]), OUT)
    shutil.rmtree("a")
    run_job(model, write_plate("b", [0, 3, 4]), OUT, overwrite=True)
    assert sorted(count for _, count in read_counts()) == [0, 1, 2, 3, 4]


def test_overwrite_removes_rows_and_unedited_files_of_deleted_image(model):
    run_job(model, write_plate("a", [1, 2]), OUT, ALL_FORMATS)
    Path("a/w1.png").unlink()
    (OUT / "labelme/w1.json").write_text("corrected")
    run_job(model, "a", OUT, ALL_FORMATS)
    assert read_counts() == [("a/w0.png", 1), ("a/w1.png", 2)]
    run_job(model, "a", OUT, overwrite=True)
    assert read_counts() == [("a/w0.png", 1)]
    assert list(OUT.rglob("w1.*")) == [OUT / "labelme/w1.json"]


def test_unchanged_file_is_hashed_once(model, monkeypatch):
    hashed_names = []
    compute_digest = file_matching.compute_content_digest
    monkeypatch.setattr(
        file_matching,
        "compute_content_digest",
        lambda path: hashed_names.append(path.name) or compute_digest(path),
    )
    run_job(model, write_plate("a", [1, 2]), OUT)
    Path("a/w1.png").write_bytes(Path("a/w1.png").read_bytes())
    run_job(model, "a", OUT)
    run_job(model, "a", OUT)
    assert (sorted(hashed_names), model.call_count) == (["w0.png", "w1.png", "w1.png"], 2)


def test_yolo_images_are_independent_of_inputs(model):
    path = write_blob_image(Path("a.jpg"))
    content = path.read_bytes()
    run_job(model, path, OUT, ["yolo"])
    assert (OUT / "yolo/images/a.jpg").read_bytes() == content
    (OUT / "yolo/images/a.jpg").write_bytes(b"rewritten in place")
    assert path.read_bytes() == content


def test_yolo_output_never_replaces_input_in_its_directory(model):
    path = write_blob_image(OUT / "yolo/images/a.png")
    cv2.imwrite(path, draw_squares(1).astype(np.uint16))
    content = path.read_bytes()
    run_job(model, path, OUT, ["yolo"], overwrite=True)
    assert path.read_bytes() == content


@pytest.mark.parametrize("commit_count", range(7))
def test_full_disk_keeps_stored_results_and_resumes(model, monkeypatch, commit_count):
    formats = ["csv", "coco", "labels"]
    write_plate("a", [1])
    write_plate("b", [2, 3, 4])
    for directory in (Path("expected"), OUT):
        run_job(model, "a", directory, formats)
    run_job(model, "b", Path("expected"), formats)
    commit_file = output_files.OutputFiles.commit_file
    remaining_commits = iter(range(commit_count))

    def commit_until_full(self, temporary_path, path):
        if next(remaining_commits, None) is None:
            temporary_path.write_bytes(b"truncated")
            raise OSError(errno.ENOSPC, "No space left on device")
        return commit_file(self, temporary_path, path)

    model.call_count = 0
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(output_files.OutputFiles, "commit_file", commit_until_full)
        run_job(model, "b", OUT, formats)
    assert read_measurements(OUT)[0]["source"].endswith("a/w0.png")
    assert not (OUT / ".partial").exists()
    assert run_job(model, "b", OUT, formats)["already_done"] == min(commit_count, 3)
    assert read_files(OUT) == read_files(Path("expected"))


def test_truncated_overlay_video_is_not_stored(model, monkeypatch):
    model.background_level = 128
    path = write_moving_square_video(Path("a.mp4"))
    write_video = video_writer.write_video

    def write_truncated_video(path, frames, frame_rate):
        write_video(path, frames, frame_rate)
        path.write_bytes(path.read_bytes()[:500])

    with monkeypatch.context() as patch, pytest.raises(OSError, match="incomplete"):
        patch.setattr(video_writer, "write_video", write_truncated_video)
        run_job(model, path, OUT, ["overlay"])
    assert not (OUT / "videos/a.mp4").exists()
    assert run_job(model, path, OUT, ["overlay"])["already_done"] == 0


def test_full_journal_keeps_stored_results_and_resumes(model, monkeypatch):
    run_job(model, write_plate("a", [1]), OUT)
    stored_files = read_files(OUT)
    connect = sqlite3.connect

    def connect_without_free_pages(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 1")  # SQLite raises it to the current size.
        return connection

    with monkeypatch.context() as patch, pytest.raises(sqlite3.OperationalError, match="is full"):
        patch.setattr(journal.sqlite3, "connect", connect_without_free_pages)
        run_job(model, write_plate("b", [3, 4]), OUT)
    assert read_files(OUT) == stored_files
    run_job(model, "b", OUT)
    assert read_counts() == [("a/w0.png", 1), ("b/w0.png", 3), ("b/w1.png", 4)]


class SwappingClient(Client):
    """A client whose server switches to a less sensitive model at the second image."""

    def __init__(self):
        self.url, self.model_id = "grpc://server/blobs", "1"
        self.model = BlobPredictor()
        self.info = self.model.info

    def segment(self, pixels, min_score, channels):
        if self.model.call_count == 1:
            self.model_id, self.model.background_level = "2", 245
        return self.model.segment(pixels, min_score)


def test_version_swap_on_server_never_mixes_models(model):
    client = SwappingClient()
    with pytest.raises(ServingError, match="from model_id=1 to model_id=2"):
        run_job(client, write_plate("a", [2, 3]), OUT)
    assert not (OUT / "measurements.csv").exists()
    run_job(client, "a", OUT)
    assert read_counts() == [("a/w0.png", 1), ("a/w1.png", 1)]
