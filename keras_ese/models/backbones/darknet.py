"""YOLOv3's Darknet backbones (Redmon and Farhadi 2018)."""

import keras

from keras_ese.layers.conv import ConvUnit

# The stem's channel count, and the number of residual blocks at each stride. `None` selects max
# pooling without residual blocks.
DARKNET_CONFIGS = {
    "darknet53": (32, (1, 2, 8, 8, 4)),
    "darknet_slim": (8, (1, 1, 2, 2, 1)),
    "darknet_tiny": (16, None),
}


def build_darknet_backbone(
    name: str, images: keras.KerasTensor, top_stride: int
) -> list[keras.KerasTensor]:
    """Build a Darknet backbone on `images`.

    Args:
        name: A key of `DARKNET_CONFIGS`.
        images: `(batch, height, width, channels)`.
        top_stride: The coarsest stride to build.

    Returns:
        The feature maps at strides 2, 4, ..., `top_stride`.
    """
    filters, block_counts = DARKNET_CONFIGS[name]
    x = _create_conv("stem", filters, 3)(images)
    feature_maps = []
    for level in range(top_stride.bit_length() - 1):
        filters *= 2
        if block_counts is None:
            x = keras.layers.MaxPooling2D()(x)
            x = _create_conv(f"{level}", filters, 3)(x)
        else:
            x = _create_conv(f"{level}", filters, 3, stride=2)(x)
            for block in range(block_counts[level]):
                residual = _create_conv(f"{level}_{block}_narrow", filters // 2, 1)(x)
                residual = _create_conv(f"{level}_{block}_wide", filters, 3)(residual)
                x = keras.layers.Add()([x, residual])
        feature_maps.append(x)
    if block_counts is None:
        x = keras.layers.MaxPooling2D(2, 1, "same")(x)
        feature_maps[-1] = _create_conv("top", 2 * filters, 3)(x)
    return feature_maps


def _create_conv(name: str, filters: int, kernel_size: int, stride: int = 1) -> ConvUnit:
    return ConvUnit(filters, kernel_size, stride, "leaky", name=f"darknet_{name}")
