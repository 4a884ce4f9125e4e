"""Train a peer from random weights and write its test masks. Runs in the peers' environment.

Start-up and validation do not count toward the time limit.
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as coco_mask

sys.path.append(str(Path(__file__).parents[1]))
from environment import CORE_COUNT
from ultralytics_setup import configure_ultralytics

configure_ultralytics(CORE_COUNT)

import torch
from ultralytics import YOLO
from ultralytics.models.yolo.segment import SegmentationTrainer


class TrainerWithoutValidation(SegmentationTrainer):
    """A timed run would otherwise spend part of its time on validation after every epoch."""

    def validate(self):
        return {}, 0.0

    def final_eval(self):
        pass


name, directory, minutes, seed = (
    sys.argv[1],
    Path(sys.argv[2]),
    float(sys.argv[3]),
    int(sys.argv[4]),
)
settings = json.loads((directory / "settings.json").read_text())
trainer = TrainerWithoutValidation(
    overrides={
        "model": f"{name}.yaml",
        "data": directory / "data.yaml",
        "pretrained": False,
        "time": minutes / 60,
        "imgsz": settings["size"],
        "optimizer": "AdamW",
        "lr0": 0.002,
        # Small batches and a short warm-up, since a run is only some thousands of steps.
        "batch": 8,
        "nbs": 8,
        "warmup_epochs": 1,
        "warmup_bias_lr": 0.0,
        "close_mosaic": 2,
        "fliplr": 0.5 * settings["flip"],
        "flipud": 0.5 * settings["native"],
        "scale": 0.25 if settings["native"] else 0.5,
        "cache": "ram",
        "plots": False,
        "seed": seed,
        "project": Path.cwd(),
        "exist_ok": True,
    }
)
assert torch.get_num_threads() == CORE_COUNT
trainer.train()

model, predictions = YOLO(trainer.last), []
for file in sorted((directory / "images" / "test").glob("*.png")):
    image = cv2.imread(str(file))
    (height, width), size = image.shape[:2], settings["size"]
    if settings["native"]:
        image = np.pad(image, [(0, -height % 32), (0, -width % 32), (0, 0)])
        size = list(image.shape[:2])
    max_detections = 1000 if settings["native"] else 100
    [result] = model.predict(
        image, imgsz=size, conf=0.001, max_det=max_detections, retina_masks=True
    )
    masks = [] if result.masks is None else result.masks.data[:, :height, :width].byte().numpy()
    rles = [coco_mask.encode(np.asfortranarray(mask)) for mask in masks]
    rles = [rle | {"counts": rle["counts"].decode()} for rle in rles]
    predictions.append((rles, result.boxes.cls.int().tolist(), result.boxes.conf.tolist()))
Path("predictions.json").write_text(json.dumps(predictions))
