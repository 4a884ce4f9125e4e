"""A fake model, input images and output readers for the tests of `predict`."""

import csv
import json

import cv2
import numpy as np
import tifffile
from PIL import Image

from keras_ese.imaging.video import write_video
from keras_ese.inference.model_info import ModelInfo
from keras_ese.inference.predictor import Predictor
from keras_ese.pipelines.prediction.runner import PredictionJob
from keras_ese.shapes.codec import Codec
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.masks import trace_mask

CODEC = Codec.fit([np.array([[0, 0], [9, 0], [9, 9]])], num_coefficients=8)


class BlobPredictor(Predictor):
    """A model that outlines the connected components brighter than `background_level`.

    The score is a component's mean brightness. Wide components are class 1, and the rest class 0.
    """

    def __init__(self, class_names=("no", "épi"), category_ids=(3, 17)):
        self.info = ModelInfo(class_names, category_ids, CODEC, min_score=0.5)
        self.background_level = 0
        self.call_count = 0
        self.interrupt_after = None

    def run(self, pixels, min_score, levels):
        if self.call_count == self.interrupt_after:
            raise KeyboardInterrupt
        self.call_count += 1
        count, ids = cv2.connectedComponents(np.uint8(pixels[..., 0] > self.background_level))
        masks = [ids == component_id for component_id in range(1, count)]
        outlines = Polygons.from_arrays([trace_mask(mask)[0] for mask in masks])
        polygons = np.float32(outlines.resample(64)).reshape(-1, 64, 2)
        scores = np.float32([pixels[mask].mean() / 255 for mask in masks])
        widths, heights = np.ptp(polygons, axis=1).T
        centers, scales, coefficients = CODEC.encode(polygons)
        columns = {
            "polygons": polygons,
            "boxes": Polygons.from_arrays(polygons).compute_boxes(),
            "scores": scores,
            "labels": (widths > heights).astype(np.int32),
            "centers": centers,
            "scales": scales,
            "coefficients": coefficients,
        }
        order = np.argsort(-scores)
        rows = order[scores[order] >= min_score]
        return {name: column[rows] for name, column in columns.items()}


def write_blob_image(path, blob_count=2):
    """Write an image of bright ellipses, alternately tall and wide."""
    pixels = np.zeros((60, 80), np.uint8)
    for index in range(blob_count):
        axes = (7, 4) if index % 2 else (4, 9)
        cv2.ellipse(pixels, (10 + 18 * index, 15 + 9 * index), axes, 0, 0, 360, 250 - 9 * index, -1)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_moving_square_video(path):
    """Write 12 frames. The first is empty, and the rest show a square that moves to the right."""
    frames = np.zeros((12, 64, 96, 3), np.uint8)
    for index in range(1, len(frames)):
        frames[index, 16:48, 4 * index : 4 * index + 32] = 250
    write_video(path, frames, 10)
    return path


def read_measurements(directory, file_name="measurements.csv"):
    with open(directory / file_name, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_files(directory):
    """Return the content of every file that is not hidden, by relative path."""
    paths = [path for path in directory.rglob("[!.]*") if path.is_file()]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def draw_squares(square_count):
    """Return an 80 x 60 image with bright squares of 10 x 10 pixels."""
    pixels = np.zeros((60, 80), np.uint8)
    for index in range(square_count):
        pixels[10:20, 5 + 15 * index : 15 + 15 * index] = 250 - index
    return pixels


def write_stack(path, square_counts):
    path.parent.mkdir(parents=True, exist_ok=True)
    pages = np.stack([draw_squares(count) for count in square_counts])
    tifffile.imwrite(path, pages, imagej=True, metadata={"axes": "TYX"})
    return path


def read_columns(directory, file_name, *names):
    return [tuple(row[name] for name in names) for row in read_measurements(directory, file_name)]


def read_coco(directory, file_name="annotations.json"):
    return json.loads((directory / "coco" / file_name).read_text())


def run_job(model, inputs, output_directory, formats=("csv", "coco"), **options):
    """Run `predict` on one path or a list of paths with a loaded model, and return its report."""
    defaults = dict.fromkeys(["min_score", "pixel_size", "page", "channels", "filename_pattern"])
    job = PredictionJob(
        inputs=inputs if isinstance(inputs, list) else [inputs],
        output_directory=output_directory,
        formats=formats,
        **defaults | {"unit": "um", "overwrite": False, "progress": iter} | options,
    )
    # The fingerprint covers the model's file. Any existing file serves for that.
    return job.run(model, __file__)
