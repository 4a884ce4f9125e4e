"""Time an Ultralytics model through its own `predict`. Runs in the peers' environment.

Its weights are random, with batch normalisation set from real images. The time does not depend
on them, and the threshold is set for each image to give the requested number of objects.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
from worker import Prepare, run_worker

sys.path.append(str(Path(__file__).parents[1]))
from ultralytics_setup import configure_ultralytics

THREAD_COUNT = int(sys.argv.pop(1))
configure_ultralytics(THREAD_COUNT)

import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import SegmentationModel


def write_weights(name: str, class_count: int, image: np.ndarray) -> Path:
    path = Path(f"{name}-{class_count}.pt")
    if not path.exists():
        torch.manual_seed(0)
        network = SegmentationModel(f"{name}.yaml", nc=class_count, verbose=False).train()
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        with torch.no_grad():
            network(torch.tensor(image).permute(2, 0, 1)[None] / 255)
        torch.save({"model": network.eval(), "train_args": {"task": "segment"}}, path)
    return path


def load_model(name: str, class_count: str, runtime: str, example_path: str) -> Prepare:
    image = cv2.imread(example_path)
    size, path = list(image.shape[:2]), write_weights(name, int(class_count), image)
    if runtime != "torch":
        export = Path(f"{path.stem}.onnx" if runtime == "onnx" else f"{path.stem}_openvino_model")
        path = export if export.exists() else YOLO(path).export(format=runtime, imgsz=size)
    model = YOLO(path, task="segment")

    def predict_image(encoded_image: bytes, conf: float, count: int):
        pixels = cv2.imdecode(np.frombuffer(encoded_image, np.uint8), cv2.IMREAD_COLOR)
        return model.predict(pixels, imgsz=size, conf=conf, max_det=count, verbose=False)[0]

    def prepare_call(encoded_image: bytes, count: int):
        """A negative count asks for polygons in place of masks."""
        conf = float(predict_image(encoded_image, 1e-7, abs(count)).boxes.conf.min()) * (1 - 1e-6)
        assert torch.get_num_threads() == THREAD_COUNT

        def run_inference() -> int:
            masks = predict_image(encoded_image, conf, abs(count)).masks
            return len(masks.xy if count < 0 else masks.data)

        return run_inference

    return prepare_call


if __name__ == "__main__":
    run_worker(load_model)
