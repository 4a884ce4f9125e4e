"""Time any model that `ese.load` takes: encoded bytes to outlines in the image's own pixels."""

import numpy as np
from worker import Prepare, run_worker

import keras_ese as ese
from keras_ese.runtimes.openvino_stage import STATIC_SHAPE_MIN_CALLS


def load_model(name: str) -> Prepare:
    model, is_compiled = ese.load(name), False

    def prepare_call(encoded_image: bytes, count: int):
        """A count of 0 keeps the model's own threshold."""
        nonlocal is_compiled
        if name.endswith("openvino") and not is_compiled:
            # Warm up until this size is compiled, as the peers' fixed-size exports already are.
            for _ in range(STATIC_SHAPE_MIN_CALLS + 40):
                model.segment(encoded_image)
        is_compiled, min_score = True, None
        if count:
            scores = np.append(model.segment(encoded_image, min_score=1e-4).scores, 1e-4)
            min_score = float(scores[min(count, len(scores)) - 1]) * (1 - 1e-6)
            if (scores >= min_score).sum() > 2 * count:  # A flat area gives many equal scores.
                min_score *= 1 + 1e-5
        return lambda: len(model.segment(encoded_image, min_score).polygons)

    return prepare_call


if __name__ == "__main__":
    run_worker(load_model)
