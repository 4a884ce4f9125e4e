"""An end-to-end demo on synthetic images, which uses the public API."""

import itertools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import skimage.data
from PIL import Image

from keras_ese.data import Dataset
from keras_ese.data.synthetic import draw_scenes
from keras_ese.evaluation.evaluator import evaluate
from keras_ese.imaging.figures import save_titled_images
from keras_ese.loading import load
from keras_ese.segmenter import Segmenter
from keras_ese.training.validation import MaskAP
from retrieval import ShapeIndex, plot_matches

logger = logging.getLogger(__name__)

_IMAGE_SIZE = 128


def run_demo(
    parent_directory: Path, steps: int, on_progress: Callable[[float, str], None]
) -> dict[str, Any]:
    """Train, export, segment, index and search on synthetic images, and run a preset on a photo.

    Args:
        parent_directory: The outputs are written to a new numbered subdirectory of it.
        steps: The number of training steps.
        on_progress: Called after each step with the completed fraction and a status message.

    Returns:
        The mask AP on unseen images, the numbers of indexed shapes and detected coins, and the
        paths of the export and the summary image.
    """
    output_directory = _create_numbered_directory(parent_directory)

    logger.info("1/4 Training a model on synthetic images")
    model = _train_model(steps, on_progress)

    logger.info("2/4 Exporting a SavedModel, and segmenting new images with it")
    export_path = model.export(output_directory / "export")
    exported_model = load(export_path)
    test_data = draw_scenes(40, _IMAGE_SIZE, seed=1)
    image_paths = _save_images(test_data, output_directory / "images")
    predictions = exported_model.segment(image_paths)

    logger.info("3/4 Indexing the shape coefficients, and searching the index")
    query = max(predictions, key=lambda instances: (len(set(instances.names)), len(instances)))
    index_path = output_directory / "shapes.index"
    with ShapeIndex(index_path, descriptor="coefficients", codec=model.codec) as index:
        for path, instances in zip(image_paths, predictions, strict=True):
            if instances is not query:
                index.add(instances, source=path)
        shape_count = len(index)
        _, first_row_per_class = np.unique(query.labels, return_index=True)
        match_plots = [
            plot_matches(query.polygons[row], index.search(query[row], k=5), query.source)
            for row in first_row_per_class
        ]

    logger.info("4/4 Running the nuclei preset on a photo of coins, which it was not trained on")
    coins = load("nuclei").segment(skimage.data.coins())
    titled_images = [
        ("Outlines from the export", query.plot()),
        ("Nearest shapes in other images", np.vstack(match_plots)),
        ("The nuclei preset, on coins", coins.plot()),
    ]
    summary_path = output_directory / "demo.png"
    save_titled_images(titled_images, summary_path)
    return {
        "mask_ap_on_new_scenes": evaluate(exported_model, test_data)["mask_ap"],
        "export": str(export_path),
        "indexed_shapes": shape_count,
        "coins_found": len(coins),
        "picture": str(summary_path),
    }


def _create_numbered_directory(parent_directory: Path) -> Path:
    candidates = (parent_directory / str(number) for number in itertools.count(1))
    directory = next(path for path in candidates if not path.exists())
    directory.mkdir(parents=True)
    return directory


def _train_model(steps: int, on_progress: Callable[[float, str], None]) -> Segmenter:
    def report_progress(step: int, logs: dict[str, float]) -> None:
        on_progress(step / steps, f"loss {logs['loss']:.3f}")

    keras.utils.set_random_seed(0)
    train_data, validation_data = draw_scenes(220, _IMAGE_SIZE).split(0.1)
    model = Segmenter.for_dataset(train_data, long_side=_IMAGE_SIZE, strides=(4,), width=32)
    batches = model.batches(train_data, crop_size=96, rotation=180, steps_per_epoch=steps)
    progress_callback = keras.callbacks.LambdaCallback(on_train_batch_end=report_progress)
    model.fit(batches, callbacks=[MaskAP(validation_data), progress_callback], verbose=0)
    return model


def _save_images(dataset: Dataset, directory: Path) -> list[Path]:
    directory.mkdir()
    paths = [directory / f"{index}.png" for index in range(len(dataset))]
    for path, sample in zip(paths, dataset, strict=True):
        Image.fromarray(sample.image()).save(path)
    return paths
