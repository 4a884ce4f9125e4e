"""Detection heads, each with its own neck, target assignment and losses."""

from keras_ese.models.detectors.base import Detector
from keras_ese.models.detectors.faster_rcnn import FasterRcnn
from keras_ese.models.detectors.peaks import Peaks
from keras_ese.models.detectors.polarmask import PolarMask
from keras_ese.models.detectors.retinanet import RetinaNet
from keras_ese.models.detectors.yolo import Yolo

DETECTORS: dict[str, type[Detector]] = {
    "peaks": Peaks,
    "yolo": Yolo,
    "retinanet": RetinaNet,
    "faster_rcnn": FasterRcnn,
    "polarmask": PolarMask,
}
