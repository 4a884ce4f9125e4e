import cv2
import numpy as np
import pytest

from keras_ese.pipelines.outlining import runner


class ThresholdPredictor:
    """A mask predictor that selects the bright pixels, at a fixed resolution like SAM."""

    def __init__(self):
        self.call_count = 0

    def predict_logits(self, image, boxes):
        assert image.dtype == np.uint8 and image.shape[2] == 3
        assert (boxes >= 0).all() and (boxes[:, 2:] <= image.shape[1::-1]).all()
        self.call_count += 1
        logits = image[..., 0].astype(np.float32) - 127.5
        return np.stack([cv2.resize(logits, (128, 128), interpolation=cv2.INTER_AREA)] * len(boxes))


@pytest.fixture
def predictor(monkeypatch):
    predictor = ThresholdPredictor()
    monkeypatch.setattr(runner, "SamPredictor", lambda model: predictor)
    return predictor
