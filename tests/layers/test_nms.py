"""Non-maximum suppression."""

import numpy as np
import pytest
import tensorflow as tf
from pycocotools import mask as coco_mask

from keras_ese.layers.nms import apply_box_nms, apply_mask_nms
from keras_ese.shapes.masks import rasterize_polygons
from keras_ese.shapes.signatures import compute_ray_directions


def test_box_nms_keeps_overlapping_classes_unless_boxes_nearly_coincide():
    boxes = tf.constant([[0, 0, 10, 10], [0, 0, 10, 7], [0, 0, 10, 7], [0, 0, 10, 9.5]])
    scores, labels = tf.constant([0.9, 0.8, 0.7, 0.6]), tf.constant([0, 0, 1, 2])
    kept_indices = apply_box_nms(boxes, scores, labels, num_classes=3, max_detections=10)
    assert kept_indices.numpy().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("x_offset", "ray_offset", "scale"), [(2, 0, 1), (5, 0, 1), (11, 0, 1), (0, 2, 1), (0, 9, 1.4)]
)
def test_mask_nms_agrees_with_rasterized_iou(x_offset, ray_offset, scale):
    base_radii = np.float32(10 + 5 * np.cos(2 * np.linspace(0, 2 * np.pi, 36, endpoint=False)))
    centers = np.float32([[30, 30], [30 + x_offset, 30]])
    radii = np.stack([base_radii, np.roll(base_radii, ray_offset) * scale])
    outlines = centers[:, None] + radii[..., None] * compute_ray_directions(36)
    boxes = np.float32(np.hstack([outlines.min(axis=1), outlines.max(axis=1)]))
    first, second = rasterize_polygons(8 * outlines, 512, 512)
    kept_indices = apply_mask_nms(*map(tf.constant, (centers, radii, boxes, [0.9, 0.8], [0, 0], 9)))
    assert len(kept_indices) == (1 if coco_mask.iou([first], [second], [0])[0, 0] > 0.5 else 2)
