"""Write `predictions_2.tar.xz`. Run it with the package of commit 9e5d95c, and never regenerate it.

It uses the images and the ONNX model of `format_1.tar.xz`. The last run has other options than the
earlier ones, so the combined files of this release lack their rows.
"""

import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import keras_ese as ese

DIRECTORY = Path("/tmp/keras-ese-predictions-2")


def main():
    archive_directory = Path(__file__).resolve().parent
    with tarfile.open(archive_directory / "format_1.tar.xz") as archive:
        archive.extractall(DIRECTORY)
    os.chdir(DIRECTORY)
    Path("plate").mkdir()
    for index in range(2):
        shutil.copy(f"images/{index}.png", f"plate/w{index}.png")
    pages = np.stack([Image.open(f"images/{index}.png").convert("L") for index in range(2)])
    tifffile.imwrite("plate/stack.tif", pages, compression="zlib")
    for path in Path("plate").iterdir():
        os.utime(path, (1e9, 1e9))
    formats = ["csv", "coco", "yolo"]
    ese.predict("onnx", "plate/w0.png", "out", formats=formats, channels=[1], pixel_size=0.5)
    ese.predict("onnx", "plate/stack.tif", "out", formats=formats[:2], page=1)
    ese.predict("onnx", "plate/w1.png", "out", formats=formats, filename_pattern="(?P<well>w.)")
    with tarfile.open(archive_directory / "predictions_2.tar.xz", "w:xz") as archive:
        archive.add("plate")
        # The test creates the absolute links in `yolo/images` again.
        archive.add("out", filter=lambda member: None if member.issym() else member)


if __name__ == "__main__":
    main()
