"""Pack a COCO-format detection data set into shards of square JPEG images and their boxes."""

import argparse
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np

IMAGE_SIZE = 256
MAX_INSTANCES = 24


def write_shards(
    annotations_path: Path,
    image_directory: Path,
    output_directory: Path,
    shard_size: int,
    jpeg_quality: int,
) -> None:
    """Write one `<index>.npz` file for each `shard_size` images.

    A shard holds `jpeg_bytes` and `jpeg_lengths`; `aspect_ratios`, the width over the height of
    each source image; and the `MAX_INSTANCES` largest instances of each image, as `boxes`
    (`x0, y0, x1, y1`, from 0 to 1) and `labels` (-1 for padding). Crowd regions are omitted.
    """
    coco = json.loads(annotations_path.read_bytes())
    category_ids = sorted(category["id"] for category in coco["categories"])
    annotations = defaultdict(list)
    for annotation in coco["annotations"]:
        if not annotation["iscrowd"]:
            annotations[annotation["image_id"]].append(annotation)

    def encode_image(image: dict[str, Any]) -> np.ndarray:
        pixels = cv2.imdecode(
            np.fromfile(image_directory / image["file_name"], np.uint8), cv2.IMREAD_COLOR
        )
        pixels = cv2.resize(pixels, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_AREA)
        options = [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
        return cv2.imencode(".jpg", pixels, options)[1].ravel()

    output_directory.mkdir(parents=True, exist_ok=True)
    for shard_index, start in enumerate(range(0, len(coco["images"]), shard_size)):
        images = coco["images"][start : start + shard_size]
        boxes = np.zeros((len(images), MAX_INSTANCES, 4), np.float32)
        labels = np.full((len(images), MAX_INSTANCES), -1, np.int16)
        for row, image in enumerate(images):
            by_area = sorted(annotations[image["id"]], key=lambda item: -np.prod(item["bbox"][2:]))
            for column, annotation in enumerate(by_area[:MAX_INSTANCES]):
                x, y, width, height = annotation["bbox"]
                image_size = np.tile([image["width"], image["height"]], 2)
                boxes[row, column] = (x, y, x + width, y + height) / image_size
                labels[row, column] = category_ids.index(annotation["category_id"])
        with ThreadPoolExecutor() as executor:
            encoded_images = list(executor.map(encode_image, images))
        np.savez(
            output_directory / f"{shard_index:03}.npz",
            jpeg_bytes=np.concatenate(encoded_images),
            jpeg_lengths=[len(encoded) for encoded in encoded_images],
            aspect_ratios=np.array([row["width"] / row["height"] for row in images], np.float32),
            boxes=boxes,
            labels=labels,
        )


def decode_images(shard_path: Path) -> np.ndarray:
    """Return the RGB images of a shard, of shape `(image_count, IMAGE_SIZE, IMAGE_SIZE, 3)`."""
    with np.load(shard_path) as shard:
        encoded_images = np.split(shard["jpeg_bytes"], shard["jpeg_lengths"].cumsum()[:-1])
    return np.stack([cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB) for encoded in encoded_images])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("annotations_path", "image_directory", "output_directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--shard-size", type=int, default=4096)
    parser.add_argument("--jpeg-quality", type=int, default=75)
    write_shards(**vars(parser.parse_args()))
