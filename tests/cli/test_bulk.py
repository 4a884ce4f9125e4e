import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile

from keras_ese.errors import DataError
from retrieval import ShapeIndex
from retrieval.shards import find_shards, read_shard

pytestmark = pytest.mark.distributed

COMMAND = str(Path(sys.executable).with_name("keras-ese"))


def read_index_contents(path):
    with ShapeIndex(path, create=False) as index:
        vectors = dict(zip(*index.vectors(), strict=True))
        return sorted(
            (
                shape.source,
                shape.label,
                shape.score,
                shape.polygon.tobytes(),
                vectors[shape.id].tobytes(),
            )
            for shape in index.shapes()
        )


def test_bulk_shards_build_same_index_as_direct_ingestion(trained_model, scene_files, tmp_path):
    def run_command(*arguments):
        command = [COMMAND, *arguments, "--json"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return json.loads(process.stdout or "null"), process.stderr

    model, images = trained_model.export(tmp_path / "model", "onnx"), scene_files / "images"
    (images / "incomplete.png").write_bytes((images / "0.png").read_bytes()[:200])
    (images / "notes.txt").touch()
    calibration = {"imagej": True, "resolution": (2, 1), "metadata": {"unit": "um"}}
    tifffile.imwrite(images / "stretched.tif", np.zeros((96, 96), np.uint8), **calibration)
    beam_args = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]
    report, stderr = run_command("bulk", model, images, "--out", "shards", *beam_args)
    assert report and (report["images"], report["failed"]) == (12, 2), stderr
    failures = map(json.loads, (tmp_path / "shards" / "failures.jsonl").read_text().splitlines())
    errors = {failure["source"]: failure["error"] for failure in failures}
    assert "truncated" in errors[str(images / "incomplete.png")]
    assert "not square" in errors[str(images / "stretched.tif")]
    assert "holds shards already" in run_command("bulk", model, images, "--out", "shards")[1]
    assert "No file matches" in run_command("bulk", model, "*.jpg", "--out", "other")[1]

    assert run_command("index", "add", "bulk.index", "shards")[0]["shapes"] == report["shapes"] > 12
    second_report = run_command("index", "add", "bulk.index", "shards")[0]
    assert (second_report["shapes_added"], second_report["sources_unchanged"]) == (0, 12)
    run_command("index", "add", "direct.index", images, "--model", model)
    assert read_index_contents(tmp_path / "bulk.index") == read_index_contents(
        tmp_path / "direct.index"
    )

    run_command("index", "add", "sized.index", "shards", "--sensitive-to", "size")
    with ShapeIndex(tmp_path / "sized.index") as index:
        assert np.shape(index.vectors()[1]) == (report["shapes"], 129)

    shard = max(find_shards(tmp_path / "shards"), key=lambda path: path.stat().st_size)
    shard.write_bytes(shard.read_bytes()[:-50])
    with pytest.raises(DataError, match=r"line \d+: not a whole record"):
        list(read_shard(shard))
    shard.write_text('{"format_version": 3}')
    with pytest.raises(DataError, match="Upgrade"):
        list(read_shard(shard))
