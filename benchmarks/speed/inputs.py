"""Prepare the images and the keras-ese models that are timed."""

import functools
from pathlib import Path

import cv2
import numpy as np

import keras_ese as ese
from keras_ese.shapes.masks import decode_rles

FORMATS = ("savedmodel", "openvino", "onnx")


def select_photos(data_directory: Path, count: int) -> list[Path]:
    """Select COCO photos of one size, so that a peer can have an export of just that size."""
    samples = ese.Dataset.load(data_directory / "coco", "val")
    return [sample.path for sample in samples if (sample.height, sample.width) == (480, 640)][
        :count
    ]


@functools.cache
def _load_patches(data_directory: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return contrast-stretched 128-pixel squares of the test nuclei, with their label images."""
    patches = []
    for sample in ese.Dataset.load(data_directory / "nuclei", "test"):
        image, masks = sample.image()[..., 0], decode_rles(sample.rles())
        low, high = np.percentile(image, [1, 99.9])
        image = np.uint8(np.clip((image - low) / (high - low), 0, 1) * 255)
        ids = masks.argmax(axis=0) + masks.any(axis=0)
        for row, column in np.ndindex(sample.height // 128, sample.width // 128):
            square = np.s_[128 * row : 128 * (row + 1), 128 * column : 128 * (column + 1)]
            patches.append((image[square], ids[square]))
    return patches


def make_mosaic(
    data_directory: Path, side: int, object_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a square image of slightly more than `object_count` nuclei, and its label image."""
    grid_size, patches = -(-side // 128), _load_patches(data_directory)
    counts = np.array([len(np.unique(ids)) - 1 for _, ids in patches])
    candidates = np.argsort(np.abs(counts - 1.15 * object_count / grid_size**2), kind="stable")[:40]
    patch_indices = np.random.default_rng(seed).choice(candidates, (grid_size, grid_size))
    image = np.block([[patches[index][0] for index in row] for row in patch_indices])
    ids = np.block([[patches[index][1] for index in row] for row in patch_indices])
    cell_indices = (
        np.arange(grid_size**2).reshape(grid_size, grid_size).repeat(128, 0).repeat(128, 1)
    )
    ids = np.unique(np.where(ids > 0, ids + 1000 * cell_indices, 0), return_inverse=True)[1]
    return image[:side, :side], ids.astype(np.int32)[:side, :side]


def write_mosaics(
    data_directory: Path, directory: Path, side: int, object_count: int, count: int
) -> list[Path]:
    """Write PNG files, each with its labels beside it."""
    files = [directory / f"nuclei-{side}-{object_count}-{seed}.png" for seed in range(count)]
    for seed, file in enumerate(files):
        image, ids = make_mosaic(data_directory, side, object_count, seed)
        cv2.imwrite(str(file), image)
        np.save(file.with_suffix(".npy"), ids)
    return files


def export_models(data_directory: Path, directory: Path) -> None:
    """Export the models `photos`, `boxes` and `nuclei` in every format, unless they exist."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in ("photos", "boxes", "nuclei"):
        if not (directory / name).exists():
            model_path = directory / f"{name}.keras"
            if name != "nuclei" and not model_path.exists():
                _build_photo_model(data_directory, name == "boxes").save(model_path)
            model = ese.load(model_path if model_path.exists() else name)
            for format in FORMATS:
                model.export(directory / name / format, format)


def _build_photo_model(data_directory: Path, boxes_only: bool):
    """Build the default model for carparts, with COCO's classes and `long_side=640`."""
    import tensorflow as tf

    default_model = ese.Segmenter.for_dataset(ese.Dataset.load(data_directory / "carparts"))
    coco = ese.Dataset.load(data_directory / "coco", "val")
    codec = default_model.codec
    options = dict(default_model.options) | {"long_side": 640, "pretrained": False}
    if boxes_only:
        codec, options["snap_steps"] = ese.Codec.fit(coco, "box"), 0
    model = ese.Segmenter.for_dataset(coco, codec, **options)
    model.fit(model.batches(coco, batch_size=1, steps_per_epoch=1), verbose=0)  # For `export`.
    # The weights stay random, as the peers' do, and batch normalisation is set from real images.
    update_statistics = tf.function(lambda images: model(images, training=True))
    for images, _ in model.batches(coco, batch_size=1, crop_size=256, steps_per_epoch=100):
        update_statistics(images)
    if model.snap:
        # With every quality estimate at 1, the threshold for 10 objects decodes only those 10.
        model.snap.quality_kernel.assign(
            9.0 * (np.indices(model.snap.quality_kernel.shape)[0] < model.detector.feature_width)
        )
    return model
