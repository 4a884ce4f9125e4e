"""The patch features of DINOv2-S (Oquab et al. 2023), computed in JAX."""

from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array
from safetensors.numpy import load_file

from pretraining.network import Weights
from pretraining.targets import CROP_SIZE

# One patch corresponds to one cell of the student at stride 16.
GRID_SIZE = CROP_SIZE // 16
FEATURE_BLOCKS = (8, 11)
WIDTH = 384

_PATCH_SIZE, _HEAD_COUNT, _NATIVE_GRID_SIZE = 14, 6, 37


def load_teacher(weights_path: Path) -> Weights:
    """Load the `model.safetensors` of `facebook/dinov2-small`, for a grid of `GRID_SIZE`."""
    weights = {name: jnp.asarray(value) for name, value in load_file(weights_path).items()}
    positions = weights["embeddings.position_embeddings"][0].astype(jnp.float32)
    grid = positions[1:].reshape(_NATIVE_GRID_SIZE, _NATIVE_GRID_SIZE, WIDTH)
    grid = jax.image.resize(grid, (GRID_SIZE, GRID_SIZE, WIDTH), "cubic", antialias=False)
    weights["embeddings.position_embeddings"] = jnp.vstack([positions[:1], grid.reshape(-1, WIDTH)])
    return {name: value.astype(jnp.bfloat16) for name, value in weights.items()}


def compute_teacher_features(weights: Weights, images: Array) -> Array:
    """Return the standardized outputs of `FEATURE_BLOCKS`, concatenated.

    Args:
        weights: The result of `load_teacher`.
        images: `(batch, height, width, 3)` RGB values from 0 to 1.

    Returns:
        `(batch, GRID_SIZE, GRID_SIZE, 2 * WIDTH)` features.
    """

    def apply_dense(name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"].reshape(-1, x.shape[-1]).T + weights[f"{name}.bias"]

    def apply_norm(name: str, x: Array) -> Array:
        return _standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    batch_size, size = len(images), _PATCH_SIZE * GRID_SIZE
    x = jax.image.resize(images, (batch_size, size, size, 3), "linear", antialias=False)
    x = (x - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225])
    x = x.astype(jnp.bfloat16).reshape(-1, GRID_SIZE, _PATCH_SIZE, GRID_SIZE, _PATCH_SIZE, 3)
    x = x.transpose(0, 1, 3, 5, 2, 4).reshape(batch_size, GRID_SIZE**2, -1)
    x = apply_dense("embeddings.patch_embeddings.projection", x)
    x = jnp.concatenate([weights["embeddings.cls_token"].repeat(batch_size, axis=0), x], axis=1)
    x += weights["embeddings.position_embeddings"]
    features = []
    for index in range(max(FEATURE_BLOCKS) + 1):
        block = f"encoder.layer.{index}"
        hidden = apply_norm(f"{block}.norm1", x)
        query, key, value = (
            apply_dense(f"{block}.attention.attention.{name}", hidden).reshape(
                batch_size, -1, _HEAD_COUNT, WIDTH // _HEAD_COUNT
            )
            for name in ("query", "key", "value")
        )
        implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
        hidden = jax.nn.dot_product_attention(query, key, value, implementation=implementation)
        hidden = apply_dense(f"{block}.attention.output.dense", hidden.reshape(x.shape))
        x += weights[f"{block}.layer_scale1.lambda1"] * hidden
        hidden = jax.nn.gelu(apply_dense(f"{block}.mlp.fc1", apply_norm(f"{block}.norm2", x)))
        x += weights[f"{block}.layer_scale2.lambda1"] * apply_dense(f"{block}.mlp.fc2", hidden)
        if index in FEATURE_BLOCKS:
            features.append(_standardize(x)[:, 1:])
    return jnp.concatenate(features, axis=-1).reshape(batch_size, GRID_SIZE, GRID_SIZE, -1)


def _standardize(x: Array) -> Array:
    return jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-6).astype(jnp.bfloat16)
