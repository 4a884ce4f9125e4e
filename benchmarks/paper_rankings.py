"""Train a small YOLOv3 once for each encoding and loss, and score it on validation data.

KERAS_ESE_DATA=DATA python benchmarks/paper_rankings.py [STEPS]
"""

import json
import sys
import time
from pathlib import Path

import keras

import keras_ese as ese
from keras_ese.pipelines.training_run.config import read_config

CONFIG = Path(__file__).parents[1] / "configs" / "papers" / "ese_seg_yolov3_nuclei.yaml"
AUTO_POINT_COUNT = "num_points=null"
VARIANTS = {
    "IR-Cheby (20)": [],
    "boxes": ["basis=box"],
    "XY (20)": ["signature=outline", "basis=samples", "num_coefficients=40", AUTO_POINT_COUNT],
    "XY-Cheby (10+10)": ["signature=outline", AUTO_POINT_COUNT],
    "IR (20)": ["basis=samples", AUTO_POINT_COUNT],
    "Poly (20)": ["basis=polynomial"],
    "Fourier (20)": ["basis=fourier"],
    "eigen (20)": ["basis=eigen", "subtract_mean=false"],
    "IR-Cheby (20), polar IoU loss": ["shape_loss=polar_iou"],
    "IR-Cheby (20), L1 on points": ["shape_loss=points"],
    "IR-Cheby (20), snapped": ["snap_steps=2", "num_points=48"],
}


def train_and_score(overrides: list[str], steps: int) -> dict[str, float]:
    config = read_config(CONFIG, ["num_points=90", *overrides])
    train, val = ese.Dataset.load(config.data).split(0.15)
    keras.utils.set_random_seed(0)
    model = ese.Segmenter.for_dataset(
        train, ese.Codec.fit(train, **dict(config.codec)), **dict(config.model)
    )
    start_time = time.process_time()
    model.fit(model.batches(train, steps_per_epoch=steps, crop_size=128), verbose=0)
    seconds, scores = time.process_time() - start_time, ese.evaluate(model, val)
    return {"mask_ap": scores["mask_ap"], **scores["voc_map"], "seconds": seconds}


if __name__ == "__main__":
    for name, overrides in VARIANTS.items():
        metrics = train_and_score(overrides, int(sys.argv[1]) if sys.argv[1:] else 400)
        print(
            name, json.dumps({key: round(value, 3) for key, value in metrics.items()}), flush=True
        )
