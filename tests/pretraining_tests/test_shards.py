import json

import numpy as np
from PIL import Image

from pretraining.shards import decode_images, write_shards


def test_write_shards_normalizes_boxes_and_orders_them_by_area(tmp_path):
    images = [{"id": i, "file_name": f"{i}.png", "width": 200, "height": 100} for i in range(3)]
    for image in images:
        Image.new("RGB", (200, 100), (250, 100 * image["id"], 0)).save(
            tmp_path / image["file_name"]
        )
    annotations = [
        {"image_id": 2, "category_id": 9, "iscrowd": 0, "bbox": [0, 0, 20, 10]},
        {"image_id": 2, "category_id": 4, "iscrowd": 0, "bbox": [50, 50, 100, 50]},
        {"image_id": 2, "category_id": 4, "iscrowd": 1, "bbox": [0, 0, 200, 100]},
    ]
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 9}, {"id": 4}]}
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    write_shards(tmp_path / "boxes.json", tmp_path, tmp_path / "shards", 2, 90)

    colors = decode_images(tmp_path / "shards" / "000.npz").mean(axis=(1, 2))
    np.testing.assert_allclose(colors, [(250, 0, 0), (250, 100, 0)], atol=2)
    with np.load(tmp_path / "shards" / "001.npz") as shard:
        assert shard["labels"][0, :3].tolist() == [0, 1, -1]
        assert shard["aspect_ratios"].tolist() == [2]
        np.testing.assert_allclose(shard["boxes"][0, :2], [(0.25, 0.5, 0.75, 1), (0, 0, 0.1, 0.1)])
