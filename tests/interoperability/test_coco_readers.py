import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.prediction_helpers import BlobPredictor, run_job, write_blob_image

READ_WITH_SUPERVISION = """
import supervision
dataset = supervision.DetectionDataset.from_coco(*sys.argv[1:])
print(json.dumps({path: len(objects) for path, objects in dataset.annotations.items()}))
"""


def test_supervision_finds_images_in_input_directory(run_tool_script, tmp_path):
    counts = {"a.png": 1, "sub/a.png": 3}
    paths = {str(write_blob_image(tmp_path / "in" / name, n)): n for name, n in counts.items()}
    run_job(BlobPredictor(), tmp_path / "in", tmp_path / "out")
    arguments = tmp_path / "in", tmp_path / "out/coco/annotations.json"
    assert run_tool_script("supervision", READ_WITH_SUPERVISION, *arguments) == paths


def test_documented_pycocotools_script_scores_more_than_100_objects(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = np.kron(np.ones((12, 12)), np.pad(np.full((6, 3), 250), 2)).astype(np.uint8)
    Image.fromarray(pixels).save("a.png")
    assert run_job(BlobPredictor(), "a.png", Path("measured"))["instances"] == 144
    Path("measured/coco/annotations.json").copy("labels.json")
    manual = (Path(__file__).parents[2] / "docs/outputs.md").read_text()
    (script,) = re.findall(r"```python\n(from pycocotools.*?)```", manual, re.DOTALL)
    variables = {}
    exec(script, variables)
    assert variables["mask_ap"] == pytest.approx(1)
