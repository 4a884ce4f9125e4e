"""The refusal of an image that exceeds the detection limit at every tile size."""

import numpy as np
import pytest

import keras_ese as ese
from keras_ese.errors import ModelError
from keras_ese.inference.detection_limit import run_below_limit
from keras_ese.inference.model_info import ModelInfo


def test_run_below_limit_error_names_max_detections():
    codec = ese.Codec(np.zeros((64, 2)), np.zeros((2, 64, 2)))
    info = ModelInfo(("dot",), (1,), codec, max_detections=2)

    def run_at_limit(pixels):
        boxes = np.float32([[0, 0, 4, 4], [8, 8, 12, 12]])
        centers = boxes[:, :2] + 2
        return {"boxes": boxes, "centers": centers, "polygons": centers, "scores": np.ones(2)}

    pixels = np.zeros((100, 100, 1))
    with pytest.raises(ModelError, match="max_detections=2"):
        run_below_limit(run_at_limit, pixels, info, run_at_limit(pixels))
