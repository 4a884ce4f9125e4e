"""Necks: networks from a backbone's feature pyramid to the inputs of a detector.

Fine-tuning copies weights by layer name, so the names here must match those in stored models.
"""

from collections.abc import Sequence

import keras

from keras_ese.layers.conv import AddUpsampled, ConvUnit

# Feature maps by stride.
type Pyramid = dict[int, keras.KerasTensor]
# Feature maps by name, `<kind>_<stride>`.
type NetworkOutputs = dict[str, keras.KerasTensor]


def build_light_neck(
    pyramid: Pyramid, min_stride: int, min_head_stride: int, width: int
) -> Pyramid:
    """Build a narrow top-down pathway.

    Args:
        pyramid: The backbone's feature maps.
        min_stride: The finest stride to build.
        min_head_stride: The finest stride that the detector reads. Finer levels only feed the
            refinement field.
        width: The channel count of the detector's inputs.

    Returns:
        The merged feature maps, from `min_stride` up.
    """
    merged: Pyramid = {}
    for stride in _get_top_down_strides(pyramid, min_stride):
        x = pyramid[stride]
        # Fine levels have many cells, so they get few channels.
        base_filters = 8 * stride if stride >= min_head_stride else 16
        filters = min(x.shape[-1], base_filters * max(1, width // 64), 2 * width)
        if stride == min_head_stride:
            filters = min(filters, width)
        if (coarse := merged.get(2 * stride)) is not None:
            if filters != x.shape[-1]:
                x = ConvUnit(filters, name=f"lateral_{stride}")(x)
            coarse = ConvUnit(filters, activation=None, name=f"reduce_{stride}")(coarse)
            x = AddUpsampled(name=f"merge_{stride}")(x, coarse)
            x = ConvUnit(filters, 3, name=f"neck_{stride}")(x)
        merged[stride] = x
    return merged


def build_yolo_neck(
    pyramid: Pyramid, strides: Sequence[int], width: int, depth: int
) -> NetworkOutputs:
    """Build YOLOv3's neck.

    Args:
        pyramid: The backbone's feature maps.
        strides: The output strides, in ascending order.
        width: The channel count of the outputs.
        depth: The number of pairs of a wide 3x3 and a narrow 1x1 convolution at each level.

    Returns:
        A feature map named `features_<stride>` for each stride.
    """

    def create_conv(name: str, filters: int, kernel_size: int) -> ConvUnit:
        return ConvUnit(filters, kernel_size, activation="leaky", name=f"yolo_{name}")

    outputs, route = {}, None
    for stride in _get_top_down_strides(pyramid, strides[0]):
        filters = width * stride // (2 * strides[0])
        # A 1x1 convolution of a concatenation equals the sum of 1x1 convolutions of its parts.
        x = ConvUnit(filters, activation=None, name=f"yolo_lateral_{stride}")(pyramid[stride])
        if route is not None:
            route = create_conv(f"route_{stride}", filters, 1)(route)
            x = AddUpsampled(name=f"yolo_merge_{stride}")(x, route)
        for index in range(depth):
            x = create_conv(f"wide{index}_{stride}", 2 * filters, 3)(x)
            x = create_conv(f"narrow{index}_{stride}", filters, 1)(x)
        route = x
        if stride in strides:
            outputs[f"features_{stride}"] = create_conv(f"head_{stride}", width, 3)(x)
    return outputs


def build_fpn(
    pyramid: Pyramid, strides: Sequence[int], width: int, tower_depths: dict[str, int]
) -> NetworkOutputs:
    """Build a feature pyramid network (Lin et al. 2017), with towers that all levels share.

    Args:
        pyramid: The backbone's feature maps.
        strides: The output strides, in ascending order. They may exceed the backbone's.
        width: The channel count of all layers.
        tower_depths: The number of convolutions in each tower, by kind.

    Returns:
        A feature map named `<kind>_<stride>` for each tower and stride.
    """

    def create_conv(
        name: str, kernel_size: int, stride: int = 1, activation: str | None = None
    ) -> ConvUnit:
        return ConvUnit(width, kernel_size, stride, activation, normalize=False, name=name)

    fpn_maps, merged = {}, None
    for stride in _get_top_down_strides(pyramid, strides[0]):
        x = create_conv(f"fpn_lateral_{stride}", 1)(pyramid[stride])
        merged = x if merged is None else AddUpsampled(name=f"fpn_merge_{stride}")(x, merged)
        if stride in strides or stride == max(pyramid):
            fpn_maps[stride] = create_conv(f"fpn_{stride}", 3)(merged)
    while (stride := max(fpn_maps)) < strides[-1]:
        fpn_maps[2 * stride] = create_conv(f"fpn_{2 * stride}", 3, stride=2)(fpn_maps[stride])
    outputs = {}
    for kind, depth in tower_depths.items():
        tower = [
            create_conv(f"{kind}_tower_{index}", 3, activation="relu") for index in range(depth)
        ]
        for stride in strides:
            x = fpn_maps[stride]
            for layer in tower:
                x = layer(x)
            outputs[f"{kind}_{stride}"] = x
    return outputs


def _get_top_down_strides(pyramid: Pyramid, min_stride: int) -> list[int]:
    return sorted((stride for stride in pyramid if stride >= min_stride), reverse=True)
