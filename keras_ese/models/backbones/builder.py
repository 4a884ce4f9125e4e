"""Selection of a backbone by name."""

import keras

from keras_ese.common.validation import validate_choice
from keras_ese.models.backbones.darknet import DARKNET_CONFIGS, build_darknet_backbone
from keras_ese.models.backbones.hub import IMAGENET_PRESETS, build_hub_backbone, is_hub_preset
from keras_ese.models.backbones.yolo import YOLO_CONFIGS, build_yolo_backbone


def build_backbone(
    name: str, images: keras.KerasTensor, top_stride: int, pretrained: bool = True
) -> dict[int, keras.KerasTensor]:
    """Build a backbone on `images`.

    Args:
        name: A built-in backbone's name, or the URI or directory of a keras-hub preset.
        images: `(batch, height, width, 1 or 3)`, normalized to the range 0 to 1.
        top_stride: The coarsest stride to build, 16 or 32.
        pretrained: Whether a keras-hub backbone gets the weights of its preset.

    Returns:
        The feature maps by stride, from 2 to `top_stride`.

    Raises:
        ConfigError: If `name` is unknown.
        ModelError: If a preset cannot be loaded or has no suitable feature pyramid.
    """
    if is_hub_preset(name):
        return build_hub_backbone(IMAGENET_PRESETS.get(name, name), images, top_stride, pretrained)
    validate_choice("backbone", name, [*YOLO_CONFIGS, *DARKNET_CONFIGS, *IMAGENET_PRESETS])
    build = build_yolo_backbone if name in YOLO_CONFIGS else build_darknet_backbone
    feature_maps = build(name, images, top_stride)
    return {2**level: feature_map for level, feature_map in enumerate(feature_maps, start=1)}
