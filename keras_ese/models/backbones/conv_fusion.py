"""Conversion of a KerasCV or keras-hub backbone to a functional model of `ConvUnit` layers."""

from typing import Any, NamedTuple

import keras

from keras_ese.layers.conv import ConvUnit
from keras_ese.models.keras_internals import get_consumers, get_producer, is_mobilenet_block

_FUSABLE_ACTIVATIONS = {keras.activations.silu: "silu", keras.activations.relu: "relu"}


class _ConvChain(NamedTuple):
    """Consecutive layers that one `ConvUnit` can replace."""

    padding: keras.layers.ZeroPadding2D | None
    conv: keras.layers.Conv2D
    batch_norm: keras.layers.BatchNormalization
    activation: keras.layers.Activation | None


def inline_mobilenet_blocks(model: keras.Model) -> keras.Model:
    """Replace keras-hub's MobileNet blocks by the built-in layers that they contain.

    This exposes their grouped convolutions to `fuse_conv_layers`. Keras would otherwise run those
    through XLA, which recompiles for each image size.

    Returns:
        A copy of `model` with the same weights, or `model` itself if it has no such blocks.
    """

    def call_layer(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        return layer.call(args[0]) if is_mobilenet_block(layer) else layer(*args, **kwargs)

    if not any(map(is_mobilenet_block, model.layers)):
        return model
    while any(map(is_mobilenet_block, model.layers)):
        model = keras.models.clone_model(
            model, clone_function=lambda layer: layer, call_function=call_layer
        )
    # Fusion requires layers that were called exactly once, so create new ones.
    clone = keras.models.clone_model(model)
    for layer in clone.layers:
        if layer.weights:
            layer.set_weights(model.get_layer(layer.name).get_weights())
    return clone


def fuse_conv_layers(model: keras.Model) -> keras.Model:
    """Replace each chain of padding, convolution, batch norm and activation by a `ConvUnit`.

    Args:
        model: A functional model in which each layer was called once.

    Returns:
        A model that computes the same function. It shares its unfused layers with `model`.
    """
    conv_units: dict[keras.Layer, ConvUnit] = {}
    fused_layers: set[keras.Layer] = set()
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization) and (chain := _match_chain(layer)):
            conv_units[layer] = _create_conv_unit(chain)
            fused_layers.update(chain)

    def call_layer(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if layer in conv_units:
            return conv_units[layer](args[0])
        return args[0] if layer in fused_layers else layer(*args, **kwargs)

    return keras.models.clone_model(
        model, clone_function=lambda layer: layer, call_function=call_layer
    )


def _get_exclusive_producer(layer: keras.Layer) -> Any:
    """Return the operation that feeds `layer`, or `None` if it has other consumers."""
    producer = get_producer(layer.input)
    return producer if len(get_consumers(producer)) == 1 else None


def _match_chain(batch_norm: keras.layers.BatchNormalization) -> _ConvChain | None:
    """Return the fusable chain around `batch_norm`, if there is one."""
    conv = _get_exclusive_producer(batch_norm)
    if type(conv) is not keras.layers.Conv2D or conv.use_bias:
        return None
    is_depthwise = conv.groups == conv.filters == conv.input.shape[-1]
    if conv.groups != 1 and not is_depthwise:
        return None
    radius = conv.kernel_size[0] // 2
    if conv.kernel_size != (2 * radius + 1,) * 2 or conv.dilation_rate != (1, 1):
        return None

    padding = _get_exclusive_producer(conv)
    symmetric_padding = ((radius, radius), (radius, radius))
    if not isinstance(padding, keras.layers.ZeroPadding2D) or padding.padding != symmetric_padding:
        padding = None
    if conv.padding == "valid":
        is_centered = padding is not None or radius == 0
    else:
        is_centered = padding is None and (conv.strides == (1, 1) or radius == 0)
    if not is_centered:
        return None

    consumers = get_consumers(batch_norm)
    has_fusable_activation = (
        len(consumers) == 1
        and isinstance(consumers[0], keras.layers.Activation)
        and consumers[0].activation in _FUSABLE_ACTIVATIONS
    )
    return _ConvChain(padding, conv, batch_norm, consumers[0] if has_fusable_activation else None)


def _create_conv_unit(chain: _ConvChain) -> ConvUnit:
    """Create a `ConvUnit` with the chain's weights and the name of its last layer."""
    _, conv, batch_norm, activation = chain
    conv_unit = ConvUnit(
        conv.filters,
        conv.kernel_size[0],
        conv.strides[0],
        _FUSABLE_ACTIVATIONS[activation.activation] if activation else None,
        batch_norm.epsilon,
        depthwise=conv.groups > 1,
        name=(activation or batch_norm).name,
    )
    conv_unit.build(conv.input.shape)
    kernel = conv.get_weights()[0].reshape(-1, conv.filters)
    conv_unit.set_weights([kernel, *batch_norm.get_weights()])
    return conv_unit
