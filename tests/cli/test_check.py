import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from keras_ese.cli import app


@pytest.fixture
def label_image():
    ids = np.zeros((60, 80), np.uint8)
    ids[5:25, 5:25], ids[10:20, 10:20] = 1, 0  # A square with a hole.
    ids[30:40, 5:15], ids[30:40, 25:35] = 2, 2  # An object in two pieces.
    ids[5:45, 50:70] = 3
    return ids


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def run_check(*arguments):
    result = CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_check_json_reports_statistics_faults_and_codec_ious(label_image, tmp_path):
    for name in "ab":
        write_image(tmp_path / f"set/train/images/{name}.png", label_image * 50)
        write_image(tmp_path / f"set/train/masks/{name}.png", label_image)
    write_image(tmp_path / "set/test/masks/a.png", label_image)
    truncated_path = tmp_path / "set/train/images/b.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:60])
    report = json.loads(run_check(tmp_path / "set", "--json", "--picture", tmp_path / "worst.png"))
    expected = {
        "images": 2,
        "instances": 6,
        "classes": ["object"],
        "splits": ["train", "test"],
        "objects_in_pieces": 2,
        "objects_with_holes": 2,
        "missing_images": 0,
    }
    assert {key: report[key] for key in expected} == expected
    assert [report["object_area"][key] for key in ("min", "median", "max")] == [200, 300, 800]
    faults = [(fault["file"], fault["kind"]) for fault in report["faults"]]
    assert faults == [(str(truncated_path), "unreadable image")]
    ious = report["codec_iou"]["radial chebyshev"]
    assert ious["8"] < ious["64"] < report["codec_iou"]["outline eigen"]["64"] < 1
    outline_color = (255, 220, 0)
    assert (np.asarray(Image.open(report["picture"])) == outline_color).all(axis=-1).any()


def test_check_without_images_reports_them_and_fits_codecs(label_image, tmp_path):
    write_image(tmp_path / "set/masks/a.png", label_image * (label_image == 3))
    output = run_check(tmp_path / "set", "--picture", tmp_path / "worst.png")
    assert "missing image (1)" in output
    assert "Training needs" in output
    assert "fit these objects well" in output


def test_check_without_objects_gives_advice(tmp_path):
    for name in ("images/a.png", "masks/a.png"):
        write_image(tmp_path / name, np.zeros((30, 40), np.uint8))
    assert "no object to learn from" in run_check(tmp_path)
