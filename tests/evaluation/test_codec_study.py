import pytest

import keras_ese as ese
from keras_ese.evaluation.codec_study import CodecStudy
from keras_ese.evaluation.reconstruction import sample_ground_truth_shapes


def test_codec_study_on_coco_matches_recorded_ious(data_root):
    train, val = (ese.Dataset.load(data_root / "coco", split) for split in ("train", "val"))
    study = CodecStudy(train.outlines(), sample_ground_truth_shapes(val, min_area=16))
    expected = {"radial chebyshev": 0.841, "radial eigen": 0.867, "outline eigen": 0.901}
    actual = {
        encoding: study.compute_mean_iou(study.encode_shapes(encoding, 20)) for encoding in expected
    }
    assert actual == pytest.approx(expected, abs=0.01)
