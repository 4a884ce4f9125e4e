"""The detectors' losses."""

import numpy as np

from keras_ese.models.losses import compute_polar_iou_loss


def test_polar_iou_loss_is_log_ratio_of_longer_to_shorter_radii():
    np.testing.assert_allclose(compute_polar_iou_loss([[1.0, 4]], [[2.0, 2]]), [np.log(6 / 3)])
