import json
import logging

import numpy as np
import pytest
import tifffile
from PIL import Image

from keras_ese.shapes.masks import decode_rles


@pytest.fixture(autouse=True)
def reset_package_logger(monkeypatch):
    """Remove the handler of a closed stream that an earlier CLI test may have installed."""
    monkeypatch.setattr(logging.getLogger("keras_ese"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("keras_ese"), "propagate", True)


@pytest.fixture
def write_file(tmp_path):
    """A function that writes an image, JSON or text under `tmp_path`, and returns the path.

    The default content is a black image of 40 x 30 pixels.
    """

    def write_file(name, content=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            content = np.zeros((30, 40), np.uint8)
        if isinstance(content, np.ndarray) and path.suffix.lower() == ".tif":
            tifffile.imwrite(path, content)
        elif isinstance(content, np.ndarray):
            Image.fromarray(content).save(path)
        elif isinstance(content, Image.Image):
            content.save(path)
        else:
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
            path.write_text(text, "utf-8")
        return path

    return write_file


@pytest.fixture
def describe_instances():
    """A function that lists `(class_name, x0, y0, x1, y1, area)` for each mask of a sample."""

    def describe_instances(dataset, index=0):
        sample, rows = dataset[index], []
        for label, rle in zip(sample.labels, sample.rles(), strict=True):
            y, x = np.nonzero(decode_rles([rle])[0])
            box_and_area = (x.min(), y.min(), x.max() + 1, y.max() + 1, len(x))
            rows.append((dataset.class_names[label], *map(int, box_and_area)))
        return rows

    return describe_instances
