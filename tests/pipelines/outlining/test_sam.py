import sys

import numpy as np
import pytest
import shapely

from keras_ese.errors import ModelError
from keras_ese.pipelines.outlining import DEFAULT_MODEL
from keras_ese.pipelines.outlining.sam import SamPredictor
from keras_ese.pipelines.outlining.tracing import predict_outlines


def test_missing_extra_error_has_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match=r'pip install "\.\[sam\]"'):
        SamPredictor(DEFAULT_MODEL)


def test_sam_outlines_circles_and_rejects_other_models(tmp_path):
    for module_name in ("torch", "transformers"):
        pytest.importorskip(module_name, reason="needs the `sam` extra, which is too large for CI")
    rows, columns = np.ogrid[0.5:200, 0.5:320]
    image, circles = np.full((200, 320, 3), 40, np.uint8), [(80, 70, 40), (230, 130, 55)]
    for x, y, radius in circles:
        image[np.hypot(columns - x, rows - y) < radius] = (220, 120, 60)
    expected = [shapely.Point(x, y).buffer(radius) for x, y, radius in circles]
    boxes = [shapely.get_coordinates(circle.envelope)[:4] for circle in expected]
    outlines = predict_outlines(image, boxes, SamPredictor(DEFAULT_MODEL).predict_logits)
    for (outline,), circle in zip(outlines, expected, strict=True):
        assert (shapely.Polygon(outline) ^ circle).area < 0.07 * circle.area
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ModelError, match="model_type='bert'"):
        SamPredictor(str(tmp_path))
