"""The predictor for a SavedModel's signatures, in this process or on a server."""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from keras_ese.errors import ImageError
from keras_ese.imaging.decoding import ImageSource, read_image_size
from keras_ese.imaging.metadata import read_image_metadata
from keras_ese.inference.detection_limit import is_near_limit
from keras_ese.inference.model_info import ModelInfo
from keras_ese.inference.predictor import ImageRequest, Predictor
from keras_ese.inference.tiling import requires_tiling
from keras_ese.results.instances import COLUMN_NAMES, Instances
from keras_ese.runtimes.protocol import NamedArrays, RpcError
from keras_ese.runtimes.signatures import MAX_FILE_PIXELS, Signature, Status

# JSON has no NaN, so a request encodes `AUTO_LEVELS` as a black level above the white level.
_ENCODED_AUTO_LEVELS = (1, 0)


class SignaturePredictor(Predictor):
    """A predictor that sends JPEG and PNG files encoded, and other images as raw pixels.

    Args:
        run_signature: A function from a signature's name and inputs to its outputs. It raises
            `RpcError` on failure.
        info: The model's metadata.
        compact: Whether to request only coefficients for JPEG and PNG files, and decode them to
            polygons locally.
    """

    def __init__(
        self,
        run_signature: Callable[[str, NamedArrays], NamedArrays],
        info: ModelInfo,
        compact: bool = False,
    ) -> None:
        self.info = info
        self._run_signature = run_signature
        self._compact = compact

    def run(self, pixels: np.ndarray, min_score: float, levels: np.ndarray) -> NamedArrays:
        data = pixels.astype(pixels.dtype.newbyteorder("<"), copy=False).tobytes()
        encoded_levels = np.where(np.isnan(levels).T, _ENCODED_AUTO_LEVELS, levels.T).T
        status, columns = self._run_single_row(
            Signature.FROM_PIXELS,
            min_score,
            pixel_bytes=np.array([data], object),
            shape=np.array([pixels.shape], np.int32),
            levels=np.array([encoded_levels], np.float32),
        )
        if status != Status.OK:
            raise ImageError(
                f"The export rejected pixels of shape {pixels.shape} and dtype {pixels.dtype} "
                f"with status {Status(status).name}."
            )
        return columns

    def _segment_one(self, image: ImageRequest, min_score: float | None) -> Instances:
        scaling = self.info.scaling
        has_selection = image.page is not None or image.channels is not None
        if has_selection or scaling.source_channels or not scaling.converts_channels:
            return super()._segment_one(image, min_score)
        if encoded_image := self._read_encoded_image(image.source):
            data, image_size = encoded_image
            # The graph averages RGB for a one-channel model, which is wrong for separate stains.
            if scaling.channels == 1 and read_image_metadata(data).channel_count > 1:
                model_input = self._read_input(image)
                if model_input.channels is not None:
                    return self._segment_input(image, model_input, min_score)
            try:
                columns = self._run_encoded_image(
                    data, image_size, self._resolve_min_score(min_score)
                )
                if columns and not is_near_limit(columns, self.info, image_size):
                    return self._build_instances(image, columns, image_size)
            except RpcError as error:
                if error.code != "INVALID_ARGUMENT":
                    raise
        # Local decoding supports more formats, and its errors name the file and the cause.
        return super()._segment_one(image, min_score)

    def _read_encoded_image(self, image: ImageSource) -> tuple[bytes, tuple[int, int]] | None:
        """Return a file's content and oriented size, if the graph decodes it like `read_image`."""
        if not isinstance(image, str | Path | bytes):
            return None
        source = image if isinstance(image, bytes) else Path(image)
        height, width = read_image_size(source)
        if height * width > MAX_FILE_PIXELS or requires_tiling(self.info, height, width):
            return None
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with suppress(OSError), Image.open(file, formats=("JPEG", "PNG")) as header:
            if header.mode != "CMYK":  # TensorFlow and Pillow round the conversion differently.
                data = source if isinstance(source, bytes) else source.read_bytes()
                return data, (height, width)
        return None

    def _run_encoded_image(
        self, data: bytes, image_size: tuple[int, int], min_score: float
    ) -> NamedArrays | None:
        """Return the columns for an encoded image, or `None` if the graph rejects it."""
        signature = Signature.COMPACT if self._compact else Signature.WITH_MIN_SCORE
        status, columns = self._run_single_row(
            signature, min_score, image_bytes=np.array([data], object)
        )
        if status != Status.OK:
            return None
        if self._compact:
            polygons = self.info.codec.decode(
                columns["centers"], columns["scales"], columns["coefficients"]
            )
            polygons = polygons.clip(0, np.array(image_size[::-1], np.float32))
            boxes = np.concatenate([polygons.min(axis=1), polygons.max(axis=1)], axis=1)
            columns |= {"polygons": polygons, "boxes": boxes}
        return columns

    def _run_single_row(
        self, signature: str, min_score: float, **inputs: np.ndarray
    ) -> tuple[int, NamedArrays]:
        """Run a batch of one image, and return its status and unpadded columns."""
        inputs["min_score"] = np.array([min_score], np.float32)
        outputs = self._run_signature(signature, inputs)
        detection_count = outputs["num_detections"][0]
        # JSON preserves neither dtypes nor the shape of an empty array.
        row_shapes = {
            "polygons": (self.info.codec.num_points, 2),
            "boxes": (4,),
            "centers": (2,),
            "scales": (2,),
            "coefficients": (self.info.codec.num_coefficients,),
        }
        columns = {}
        for name in COLUMN_NAMES:
            if name in outputs:
                dtype = np.int32 if name == "labels" else np.float32
                values = outputs[name][0, :detection_count].astype(dtype, copy=False)
                columns[name] = values.reshape(detection_count, *row_shapes.get(name, ()))
        return outputs["status"][0], columns
