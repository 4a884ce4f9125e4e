"""Store the patch features of DINOv2-S for each shard, reduced by principal component analysis."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from transformers import Dinov2Model

from pretraining.shards import decode_images

GRID_SIZE, COMPONENT_COUNT = 12, 192

_FEATURE_BLOCKS = (9, 12)
_BATCH_SIZE, _FITTED_IMAGE_COUNT = 8, 512


@torch.inference_mode()
def compute_features(model: Dinov2Model, images: np.ndarray) -> np.ndarray:
    """Return `(images, GRID_SIZE, GRID_SIZE, channels)` standardized features of RGB bytes."""
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    size = GRID_SIZE * model.config.patch_size
    batches = []
    for batch in torch.from_numpy(images).split(_BATCH_SIZE):
        pixels = ((batch / 255 - mean) / deviation).permute(0, 3, 1, 2)
        pixels = functional.interpolate(pixels, (size, size), mode="bilinear", antialias=True)
        states = model(pixels, output_hidden_states=True).hidden_states
        patches = [states[block][:, 1:] for block in _FEATURE_BLOCKS]
        batches.append(torch.cat([functional.layer_norm(x, x.shape[-1:]) for x in patches], -1))
    return torch.cat(batches).reshape(len(images), GRID_SIZE, GRID_SIZE, -1).numpy()


def fit_projection(features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean at each position, the deviation of each channel, and the components."""
    # The mean at each position removes the teacher's position embedding.
    mean = features.mean(axis=0)
    rows = (features - mean).reshape(-1, features.shape[-1])
    deviation = rows.std(axis=0)
    variances, components = np.linalg.eigh(np.cov(rows / deviation, rowvar=False))
    # The scale gives the projected features a mean variance of 1.
    components = components[:, -COMPONENT_COUNT:] / np.sqrt(variances[-COMPONENT_COUNT:].mean())
    return mean, deviation, components.astype(np.float32)


def write_features(shard_paths: list[Path]) -> None:
    """Write `<shard>.features.npy`, of shape `(images, GRID_SIZE, GRID_SIZE, COMPONENT_COUNT)`."""
    model = Dinov2Model.from_pretrained("facebook/dinov2-small")
    sample = decode_images(shard_paths[0])[:_FITTED_IMAGE_COUNT]
    mean, deviation, components = fit_projection(compute_features(model, sample))
    for shard_path in shard_paths:
        images = decode_images(shard_path)
        chunks = [
            np.float16((compute_features(model, chunk) - mean) / deviation @ components)
            for chunk in np.array_split(images, 1 + len(images) // _FITTED_IMAGE_COUNT)
        ]
        np.save(shard_path.with_suffix(".features.npy"), np.concatenate(chunks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shard_paths", type=Path, nargs="+")
    write_features(**vars(parser.parse_args()))
