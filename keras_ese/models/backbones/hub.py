"""Pretrained backbones from keras-hub, each with its preset's input normalization."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import keras

from keras_ese.common.extras import import_extra
from keras_ese.errors import ModelError
from keras_ese.layers.conv import ConvUnit
from keras_ese.models.backbones.conv_fusion import fuse_conv_layers, inline_mobilenet_blocks

IMAGENET_PRESETS = {
    "resnet18": "hf://timm/resnet18.a1_in1k",
    "resnet50": "hf://timm/resnet50.a1_in1k",
    "mobilenetv3": "hf://timm/mobilenetv3_large_100.ra_in1k",
}

_PROBE_IMAGE_SIZE = 256
_PRETRAINED_MODEL_NAME = "pretrained"
# Layers up to this stride detect only edges and textures, and are the most expensive to train.
_MAX_FROZEN_STRIDE = 4


def is_hub_preset(name: str) -> bool:
    """Return whether `name` is a preset's directory or URI, such as `hf://timm/resnet18.a1_in1k`."""
    return "://" in name or Path(name, "config.json").is_file()


def build_hub_backbone(
    preset: str, images: keras.KerasTensor, top_stride: int
) -> dict[int, keras.KerasTensor]:
    """Build a pretrained backbone on `images`.

    Args:
        preset: The URI or directory of a keras-hub preset.
        images: `(batch, height, width, channels)`, normalized to the range 0 to 1.
        top_stride: The coarsest stride to build.

    Returns:
        The feature maps by stride, from 2 to `top_stride`. A small, randomly initialized stem
        supplies the fine levels that the preset lacks.

    Raises:
        ModelError: If the preset cannot be loaded or has no suitable feature pyramid.
    """
    backbone, scale, offset = _load_preset(preset)
    outputs = _get_outputs_by_stride(backbone, preset, top_stride)
    model = keras.Model(backbone.input, list(outputs.values()), name=_PRETRAINED_MODEL_NAME)
    model = fuse_conv_layers(inline_mobilenet_blocks(model))
    for stride, output in zip(outputs, model.outputs, strict=True):
        if stride <= _MAX_FROZEN_STRIDE:
            keras.Model(model.input, output).trainable = False
    feature_maps = model(keras.layers.Rescaling(scale, offset)(_convert_to_rgb(images)))
    pyramid = dict(zip(outputs, feature_maps, strict=True))
    x, stride = images, 2
    while stride not in pyramid:
        x = ConvUnit(8 * stride, 3, 2, name=f"stem_{stride}")(x)
        pyramid[stride] = x
        stride *= 2
    return pyramid


def get_pretrained_layer_names(network: keras.Model) -> list[str]:
    """Return the names of the layers in `network` whose weights came from a preset."""
    models = [layer for layer in network.layers if layer.name == _PRETRAINED_MODEL_NAME]
    return [layer.name for model in models for layer in model.layers if layer.weights]


def _convert_to_rgb(images: keras.KerasTensor) -> keras.KerasTensor:
    """Repeat one channel. Project any other count with weights that start as the channels' mean."""
    channel_count = images.shape[-1]
    if channel_count in (1, 3):
        return images if channel_count == 3 else keras.layers.Concatenate()([images] * 3)
    initializer = keras.initializers.Constant(1 / channel_count)
    return keras.layers.Conv2D(3, 1, kernel_initializer=initializer, name="to_rgb")(images)


def _load_preset(preset: str) -> tuple[keras.Model, Any, Any]:
    """Load the backbone, and the scale and offset that map the range 0 to 1 to its input."""
    keras_hub = import_extra("keras_hub", "hub")
    try:
        with redirect_stdout(io.StringIO()):  # Some weight converters print every weight's name.
            backbone = keras_hub.models.Backbone.from_preset(preset)
            converter = keras_hub.layers.ImageConverter.from_preset(preset)
    except Exception as error:  # Each model hub raises its own exception types.
        reason = str(error).strip().splitlines()[0][:300]
        raise ModelError(
            f"backbone={preset!r} cannot be loaded as a keras-hub preset: {reason}"
        ) from error
    scale = 255 * keras.ops.convert_to_numpy(converter.scale or 1.0).astype(float)
    return backbone, scale.tolist(), converter.offset or 0.0


def _get_outputs_by_stride(
    backbone: keras.Model, preset: str, top_stride: int
) -> dict[int, keras.KerasTensor]:
    """Return the backbone's last feature map at each stride up to `top_stride`."""
    if isinstance(backbone, import_extra("keras_hub", "hub").models.MobileNetBackbone):
        blocks = [layer for layer in backbone.layers if layer.name.startswith("block")]
        outputs = [block.output for block in blocks[:-1]]  # The last only feeds a classifier.
    else:
        outputs = list((getattr(backbone, "pyramid_outputs", None) or {}).values())
    outputs = [output for output in outputs if output.ndim == 4]
    pyramid = {}
    if outputs and backbone.input.shape[1] is None:
        # Level names do not reliably indicate strides, so infer the strides from output shapes.
        probe = keras.KerasTensor((1, _PROBE_IMAGE_SIZE, _PROBE_IMAGE_SIZE, 3))
        specs = keras.tree.flatten(keras.Model(backbone.input, outputs).compute_output_spec(probe))
        for spec, output in zip(specs, outputs, strict=True):
            pyramid[round(_PROBE_IMAGE_SIZE / spec.shape[1])] = output
    if not {8, 16, top_stride} <= set(pyramid):
        raise ModelError(
            f"backbone={preset!r} has no feature pyramid at strides 8 to {top_stride} for inputs "
            "of variable size. Use a convolutional backbone, such as 'resnet18'."
        )
    return {stride: pyramid[stride] for stride in sorted(pyramid) if stride <= top_stride}
