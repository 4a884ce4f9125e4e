"""Fixtures for the tests that open the outputs of `predict` in other tools."""

import json
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from tests.prediction_helpers import BlobPredictor, run_job

_MISSING_MODULE_EXIT_CODE = 77
# The stored pixels are 80 x 60, with one rectangle of 20 x 10 pixels.
_ROWS, _COLUMNS = slice(10, 20), slice(5, 25)


def draw_planes(*shape, dtype=np.uint8):
    """Draw a rectangle in each plane, with the value 140 in the first and 5 more in each other."""
    planes = np.zeros((*shape, 60, 80), dtype)
    planes[..., _ROWS, _COLUMNS] = 140 + 5 * np.arange(np.prod(shape)).reshape(*shape, 1, 1)
    return planes


def write_images(directory):
    """Write the images, and return the options and the rectangle's value for each file name."""
    cases = {}

    def write_tiff(name, planes, value, options, **tiff_options):
        tifffile.imwrite(directory / name, planes, photometric="minisblack", **tiff_options)
        cases[name] = options, value

    def write_hyperstack(name, axes, shape, value, options):
        planes = draw_planes(*shape, dtype=np.uint16)
        write_tiff(name, planes, value, options, imagej=True, metadata={"axes": axes})

    for tag in range(1, 9):
        extratags = [(ExifTags.Base.Orientation, "H", 1, tag)]
        write_tiff(f"orientation_{tag}.tif", draw_planes(1)[0], 140, {}, extratags=extratags)
    write_tiff("flat.tif", draw_planes(3), 150, {"page": 2})
    write_tiff("flat_channels.tif", draw_planes(3), 145, {"channels": [1]})
    with tifffile.TiffWriter(directory / "series.tif") as writer:
        for plane in draw_planes(3):
            writer.write(plane)
    cases["series.tif"] = {"page": 2}, 150
    write_hyperstack("time.tif", "TYX", [3], 150, {"page": 2})
    write_hyperstack("two_channels.tif", "CYX", [2], 145, {"channels": [1]})
    write_hyperstack("hyperstack.tif", "TZCYX", [2, 3, 2], 195, {"page": 5, "channels": [1]})
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(draw_planes(1)[0]).save(directory / "rotated.jpg", exif=exif, quality=100)
    cv2.imwrite(directory / "gray_16_bit.png", draw_planes(1, dtype=np.uint16)[0])
    cv2.imwrite(directory / "color_16_bit.png", np.dstack([*draw_planes(1, dtype=np.uint16)] * 3))
    Image.fromarray(draw_planes(1)[0]).save(directory / "portable.pgm")
    names = ["rotated.jpg", "gray_16_bit.png", "color_16_bit.png", "portable.pgm"]
    return cases | dict.fromkeys(names, ({}, 140))


@pytest.fixture(scope="session")
def predicted_images(tmp_path_factory):
    """The path, the output directory and the rectangle's value of images with one rectangle."""
    directory = tmp_path_factory.mktemp("interoperability")
    model = BlobPredictor()
    model.background_level = 70  # JPEG compression adds noise to the background.
    formats = ["imagej", "labelme", "yolo", "geojson", "geojson-annotations"]
    images = []
    for name, (options, value) in write_images(directory).items():
        output_directory = directory / f"{name}.out"
        assert run_job(model, directory / name, output_directory, formats, **options)["instances"]
        images.append((directory / name, output_directory, value))
    return images


@pytest.fixture(scope="session")
def run_tool_script():
    """A function that runs a script with a package, and returns the JSON that it prints.

    `KERAS_ESE_TOOLS_PYTHON` can name the interpreter of another environment that has the package.
    """

    def run_tool_script(package, script, *arguments):
        guard = (
            "import importlib.util, json, sys\n"
            f"importlib.util.find_spec({package!r}) or sys.exit({_MISSING_MODULE_EXIT_CODE})\n"
        )
        interpreter = os.environ.get("KERAS_ESE_TOOLS_PYTHON", sys.executable)
        command = [interpreter, "-c", guard + script, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode == _MISSING_MODULE_EXIT_CODE:
            pytest.skip(f"requires {package}: install it, or set KERAS_ESE_TOOLS_PYTHON")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run_tool_script
