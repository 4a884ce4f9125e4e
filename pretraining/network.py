"""Run the Keras config of a keras-ese network in JAX, in training mode and in bfloat16."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# Keyed `<layer name>/<variable name>`.
type Weights = dict[str, Array]

_STATISTICS_MOMENTUM = 0.98


def apply_network(
    config: dict[str, Any], weights: Weights, statistics: Weights, images: Array
) -> tuple[dict[str, Array], Weights]:
    """Apply a functional model.

    Args:
        config: The result of the model's `get_config`.
        weights: The trainable variables.
        statistics: The moving means and variances of batch normalization.
        images: `(batch, height, width, 3)`.

    Returns:
        The first output of every layer, by name, and the updated `statistics`.
    """
    statistics = dict(statistics)

    def apply_model(model_config: dict[str, Any], inputs: Array) -> dict[str, list[Array]]:
        outputs: dict[str, list[Array]] = {}

        def resolve_argument(argument: Any) -> Any:
            if isinstance(argument, list):
                return [resolve_argument(element) for element in argument]
            layer_name, _, tensor_index = argument["config"]["keras_history"]
            return outputs[layer_name][tensor_index]

        for layer in model_config["layers"]:
            nodes = layer["inbound_nodes"]
            arguments = resolve_argument(nodes[0]["args"]) if nodes else [inputs]
            outputs[layer["name"]] = apply_layer(layer["class_name"], layer["config"], *arguments)
        return outputs

    def apply_layer(class_name: str, options: dict[str, Any], x: Any, y: Any = None) -> list[Array]:
        match class_name:
            case "InputLayer":
                return [x]
            case "Functional":
                outputs = apply_model(options, x)
                return [outputs[name][index] for name, _, index in options["output_layers"]]
            case "ConvUnit":
                return [_apply_conv_unit(options, weights, statistics, x)]
            case "Conv2D" if options["kernel_size"] == [1, 1]:
                return [apply_dense(weights, options["name"], x)]
            case "Split":
                return jnp.split(x, options["indices_or_sections"], options["axis"])
            case "Add":
                return [x + y]
            case "Concatenate":
                return [jnp.concatenate(x, options["axis"])]
            case "AddUpsampled":
                return [x + y.repeat(2, axis=1).repeat(2, axis=2)]
            case "MaxPooling2D":
                window, strides = (1, *options["pool_size"], 1), (1, *options["strides"], 1)
                return [jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, strides, "SAME")]
        raise ValueError(f"Unsupported layer: class_name={class_name}, name={options['name']}.")

    return {name: values[0] for name, values in apply_model(config, images).items()}, statistics


def apply_dense(weights: Weights, name: str, x: Array) -> Array:
    """Apply the dense layer or 1 x 1 convolution `name`, in the type of `x`."""
    kernel, bias = (
        weights[f"{name}/{variable}"].astype(x.dtype) for variable in ("kernel", "bias")
    )
    return x @ kernel.reshape(x.shape[-1], -1) + bias


def _apply_conv_unit(
    options: dict[str, Any], weights: Weights, statistics: Weights, x: Array
) -> Array:
    """Apply a `ConvUnit`, and update its entries in `statistics` in place."""
    name, size = options["name"], options["kernel_size"]
    kernel = weights[f"{name}/kernel"].reshape(size, size, -1, options["filters"]).astype(x.dtype)
    strides, padding = (options["strides"],) * 2, ((size // 2, size // 2),) * 2
    y = jax.lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    ).astype(jnp.float32)
    mean = y.mean(axis=(0, 1, 2))
    variance = jnp.maximum(jnp.square(y).mean(axis=(0, 1, 2)) - jnp.square(mean), 0)
    for key, value in ((f"{name}/mean", mean), (f"{name}/variance", variance)):
        statistics[key] = _STATISTICS_MOMENTUM * (statistics[key] - value) + value
    scale = weights[f"{name}/gamma"] * jax.lax.rsqrt(variance + options["epsilon"])
    y = (y - mean) * scale + weights[f"{name}/beta"]
    return (jax.nn.silu(y) if options["activation"] == "silu" else y).astype(x.dtype)
