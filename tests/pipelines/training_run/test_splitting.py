"""The stored split of a run, as training and `evaluate_model` use it."""

import json
import os
import shutil
import time

import numpy as np
import pytest
from PIL import Image

import keras_ese as ese
from keras_ese.data import Sample
from keras_ese.errors import ConfigError, DataError, ModelError
from keras_ese.pipelines.evaluation import prepare_evaluation
from keras_ese.pipelines.training_run import image_digests
from keras_ese.pipelines.training_run.config import read_config
from keras_ese.pipelines.training_run.run_directory import History, RunDirectory
from keras_ese.pipelines.training_run.splitting import resolve_split


def write_images(directory, image_ids, prefix="", suffix=".png", is_labeled=True):
    """Write one noise image per ID. Its first pixel is the ID, which its content depends on."""
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    mask = np.zeros((64, 64), np.uint8)
    mask[10:30, 10:30] = is_labeled
    for image_id in image_ids:
        pixels = np.random.default_rng(image_id).integers(0, 256, (64, 64), np.uint8)
        pixels[0, 0] = image_id
        Image.fromarray(pixels).save(directory / "images" / f"{prefix}{image_id:03}{suffix}")
        Image.fromarray(mask).save(directory / "masks" / f"{prefix}{image_id:03}.png")


def remove_images(directory, image_ids):
    for image_id in image_ids:
        for path in directory.glob(f"*/{image_id:03}.png"):
            path.unlink()


def get_ids(dataset):
    return {int(sample.image()[0, 0, 0]) for sample in dataset}


def store_split(data, run, **settings):
    """Resolve and store a split as a run does, and return the training and validation IDs."""
    directory = RunDirectory(run)
    split = resolve_split(read_config(data, settings), directory)
    split.record.write_file(directory.split_path)
    directory.model_path.touch()
    return get_ids(split.train_data), get_ids(split.validation_data)


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def test_resume_keeps_split_when_images_are_added_removed_and_renamed(data, run, tmp_path):
    write_images(data, range(1, 31))
    train_ids, val_ids = store_split(data, run)
    assert (len(train_ids), len(val_ids)) == (27, 3)
    write_images(data, [0])
    assert store_split(data, run) == (train_ids | {0}, val_ids)
    removed_ids = {min(train_ids), min(val_ids)}
    remove_images(data, removed_ids)
    assert store_split(data, run) == ({0} | train_ids - removed_ids, val_ids - removed_ids)
    write_images(tmp_path / "moved", range(31), prefix="renamed")
    assert store_split(tmp_path / "moved", run) == (train_ids | {0}, val_ids)


def test_resume_without_validation_images_holds_out_only_new_images(data, run):
    write_images(data, range(20))
    train_ids, val_ids = store_split(data, run)
    remove_images(data, val_ids)
    with pytest.raises(DataError, match="no longer has a labeled image"):
        store_split(data, run)
    write_images(data, [50])
    assert store_split(data, run) == (train_ids, {50})


def test_resume_on_unrelated_dataset_raises(data, run, tmp_path):
    write_images(data, range(5))
    store_split(data, run)
    write_images(tmp_path / "other", range(5, 10))
    with pytest.raises(ConfigError, match="none of the images"):
        store_split(tmp_path / "other", run)


@pytest.mark.parametrize(("suffix", "max_decoded_pixels"), [(".png", 0), (".tif", 10**6)])
def test_duplicates_are_on_one_side(data, run, monkeypatch, suffix, max_decoded_pixels):
    monkeypatch.setattr(image_digests, "_MAX_DECODED_PIXELS", max_decoded_pixels)
    write_images(data, range(20))
    write_images(data, range(20), prefix="copy", suffix=suffix)
    train_ids, val_ids = store_split(data, run)
    assert (len(train_ids), len(val_ids), len(train_ids | val_ids)) == (18, 2, 20)
    assert get_ids(prepare_evaluation(run, data).dataset) == val_ids


def test_training_images_in_predefined_splits_are_not_scored(data, run):
    write_images(data / "train", range(6))
    write_images(data / "val", [0, 6, 7], prefix="a")
    write_images(data / "test", [1, 7, 8], prefix="b")
    assert store_split(data, run) == (set(range(6)), {6, 7})
    evaluation = prepare_evaluation(run, data)
    assert get_ids(evaluation.dataset) == {7, 8}
    assert evaluation.selection == {
        "split": "test",
        "scored_on": "images that the run did not train on",
        "excluded_training_images": 1,
        "validation_images": 1,
    }
    with pytest.raises(DataError, match="trained on every image of the train split"):
        prepare_evaluation(run, data, split="train")


def test_val_split_that_equals_train_split_is_replaced(data, run):
    write_images(data / "train", range(10))
    write_images(data / "val", range(10))
    train_ids, val_ids = store_split(data, run)
    assert (len(train_ids), len(val_ids), len(train_ids | val_ids)) == (9, 1, 10)
    assert store_split(data, run) == (train_ids, val_ids)
    assert get_ids(prepare_evaluation(run, data).dataset) == val_ids


def test_fine_tuned_run_does_not_validate_on_images_of_initial_run(data, run, tmp_path):
    write_images(data, range(1, 21))
    train_ids, _ = store_split(data, run)
    write_images(data, [0])
    _, val_ids = store_split(data, tmp_path / "tuned", start_from=run)
    assert len(val_ids) == 2
    assert not val_ids & train_ids


def test_evaluation_excludes_training_images_only_for_files_of_run(data, run):
    write_images(data, range(20))
    _, val_ids = store_split(data, run)
    write_images(data, [50])
    for model in (run, run / "model.keras"):
        assert get_ids(prepare_evaluation(model, data).dataset) == val_ids | {50}
    for model in (run / "other.keras", "nuclei", "grpc://localhost:1/name"):
        evaluation = prepare_evaluation(model, data)
        assert (len(evaluation.dataset), evaluation.selection) == (21, {})


@pytest.mark.parametrize("change", ["none", "added", "moved"])
def test_run_without_stored_split_is_reconstructed(data, run, tmp_path, change):
    write_images(data, range(1, 21))
    directory = RunDirectory(run)
    directory.write_config(read_config(data))
    directory.write_history(History())
    directory.model_path.touch()
    # The first release held out the start of this permutation.
    expected_ids = set(1 + np.random.RandomState(0).permutation(20)[:2])
    added_ids = set()
    if change == "added":
        added_ids = {0}
        write_images(data, added_ids)
        os.utime(data / "images" / "000.png", (time.time() + 10,) * 2)
    elif change == "moved":
        data = shutil.move(data, tmp_path / "moved")
    evaluation = prepare_evaluation(run, data)
    assert get_ids(evaluation.dataset) == expected_ids | added_ids
    assert "reconstructed" in evaluation.selection["scored_on"]
    assert store_split(data, run) == (set(range(1, 21)) - expected_ids | added_ids, expected_ids)


def test_run_without_stored_split_or_dataset_scores_whole_test_directory(data, run, tmp_path):
    directory = RunDirectory(run)
    directory.write_config(read_config(data))
    directory.write_history(History())
    directory.model_path.touch()
    write_images(tmp_path / "test", range(10))
    assert len(prepare_evaluation(run, tmp_path / "test").dataset) == 10


@pytest.mark.parametrize(
    ("content", "message"), [('{"format_version": 2}', "Upgrade"), ("{", "not a valid split")]
)
def test_unreadable_split_file_raises(data, run, content, message):
    write_images(data, range(3))
    store_split(data, run)
    (run / "split.json").write_text(content)
    with pytest.raises(ModelError, match=message):
        prepare_evaluation(run, data)


def test_file_digests_match_stored_format_and_distinguish_pages(tmp_path):
    path = tmp_path / "stack.tif"
    path.write_bytes(bytes(range(251)) * 4000)
    samples = [Sample(path, 1, 1, 1, np.zeros(0), np.zeros(0), [], page=page) for page in (0, 1)]
    assert image_digests.compute_digests(samples) == [
        {"58f8d60a14efff5571683e17:0"},
        {"58f8d60a14efff5571683e17:1"},
    ]


@pytest.mark.filterwarnings("ignore:Data has no positive values")  # The logged loss is 0.
def test_scores_on_training_images_are_labeled_and_replaced_on_resume(
    data, run, tmp_path, monkeypatch
):
    def count_step(model, batch):
        model.optimizer.iterations.assign_add(1)
        return {"loss": 0.0}

    # The weights do not matter here, and tracing the gradients is slow.
    monkeypatch.setattr(ese.Segmenter, "train_step", count_step)
    write_images(data, [0])
    write_images(data, [1], is_labeled=False)
    settings = {"long_side": 64, "strides": [4], "width": 16, "snap_steps": 0, "steps": 1}
    settings |= {"basis": "chebyshev", "batch_size": 1}
    assert ese.train(data, run, settings=settings)["validated_on"] == "training images"
    with pytest.raises(DataError, match="trained on every image"):
        ese.evaluate_model(run, data)

    data = shutil.move(data, tmp_path / "moved")
    write_images(data, [2])
    report = ese.train(data, run, settings=settings, resume=True)
    assert report["validated_on"] == "held-out images"
    (row,) = json.loads((run / "history.json").read_text())["rows"]
    assert row["previous_val_on_training_images"]
    assert "val_on_training_images" not in row
    assert row["val_mask_ap"] == report["val_mask_ap"]
    assert get_ids(prepare_evaluation(run, data).dataset) == {2}
