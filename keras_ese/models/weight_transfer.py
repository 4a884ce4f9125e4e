"""Initialization of a model from another model's weights, for fine-tuning."""

import hashlib
from typing import TYPE_CHECKING

import keras
import numpy as np

from keras_ese.layers.conv import ConvUnit
from keras_ese.models.network import iterate_layers

if TYPE_CHECKING:
    from keras_ese.segmenter import Segmenter


def transfer_weights(source: Segmenter, target: Segmenter) -> None:
    """Copy each weight of `source` that has the same name, shape and meaning in `target`.

    The shape head is copied only if the codecs are equal, and the classification head only for
    classes that both models have. All other weights of `target` keep their values.
    """
    source_layers = {layer.name: layer for layer in iterate_layers(source.network) if layer.weights}
    channel_counts = source.options.channels, target.options.channels
    for layer in iterate_layers(target.network):
        if layer.weights and layer.name in source_layers:
            weights = source_layers[layer.name].get_weights()
            _set_weights_if_compatible(
                layer, _adapt_input_channels(weights, layer, *channel_counts)
            )
    if source.snap is not None and target.snap is not None:
        _set_weights_if_compatible(target.snap, source.snap.get_weights())
    if (
        type(source.detector) is type(target.detector)
        and source.detector.anchors_per_cell == target.detector.anchors_per_cell
    ):
        _transfer_head_weights(source, target)
        _transfer_class_weights(source, target)


def compute_kernel_digest(model: keras.Model) -> str:
    """Hash the kernels of `model`, to detect whether training has changed them."""
    # Vectors are omitted, because reading a normalization statistic synchronizes all workers.
    kernels = [weight.numpy() for weight in model.weights if weight.ndim > 1]
    return hashlib.sha256(b"".join(kernel.tobytes() for kernel in kernels)).hexdigest()


def _transfer_head_weights(source: Segmenter, target: Segmenter) -> None:
    """Copy the detector's layers, except for the classification head."""
    source_layers = {layer.name: layer for layer in source.detector.get_head_layers()}
    for layer in target.detector.get_head_layers():
        if layer is target.detector.classes:
            continue
        if layer is not target.detector.shape or source.codec == target.codec:
            _set_weights_if_compatible(layer, source_layers[layer.name].get_weights())


def _transfer_class_weights(source: Segmenter, target: Segmenter) -> None:
    """Copy the classification head's columns for the classes that both models have."""
    source_head, target_head = source.detector.classes, target.detector.classes
    if source_head.kernel.shape[0] != target_head.kernel.shape[0]:
        return
    source_labels = source.info.map_class_names(target.info.class_names)
    for source_weight, weight in zip(source_head.weights, target_head.weights, strict=True):
        trained = source_weight.numpy().reshape(-1, source.detector.num_classes)[:, source_labels]
        initial = weight.numpy().reshape(trained.shape)
        weight.assign(np.where(source_labels >= 0, trained, initial).reshape(weight.shape))


def _adapt_input_channels(
    weights: list[np.ndarray], layer: keras.Layer, source_channels: int, target_channels: int
) -> list[np.ndarray]:
    """Convert an input kernel to `target_channels`, preserving its response to a gray image."""
    if source_channels == target_channels or not isinstance(layer, ConvUnit):
        return weights
    tap_count = layer.kernel_size**2
    expected_shapes = [(tap_count * n, layer.filters) for n in (source_channels, target_channels)]
    if [weights[0].shape, tuple(layer.kernel.shape)] != expected_shapes:
        return weights
    gray_kernel = weights[0].reshape(tap_count, source_channels, -1).sum(axis=1)
    return [gray_kernel.repeat(target_channels, axis=0) / target_channels, *weights[1:]]


def _set_weights_if_compatible(layer: keras.Layer, weights: list[np.ndarray]) -> None:
    if [weight.shape for weight in weights] == [tuple(weight.shape) for weight in layer.weights]:
        layer.set_weights(weights)
