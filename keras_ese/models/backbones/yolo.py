"""KerasCV's YOLOv8 backbones."""

import keras

from keras_ese.models.backbones.conv_fusion import fuse_conv_layers

# The channel counts and depths of the four stacks. All but "slim" are KerasCV's configurations.
YOLO_CONFIGS = {
    "yolo_v8_slim": ((32, 64, 96, 128), (1, 1, 1, 1)),
    "yolo_v8_xs": ((32, 64, 128, 256), (1, 2, 2, 1)),
    "yolo_v8_s": ((64, 128, 256, 512), (1, 2, 2, 1)),
    "yolo_v8_m": ((96, 192, 384, 576), (2, 4, 4, 2)),
    "yolo_v8_l": ((128, 256, 512, 512), (3, 6, 6, 3)),
    "yolo_v8_xl": ((160, 320, 640, 640), (3, 6, 6, 3)),
}


def build_yolo_backbone(
    name: str, images: keras.KerasTensor, top_stride: int
) -> list[keras.KerasTensor]:
    """Build a YOLOv8 backbone on `images`, with fused convolutions.

    Args:
        name: A key of `YOLO_CONFIGS`.
        images: `(batch, height, width, channels)`.
        top_stride: The coarsest stride to build.

    Returns:
        The feature maps at strides 2, 4, ..., `top_stride`.
    """
    return fuse_conv_layers(create_keras_cv_model(name, images.shape[-1], top_stride))(images)


def create_keras_cv_model(name: str, channels: int, top_stride: int) -> keras.Model:
    """Create the unfused KerasCV model, with outputs at strides 2, 4, ..., `top_stride`."""
    import keras_cv  # Slow to import, and not required to load a saved model.

    stack_count = top_stride.bit_length() - 2
    channel_counts, depths = YOLO_CONFIGS[name]
    backbone = keras_cv.models.YOLOV8Backbone(
        channel_counts[:stack_count],
        depths[:stack_count],
        include_rescaling=False,
        input_shape=(None, None, channels),
    )
    # KerasCV's "P1" has stride 4, like its "P2", so stride 2 comes from the stem.
    layer_names = ["stem_1"]
    layer_names += [backbone.pyramid_level_inputs[f"P{index + 2}"] for index in range(stack_count)]
    outputs = [backbone.get_layer(layer_name).output for layer_name in layer_names]
    return keras.Model(backbone.input, outputs, name="backbone")
