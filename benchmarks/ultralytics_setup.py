"""Configure Ultralytics offline, with a given thread count. Runs in the peers' environment."""

import os
import sys


def configure_ultralytics(thread_count: int) -> None:
    """Call this before PyTorch or Ultralytics is imported."""
    os.environ.update(
        YOLO_OFFLINE="true",
        YOLO_AUTOINSTALL="false",
        YOLO_CONFIG_DIR=os.getcwd(),
        OMP_NUM_THREADS=str(thread_count),
    )
    sys.modules["openvino_telemetry"] = None

    from ultralytics import settings
    from ultralytics.utils import torch_utils

    settings.update(sync=False)
    # Each trainer and predictor resets PyTorch to this number, which would keep one core free.
    torch_utils.NUM_THREADS = thread_count
