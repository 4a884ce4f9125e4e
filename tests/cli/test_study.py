import json

from PIL import Image
from typer.testing import CliRunner

from keras_ese.cli import app
from keras_ese.evaluation.codec_study import FITTED_FOURIER


def test_study_writes_figures_and_reports_ious(scene_files, tmp_path):
    result = CliRunner().invoke(app, ["study", str(scene_files), "--out", str(tmp_path), "--json"])
    report = json.loads(result.stdout)
    assert [Image.open(path).width > 500 for path in report["figures"]] == [True] * 5
    assert report["iou_by_points"]["outline"]["360"] > 0.98 > report["iou_of_boxes"]
    ious = {encoding: row["0.1"] for encoding, row in report["iou_by_noise"].items()}
    assert ious["radial chebyshev"] > max(ious["radial polynomial"], ious[FITTED_FOURIER])
