"""The convolutional part of a model: a backbone, a neck and the refinement field."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import keras

from keras_ese.layers.snap import FIELD_CHANNELS
from keras_ese.models.backbones.builder import build_backbone
from keras_ese.models.detectors import Detector
from keras_ese.models.necks import build_light_neck


def get_top_stride(strides: Sequence[int]) -> int:
    """Return the backbone's coarsest stride, to a multiple of which inputs are padded.

    The backbone extends one level past the detector's `strides`, for context, within 16 to 32.
    """
    return min(32, max(16, 2 * max(strides)))


def build_network(
    backbone: str,
    channels: int,
    detector_class: type[Detector],
    strides: Sequence[int],
    width: int,
    head_depth: int,
    field_stride: int | None,
    pretrained: bool = False,
) -> keras.Model:
    """Build a functional model from normalized images to feature maps.

    Args:
        backbone: A name or preset that `build_backbone` accepts.
        channels: The number of image channels.
        detector_class: The detector, which selects the neck.
        strides: The detector's strides, in ascending order.
        width: The channel count of the detector's inputs.
        head_depth: The depth of the convolutional head at each stride.
        field_stride: The stride of the refinement field, or `None` to omit it.
        pretrained: Whether a keras-hub backbone gets the weights of its preset.

    Returns:
        A model whose outputs are named `<kind>_<stride>`. The kinds are `features`, `geometry`
        (for detectors with a separate regression branch) and `field`.
    """
    # A saved model must not store the mixed precision policy that it was trained under.
    with _use_float32_policy():
        images = keras.Input((None, None, channels), name="images")
        pyramid = build_backbone(backbone, images, get_top_stride(strides), pretrained)
        min_stride = min(*strides, field_stride or strides[0])
        merged_pyramid = build_light_neck(pyramid, min_stride, strides[0], width)
        outputs = detector_class.build_feature_maps(
            pyramid, merged_pyramid, strides, width, head_depth
        )
        if field_stride:
            initializer = keras.initializers.RandomNormal(stddev=0.02)
            field_layer = keras.layers.Conv2D(
                FIELD_CHANNELS, 1, kernel_initializer=initializer, name="output_field"
            )
            outputs[f"field_{field_stride}"] = field_layer(merged_pyramid[field_stride])
        return keras.Model(images, outputs, name="network")


def iterate_layers(model: keras.Model) -> Iterator[keras.Layer]:
    """Yield the layers of `model`, replacing each nested model by its own layers."""
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from iterate_layers(layer)
        else:
            yield layer


@contextmanager
def _use_float32_policy() -> Iterator[None]:
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous_policy)
