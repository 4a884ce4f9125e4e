import numpy as np
import pytest
import tensorflow as tf

from keras_ese.models.targets import InstanceTargets
from keras_ese.shapes.signatures import compute_ray_directions


@pytest.fixture
def make_circle_targets():
    """A factory of one image's targets, from an `(x, y, radius)` tuple for each instance."""

    def make_circle_targets(*circles):
        centers, radii = np.float32(circles)[:, :2], np.float32(circles)[:, 2:]
        outlines = np.float32(centers[..., None] + radii[..., None] * compute_ray_directions(96).T)
        return InstanceTargets(
            image_indices=tf.zeros(len(circles), tf.int32),
            labels=tf.zeros(len(circles), tf.int32),
            boxes=tf.constant(np.hstack([centers - radii, centers + radii])),
            areas=tf.constant(np.pi * radii[:, 0] ** 2),
            centers=tf.constant(centers),
            signatures=tf.constant(outlines),
            outlines=tf.constant(outlines),
        )

    return make_circle_targets


@pytest.fixture
def mobilenet_backbone():
    """A small keras-hub MobileNet with random weights."""
    import keras_hub

    def repeat_per_stack(value):
        return [[value]] * 4

    return keras_hub.models.MobileNetBackbone(
        stackwise_expansion=repeat_per_stack(16),
        stackwise_num_blocks=[1] * 4,
        stackwise_num_filters=repeat_per_stack(16),
        stackwise_kernel_size=repeat_per_stack(5),
        stackwise_num_strides=repeat_per_stack(2),
        stackwise_se_ratio=repeat_per_stack(0.25),
        stackwise_activation=repeat_per_stack("hard_swish"),
        stackwise_padding=repeat_per_stack(2),
        output_num_filters=16,
        depthwise_filters=8,
        depthwise_stride=1,
        depthwise_residual=True,
        last_layer_filter=16,
        input_num_filters=8,
    )
