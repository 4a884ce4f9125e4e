"""Tests of `bulk` with a fake model, on Beam's in-process runner."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
from typer.testing import CliRunner

from keras_ese.cli import app
from keras_ese.errors import ConfigError
from keras_ese.pipelines.indexing import add_to_index
from retrieval import ShapeIndex


@pytest.fixture
def bulk(model, image_dataset_directory, monkeypatch):
    """The module `keras_ese.bulk`, which loads the fake model."""
    from keras_ese import bulk

    monkeypatch.setattr(bulk, "load", lambda name: model)
    bulk._load_model.cache_clear()
    yield bulk
    bulk._load_model.cache_clear()


def run_bulk(*arguments):
    result = CliRunner().invoke(app, ["bulk", "m", *arguments, "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_bulk_segments_inputs_of_predict_page_by_page(bulk, model):
    directory = Path("data").rename("plate [1]")
    (directory / "images/._0.png").write_text("AppleDouble")
    (directory / ".trash").mkdir()
    (directory / "images/1.png").rename(directory / ".trash/1.png")
    (directory / "masks/1.png").unlink()
    pages = np.zeros((2, 2, 40, 60), np.uint8)
    pages[:, 1, 5:20, 5:20] = pages[1, 1, 5:20, 30:50] = 200
    metadata = {"axes": "TCYX", "unit": "um"}
    stack_path = directory / os.fsdecode(b"caf\xe9.tif")
    tifffile.imwrite(stack_path, pages, imagej=True, resolution=(2, 2), metadata=metadata)

    assert len(bulk._list_images(os.path.abspath(directory))) == 4
    assert [Path(path).name for path in bulk._list_images(f"{directory.absolute()}/**.png")] == [
        f"{number}.png" for number in (0, 2, 3)
    ]
    report = run_bulk(str(directory), "--out", "shards [1]", "--channel", "1")
    assert (report["images"], report["shapes"], report["failed"]) == (2, 3, 3)

    add_to_index("ix", "shards [1]")
    directory.rename("renamed")
    result = add_to_index(
        "ix", Path("renamed", stack_path.name), model="m", channels=[1], load_model=lambda _: model
    )
    assert (result["sources_unchanged"], result["shapes"], model.calls) == (2, 3, 2)
    assert add_to_index("ix", "shards [1]")["shapes"] == 3
    with ShapeIndex("ix") as index:
        assert [(source.name, source.unit) for source in index.list_sources()] == [
            (rf"renamed/caf\xe9.tif[{page}][channels 1]", "um") for page in (0, 1)
        ]


@pytest.mark.parametrize(
    "arguments",
    [["--min_score", "0.9"], ["--direct_num_workers=2", "extra"], ["--direct_num_workers=many"]],
)
def test_bulk_with_unknown_option_raises_and_writes_nothing(bulk, arguments):
    with pytest.raises(ConfigError, match=r"--min_score 0.9|extra|many"):
        run_bulk("data", "--out", "shards", *arguments)
    assert not Path("shards").exists()


def test_worker_threads_load_model_once_with_thread_limits(bulk, model, monkeypatch):
    thread_limits = []

    def load_slowly(name):
        thread_limits.append(os.environ.get("OMP_NUM_THREADS"))
        time.sleep(0.1)
        return model

    def segment_missing_file(_):
        return list(bulk._segment_file("missing.png", "m", None, None, None, None))

    monkeypatch.setattr(bulk, "load", load_slowly)
    monkeypatch.setattr(os, "environ", {"WORKER_ID": "1"})
    with ThreadPoolExecutor(6) as executor:
        list(executor.map(segment_missing_file, range(6)))
    assert thread_limits == ["1"]
