import numpy as np
import pytest

from keras_ese.results.instances import Instances
from keras_ese.shapes.codec import Codec
from keras_ese.shapes.geometry import Polygons


@pytest.fixture(scope="session")
def make_instances():
    """A factory of `Instances` in an 80 x 60 image, from polygons with equal vertex counts."""
    codec = Codec.fit([np.array([[0, 0], [9, 0], [9, 9]])], num_coefficients=8)

    def make_instances(polygons, scores=None, class_names=("no", "épi"), image=None):
        count = len(polygons)
        polygons = np.array(polygons, np.float32) if count else np.zeros((0, 4, 2), np.float32)
        centers, scales, coefficients = codec.encode(polygons)
        return Instances(
            polygons=polygons,
            boxes=Polygons.from_arrays(polygons).compute_boxes(),
            scores=np.float32(np.linspace(0.9, 0.6, count) if scores is None else scores),
            labels=np.int32(np.arange(count) % 2),
            centers=centers,
            scales=scales,
            coefficients=coefficients,
            codec=codec,
            class_names=class_names,
            category_ids=(3, 17),
            image_size=(60, 80),
            image=image,
        )

    return make_instances


@pytest.fixture
def gradient_image():
    """An 80 x 60 RGB uint16 image in which every value is distinct."""
    return np.arange(60 * 80 * 3, dtype=np.uint16).reshape(60, 80, 3)
