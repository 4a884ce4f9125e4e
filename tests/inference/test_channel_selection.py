"""The channels that `segment` passes to a model."""

from dataclasses import replace

import cv2
import matplotlib
import numpy as np
import pytest
import skimage.data
import tifffile

import keras_ese as ese
from keras_ese.errors import ImageError
from keras_ese.inference.model_info import InputScaling, ModelInfo
from keras_ese.inference.predictor import Predictor
from keras_ese.results.instances import COLUMN_NAMES
from keras_ese.runtimes.signature_predictor import SignaturePredictor

INFO = ModelInfo(("nucleus",), (1,), ese.Codec(np.zeros((8, 2)), np.zeros((1, 8, 2))))


def draw_stain(radius, seed):
    rng, plane = np.random.default_rng(seed), np.zeros((160, 160), np.float32)
    for center in [(30, 35), (115, 40), (55, 110), (120, 115)]:
        cv2.circle(plane, center, radius, rng.uniform(150, 230), cv2.FILLED)
    plane = cv2.GaussianBlur(plane, (0, 0), 1.5) + rng.normal(8, 2, plane.shape)
    return plane.clip(0, 255).astype(np.uint8)


NUCLEI, CYTOPLASM, MEMBRANE = draw_stain(8, 0), draw_stain(20, 1), draw_stain(24, 2)
EMPTY = np.zeros_like(NUCLEI)
STAINS = np.dstack([MEMBRANE, CYTOPLASM, NUCLEI, 255 - CYTOPLASM, EMPTY])


class RecordingPredictor(Predictor):
    """A model that detects nothing, and stores its last input in `pixels`."""

    def __init__(self, channels=1, **scaling):
        self.info = replace(INFO, scaling=InputScaling(channels=channels, **scaling))

    def run(self, pixels, min_score, levels):
        self.pixels = pixels
        return dict.fromkeys(COLUMN_NAMES, np.zeros(0))


def add_scale_bar(pixels):
    pixels[148:152, 10:70] = 255
    return pixels


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("index", range(3))
def test_segment_picks_only_nonempty_channel(encode_image, format, index):
    pixels = add_scale_bar(np.roll(np.dstack([NUCLEI, EMPTY, EMPTY]), index, axis=2))
    model = RecordingPredictor()
    assert model.segment(encode_image(pixels, format)).channels == (index,)
    assert np.abs(model.pixels[..., 0] - pixels[..., index].astype(int)).mean() < 4


@pytest.mark.parametrize(
    "pixels",
    [
        np.dstack([NUCLEI] * 3),
        np.dstack([EMPTY, NUCLEI // 2, NUCLEI]),
        matplotlib.colormaps["inferno"](NUCLEI, bytes=True)[..., :3],
        skimage.data.astronaut(),
        skimage.data.coffee(),
        skimage.data.chelsea().astype(np.uint16) * 257,
    ],
)
def test_segment_passes_whole_image_of_one_stain_or_photo(pixels):
    model = RecordingPredictor()
    assert model.segment(pixels).channels is None
    assert np.array_equal(model.pixels, pixels)


@pytest.mark.parametrize(
    "pixels",
    [
        np.dstack([EMPTY, CYTOPLASM, NUCLEI]),
        np.dstack([EMPTY, CYTOPLASM, NUCLEI // 16]),
        add_scale_bar(np.dstack([EMPTY, CYTOPLASM, NUCLEI])),
        np.dstack([MEMBRANE, CYTOPLASM, NUCLEI]),
        np.dstack([MEMBRANE, CYTOPLASM, NUCLEI]).astype(np.uint16) * [1, 100, 1] + 500,
        np.dstack([150 - CYTOPLASM // 4] * 2 + [150 - CYTOPLASM // 4 + NUCLEI // 3]),
        np.dstack([CYTOPLASM, NUCLEI]),
        STAINS,
    ],
)
def test_segment_rejects_different_stains_unless_one_is_selected(pixels):
    model = RecordingPredictor()
    with pytest.raises(ImageError, match=r"different stains.*--channel"):
        model.segment(pixels)
    assert model.segment(pixels, channels=[1]).channels == (1,)
    assert np.array_equal(model.pixels[..., 0], pixels[..., 1])


def test_signature_predictor_does_not_send_composite_to_be_averaged(encode_image):
    def run_signature(signature, inputs):
        assert inputs["pixel_bytes"][0] == NUCLEI.tobytes()
        return dict.fromkeys(COLUMN_NAMES, np.zeros((1, 0))) | {
            "status": [0],
            "num_detections": [0],
        }

    model = SignaturePredictor(run_signature, RecordingPredictor().info)
    assert model.segment(encode_image(np.dstack([EMPTY, EMPTY, NUCLEI]))).channels == (2,)
    with pytest.raises(ImageError, match="different stains"):
        model.segment(encode_image(STAINS[..., :3]))


def test_segment_applies_stored_selection_unless_overridden(tmp_path):
    path = tmp_path / "a.tif"
    pages = np.stack([STAINS // 2, STAINS]).transpose(0, 3, 1, 2)
    tifffile.imwrite(path, pages, imagej=True, metadata={"axes": "TCYX"})
    model = RecordingPredictor(2, per_channel=True, source_channels=(3, 0))
    (instances,) = model.segment([path], page=1)
    assert (instances.page, instances.channels) == (1, (3, 0))
    assert np.array_equal(model.pixels, STAINS[..., [3, 0]])
    assert np.array_equal(instances.read_pixels(), model.pixels)
    assert model.segment(STAINS[..., :4]).image.shape[2] == 4
    assert model.segment(STAINS, channels=[1, 2]).channels == (1, 2)
    assert model.segment(STAINS[..., :2]).channels is None
    with pytest.raises(ImageError, match=r"trained on channels=\[3, 0\], but the image has 3"):
        model.segment(STAINS[..., :3])


def test_segment_applies_stored_selection_to_pages_only_if_trained_on_pages(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, STAINS.transpose(2, 0, 1))
    model = RecordingPredictor(source_channels=(2,), channels_are_pages=True)
    assert model.segment(path).channels == (2,)
    assert np.array_equal(model.pixels[..., 0], NUCLEI)
    with pytest.raises(ImageError, match="a stack of 5 pages"):
        RecordingPredictor(source_channels=(2,)).segment(path)


@pytest.mark.parametrize(("model_channels", "image_channels"), [(5, 3), (2, 1), (3, 5)])
def test_segment_rejects_other_channel_count(model_channels, image_channels):
    with pytest.raises(ImageError, match=f"has {image_channels} channels, but the model takes"):
        RecordingPredictor(model_channels).segment(STAINS[..., :image_channels])


def test_rgb_model_receives_two_channels_as_red_and_green():
    model = RecordingPredictor(3)
    model.segment(STAINS[..., :2])
    assert np.array_equal(model.pixels, STAINS[..., [0, 1, 4]])
