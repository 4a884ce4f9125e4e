"""The instances that a model detected in one image.

The modules for measurements and file formats are imported on first use, because serving and search
do not need their libraries.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_ese.common.notebook import encode_png
from keras_ese.common.validation import validate_choice
from keras_ese.errors import ImageError, ShapeError
from keras_ese.imaging.decoding import ImageSource, read_image
from keras_ese.imaging.drawing import draw_outlines
from keras_ese.shapes.boxes import is_on_border
from keras_ese.shapes.codec import Codec
from keras_ese.shapes.geometry import Polygons
from keras_ese.shapes.masks import Rle, rasterize_polygons

COLUMN_NAMES = ("polygons", "boxes", "scores", "labels", "centers", "scales", "coefficients")

# With more instances than this, captions would cover most of the plot.
_MAX_CAPTION_COUNT = 30
# A smaller image is enlarged by an integer factor, up to this long side in pixels.
_TARGET_PLOT_SIZE = 640
_MAX_NOTEBOOK_PLOT_SIZE = 1400


@dataclass(frozen=True, eq=False, repr=False)
class Instances:
    """The detections in one image, as columns with one row per instance.

    Rows are sorted by descending score. Coordinates are in pixels of the original image, with the
    origin at its top left corner. Indexing selects rows and returns another `Instances`.

    Attributes:
        polygons: `(count, points, 2)` outlines, as `(x, y)` vertices.
        boxes: `(count, 4)` bounding boxes, as `x0, y0, x1, y1`.
        scores: `(count,)` confidence scores from 0 to 1.
        labels: `(count,)` indices into `class_names` and `category_ids`.
        centers: The center of each outline, as `codec.decode` takes it.
        scales: The scale of each outline, as `codec.decode` takes it.
        coefficients: The shape coefficients of each outline, as `codec.decode` takes them.
        codec: The codec that defines the coefficients.
        class_names: The name of each class of the model.
        category_ids: The id of each class in the training annotations.
        image_size: The height and width of the image.
        source: The path of the image, if it was read from a file.
        image: The image, if it was passed as an array or as bytes. It is not copied.
        page: The zero-based page of the image that was segmented, if one was selected.
        channels: The zero-based channels of the image that were segmented, whether the caller or
            the model selected them. It is `None` for a whole image of up to three channels.

    Example:
        ```python
        instances = keras_ese.load("nuclei").segment("plate.tif")
        large_instances = instances.filter(min_area=100)
        large_instances.plot().save("overlay.png")
        large_instances.save("measurements.csv", pixel_size=0.65)
        ```
    """

    polygons: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    centers: np.ndarray
    scales: np.ndarray
    coefficients: np.ndarray
    codec: Codec
    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]
    image_size: tuple[int, int]
    source: Path | None = None
    image: np.ndarray | bytes | None = None
    page: int | None = None
    channels: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        lengths = {name: len(getattr(self, name)) for name in COLUMN_NAMES}
        if len(set(lengths.values())) != 1:
            raise ShapeError(
                f"Every column must have one row per object. Received lengths: {lengths}."
            )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> Instances:
        """Select rows by an integer, a slice, a list of integers or a Boolean mask."""
        rows = np.atleast_1d(np.arange(len(self))[index])
        return replace(self, **{name: getattr(self, name)[rows] for name in COLUMN_NAMES})

    def __repr__(self) -> str:
        labels, counts = np.unique(self.labels, return_counts=True)
        summary = ", ".join(
            f"{count} {self.class_names[label]}"
            for label, count in zip(labels, counts, strict=True)
        )
        height, width = self.image_size
        return f"Instances({summary or 'none'}, in {width} x {height} px)"

    def _repr_png_(self) -> bytes:
        overlay = self.plot()
        overlay.thumbnail((_MAX_NOTEBOOK_PLOT_SIZE, _MAX_NOTEBOOK_PLOT_SIZE))
        return encode_png(overlay)

    @property
    def names(self) -> list[str]:
        """The class name of each instance."""
        return [self.class_names[label] for label in self.labels]

    @property
    def areas(self) -> np.ndarray:
        """The `(count,)` areas of the polygons, in square pixels."""
        return Polygons.from_arrays(self.polygons).compute_areas()

    def filter(
        self,
        *,
        min_score: float = 0.0,
        classes: str | Iterable[str] | None = None,
        min_area: float = 0.0,
        max_area: float = np.inf,
    ) -> Instances:
        """Select the instances that satisfy every condition. All bounds are inclusive.

        Args:
            min_score: The minimum score.
            classes: One class name or several. The default selects all classes.
            min_area: The minimum polygon area, in square pixels.
            max_area: The maximum polygon area, in square pixels.

        Returns:
            The selected instances, in their original order.

        Raises:
            ConfigError: If a name in `classes` is not in `class_names`.
        """
        areas = self.areas
        is_selected = (self.scores >= min_score) & (areas >= min_area) & (areas <= max_area)
        if classes is not None:
            requested_names = [classes] if isinstance(classes, str) else list(classes)
            for name in requested_names:
                validate_choice("class", name, self.class_names)
            is_selected &= np.isin(self.class_names, requested_names)[self.labels]
        return self[is_selected]

    def rles(self) -> list[Rle]:
        """Rasterize each polygon to a COCO run-length encoding, as pycocotools takes it."""
        return rasterize_polygons(self.polygons, *self.image_size)

    def masks(self) -> np.ndarray:
        """Rasterize the polygons to a Boolean array of shape `(count, height, width)`."""
        from keras_ese.shapes.rle import decode_cropped_mask

        masks = np.zeros((len(self), *self.image_size), bool)
        for row, rle in enumerate(self.rles()):
            crop, (x, y) = decode_cropped_mask(rle)
            masks[row, y : y + crop.shape[0], x : x + crop.shape[1]] = crop
        return masks

    def label_image(self) -> np.ndarray:
        """Rasterize the polygons to one image of instance ids.

        Returns:
            A `(height, width)` array in which 0 is the background and `row + 1` is the instance in
            `row`. Where instances overlap, the higher score takes precedence. The dtype is uint16,
            or uint32 for more than 65,535 instances.
        """
        from keras_ese.shapes.rle import decode_cropped_mask

        ids = np.zeros(self.image_size, np.uint16 if len(self) < 2**16 else np.uint32)
        rles = self.rles()
        for row in np.argsort(-self.scores, kind="stable")[::-1]:
            crop, (x, y) = decode_cropped_mask(rles[row])
            ids[y : y + crop.shape[0], x : x + crop.shape[1]][crop] = row + 1
        return ids

    def read_pixels(self, image: ImageSource | None = None) -> np.ndarray | None:
        """Read the image that the instances belong to.

        Args:
            image: The image to read. The default is the one that was segmented.

        Returns:
            `(height, width, channels)` pixels, or `None` if no image is given or known.

        Raises:
            ImageError: If the image cannot be read, or if its size is not `image_size`.
        """
        image, channels = self._resolve_image(image)
        if image is None:
            return None
        return self._validate_image_size(read_image(image, self.page, channels))

    def _resolve_image(
        self, image: ImageSource | None = None
    ) -> tuple[ImageSource | None, tuple[int, ...] | None]:
        """Return `image`, or by default the segmented image, with its selected channels."""
        if image is not None:
            return image, None
        return self.source if self.image is None else self.image, self.channels

    def _validate_image_size(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.shape[:2] != tuple(self.image_size):
            raise ImageError(
                f"`image` must have the height and width of the segmented image, "
                f"{self.image_size}. Received: {pixels.shape[:2]}."
            )
        return pixels

    def plot(self, image: ImageSource | None = None) -> Image.Image:
        """Draw the outlines on an image.

        Args:
            image: The background. The default is the segmented image, or black if it is unknown.

        Returns:
            An RGB Pillow image, which a notebook displays and its `save` method writes to a file.

        Raises:
            ImageError: If the image cannot be read, or if its size is not `image_size`.
        """
        pixels = self.read_pixels(image)
        if pixels is None:
            pixels = np.zeros((*self.image_size, 1), np.uint8)
        is_multiclass = len(self.class_names) > 1
        captions = None
        if is_multiclass and len(self) <= _MAX_CAPTION_COUNT:
            captions = [
                f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True)
            ]
        overlay = draw_outlines(
            pixels,
            self.polygons,
            color_indices=self.labels if is_multiclass else None,
            captions=captions,
            zoom=max(1, _TARGET_PLOT_SIZE // max(self.image_size)),
        )
        return Image.fromarray(overlay)

    def measure(
        self, image: ImageSource | None = None, pixel_size: float | None = None, unit: str = "um"
    ) -> dict[str, np.ndarray]:
        """Measure the size, shape and intensity of each instance.

        Args:
            image: The image whose channels are all measured. The default is the segmented image,
                including the channels that were not selected for segmentation.
            pixel_size: The side length of a pixel, in `unit`. The default is the calibration of
                the image file, in its own unit. Without either, lengths are in pixels.
            unit: The name of the unit of `pixel_size`, for the `unit` column.

        Returns:
            The columns of the `csv` format as arrays of shape `(count,)`, which `pandas.DataFrame`
            accepts. A value that cannot be measured is NaN.

        Raises:
            ConfigError: If `pixel_size` is not a finite, positive number.
            ImageError: If the image cannot be read, or if its size is not `image_size`. Also if
                `pixel_size` is `None` and the file declares pixels that are not square.
        """
        from keras_ese.results import measurements, source_image

        measurements.validate_pixel_size(pixel_size)
        if pixel_size is None:
            pixel_size, unit = source_image.read_calibration(image, self.page)
        if pixel_size is None:
            pixel_size, unit = source_image.read_calibration(self._resolve_image()[0], self.page)
        image, channels = self._resolve_image(image)
        if image is not None:
            image = source_image.read_measured_channels(image, self.page, channels)
            self._validate_image_size(image)
        polygon_boxes = Polygons.from_arrays(self.polygons).compute_boxes()
        columns = {
            "source": np.full(len(self), str(self.source or "")),
            "object": np.arange(len(self)),
            "class": np.array(self.names, str),
            "score": self.scores,
            "unit": np.full(len(self), "px" if pixel_size is None else unit),
            **measurements.measure_geometry(self.polygons, pixel_size or 1.0),
            **measurements.measure_intensities(self.polygons, image, channels),
            "touches_border": is_on_border(polygon_boxes, self.image_size),
            "page": np.full(len(self), self.page or 0),
        }
        return {name: columns[name] for name in measurements.MEASUREMENT_COLUMNS} | columns

    def to_coco(self, image_id: int | str) -> list[dict[str, Any]]:
        """Convert the instances to COCO results, as `COCO.loadRes` takes them.

        Args:
            image_id: The id of the image in the COCO annotations.

        Returns:
            One dictionary per instance, with the category ids of the training annotations. There
            is no `bbox`, because pycocotools would then use the area of the box for the mask.
        """
        return [
            {
                "image_id": image_id,
                "category_id": int(self.category_ids[label]),
                "segmentation": {"size": rle["size"], "counts": rle["counts"].decode()},
                "score": score,
            }
            for label, rle, score in zip(
                self.labels, self.rles(), self.scores.tolist(), strict=True
            )
        ]

    def save(
        self,
        path: str | Path,
        format: str | None = None,
        *,
        image_id: int | str = 1,
        pixel_size: float | None = None,
        unit: str = "um",
    ) -> None:
        """Write the instances to a file.

        Args:
            path: The file to create or replace. Missing parent directories are created.
            format: One of `overlay` (`.jpg`, `.png`), `csv` (`.csv`), `coco`, `labelme` (`.json`),
                `yolo` (`.txt`), `labels` (a label image, `.tif`), `geojson` (for QuPath,
                `.geojson`), `geojson-annotations` (editable in QuPath) and `imagej` (`.zip`). By
                default, the extension of `path` selects it.
            image_id: For `coco`, the id of the image.
            pixel_size: For `csv`, the side length of a pixel, in `unit`. See `measure`.
            unit: For `csv`, the name of the unit of `pixel_size`.

        Raises:
            ConfigError: If the format or the file extension is unknown.
        """
        from keras_ese.results.encoding import encode_instances
        from keras_ese.results.writers import infer_format

        path = Path(path)
        if format is None:
            format = infer_format(path)
        content = encode_instances(
            self, format, path, image_id=image_id, pixel_size=pixel_size, unit=unit
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
