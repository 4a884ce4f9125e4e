"""The architecture that the keras-ese models and their JAX implementation must agree on."""

from typing import NamedTuple


class StudentSettings(NamedTuple):
    """The width of a student's head, and the number of batches between its updates."""

    width: int
    update_interval: int


# The largest student skips every second batch, because it costs about as much as both others.
STUDENTS = {
    "yolo_v8_slim": StudentSettings(width=48, update_interval=1),
    "yolo_v8_xs": StudentSettings(width=64, update_interval=1),
    "yolo_v8_s": StudentSettings(width=64, update_interval=2),
}
STRIDES = (8, 16, 32)
FIELD_STRIDE = 4
SNAP_STEP_COUNT = 4
SIGNATURE_POINT_COUNT = 64
