"""Measure the mask AP and the time of each runtime on the same images.

python benchmarks/exports.py MODEL DATA
"""

import sys
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

import keras_ese as ese

if __name__ == "__main__":
    model = ese.load(sys.argv[1])
    train, test = (ese.Dataset.load(sys.argv[2], split) for split in ("train", "test"))
    with TemporaryDirectory() as directory:
        predictors = {"keras": model}
        for name in ("savedmodel", "onnx", "openvino", "openvino int8"):
            int8 = train if "int8" in name else None
            predictors[name] = ese.load(
                model.export(f"{directory}/{name}", name.split()[0], int8=int8)
            )
        images = [sample.image() for sample in test]
        seconds = np.zeros((4, len(predictors)))
        for round_index, column in np.ndindex(seconds.shape):
            start_time = perf_counter()
            list(predictors.values())[column].segment(images)
            seconds[round_index, column] = (perf_counter() - start_time) / len(images)
        for (name, predictor), times in zip(predictors.items(), 1000 * seconds.T, strict=True):
            score = 100 * ese.evaluate(predictor, test)["mask_ap"]
            print(f"{name}: AP {score:.2f}; {np.median(times[1:]):.1f} ms, at first {times[0]:.1f}")
