"""One network under training: its state, its loss and its optimizer step."""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pretraining import teacher
from pretraining.losses import ShapeBasis, compute_losses
from pretraining.network import Weights, apply_dense, apply_network
from pretraining.settings import STRIDES
from pretraining.targets import Targets

# The weight of the distillation loss at each stride of the neck.
_DISTILLATION_WEIGHTS = {16: 4.0, 8: 2.0}
_PROJECTOR_WIDTH = 512
_MOMENTUM, _VARIANCE_MOMENTUM, _WEIGHT_DECAY = 0.9, 0.99, 0.05


class Batch(NamedTuple):
    images: Array
    targets: Targets
    teacher_features: Array
    key: Array


class State(NamedTuple):
    weights: Weights
    statistics: Weights
    momenta: Weights
    variances: Weights


class Student:
    """The network `name` that `pretraining.models` wrote to `input_directory`."""

    def __init__(self, input_directory: Path, name: str) -> None:
        self.name = name
        config = json.loads((input_directory / f"{name}.json").read_text())
        weights = dict(np.load(input_directory / f"{name}.npz"))
        statistic_names = [key for key in weights if key.endswith(("/mean", "/variance"))]
        statistics = {key: weights.pop(key) for key in statistic_names}
        rng = np.random.default_rng(0)
        for stride in _DISTILLATION_WEIGHTS:
            shapes = {
                "hidden": (len(weights[f"neck_{stride}/beta"]), _PROJECTOR_WIDTH),
                "projection": (_PROJECTOR_WIDTH, len(teacher.FEATURE_BLOCKS) * teacher.WIDTH),
            }
            for layer, shape in shapes.items():
                weights[f"projector_{layer}_{stride}/kernel"] = rng.normal(
                    0, shape[0] ** -0.5, shape
                )
                weights[f"projector_{layer}_{stride}/bias"] = np.zeros(shape[1])
        zeros = jax.tree.map(np.zeros_like, weights)
        self.state = jax.tree.map(
            lambda value: jnp.array(np.float32(value)), State(weights, statistics, zeros, zeros)
        )
        shape_basis = ShapeBasis(**np.load(input_directory / "shape_basis.npz"))
        self._update = jax.jit(partial(_update_state, config, shape_basis), donate_argnums=0)
        self.losses: dict[str, Array] = {}

    def train_step(self, batch: Batch, learning_rate: float) -> None:
        """Update `state` and `losses` from one batch."""
        self.state, self.losses = self._update(self.state, batch, np.float32(learning_rate))

    def save_weights(self, output_directory: Path) -> None:
        """Write `<name>.npz`, without the projectors, and with matrices in float16."""
        arrays: dict[str, Any] = {
            key: np.asarray(value).astype(np.float16 if value.ndim > 1 else np.float32)
            for key, value in (self.state.weights | self.state.statistics).items()
            if not key.startswith("projector")
        }
        np.savez(output_directory / f"{self.name}.npz", **arrays)


def _compute_loss(
    weights: Weights, statistics: Weights, config: Any, shape_basis: ShapeBasis, batch: Batch
) -> tuple[Array, tuple[Weights, dict[str, Array]]]:
    batch_size = len(batch.images)
    maps, statistics = apply_network(config, weights, statistics, batch.images)
    levels = [maps[f"head0_{stride}"] for stride in STRIDES]
    features = jnp.hstack([level.reshape(batch_size, -1, level.shape[-1]) for level in levels])
    image_losses = jax.vmap(partial(compute_losses, weights, shape_basis))(
        jax.random.split(batch.key, batch_size), features, maps["output_field"], batch.targets
    )
    instance_count = jnp.maximum(jnp.sum(batch.targets.labels >= 0), 1)
    losses = {name: values.sum() / instance_count for name, values in image_losses.items()}
    for stride, loss_weight in _DISTILLATION_WEIGHTS.items():
        grid_shape = (teacher.GRID_SIZE, 16 // stride) * 2
        x = maps[f"neck_{stride}"]
        x = x.reshape(batch_size, *grid_shape, -1).mean(axis=(2, 4))
        x = jax.nn.silu(apply_dense(weights, f"projector_hidden_{stride}", x))
        x = apply_dense(weights, f"projector_projection_{stride}", x).astype(jnp.float32)
        losses[f"distillation_{stride}"] = loss_weight * jnp.mean((x - batch.teacher_features) ** 2)
    return jnp.stack(list(losses.values())).sum(), (statistics, losses)


def _update_state(
    config: Any, shape_basis: ShapeBasis, state: State, batch: Batch, learning_rate: Array
) -> tuple[State, dict[str, Array]]:
    """Take one step of Muon for the hidden kernels, and of Adam for the other variables."""
    gradients, (statistics, losses) = jax.grad(_compute_loss, has_aux=True)(
        state.weights, state.statistics, config, shape_basis, batch
    )
    updated = State({}, statistics, {}, {})
    for name, weight in state.weights.items():
        gradient = gradients[name]
        momentum = _MOMENTUM * (state.momenta[name] - gradient) + gradient
        variance = state.variances[name]
        if weight.ndim == 2 and "output_" not in name:
            nesterov = _MOMENTUM * (momentum - gradient) + gradient
            update = _orthogonalize(nesterov) + _WEIGHT_DECAY * weight
        else:
            variance = _VARIANCE_MOMENTUM * (variance - gradient**2) + gradient**2
            update = momentum / (jnp.sqrt(variance) + 1e-8)
        updated.weights[name] = weight - learning_rate * update
        updated.momenta[name], updated.variances[name] = momentum, variance
    return updated, losses


def _orthogonalize(matrix: Array) -> Array:
    """Apply Muon's Newton-Schulz iteration, and scale the result to the RMS of an Adam update."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix / (jnp.linalg.norm(matrix) + 1e-7)).astype(jnp.bfloat16)
    x = x.T if is_tall else x
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return (x.T if is_tall else x).astype(jnp.float32) * 0.2 * max(matrix.shape) ** 0.5
