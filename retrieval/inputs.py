"""Convert each kind of input of `index add` to entries, one for each image."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_ese.data.sample import Sample
from keras_ese.inference.channel_selection import Selection, list_selections
from keras_ese.results.instances import Instances
from keras_ese.shapes.codec import Outlines
from keras_ese.shapes.geometry import Polygons
from retrieval.descriptors.contours import compute_areas
from retrieval.descriptors.descriptor import Descriptor
from retrieval.descriptors.silhouettes import merge_traced_pieces, outline_of, read_silhouette
from retrieval.image_files import FileState, build_image_options, inspect_file, read_file_state
from retrieval.prediction_files import ImagePredictions
from retrieval.shards import ShardRecord, read_shard
from retrieval.units import Scale, read_scale

if TYPE_CHECKING:
    from keras_ese.inference.predictor import Predictor

logger = logging.getLogger(__name__)


class Contents(NamedTuple):
    """The shapes of one image. The attributes are arguments of `ShapeIndex.add`.

    `vectors` are those for a pixel size of 1.
    """

    shapes: Instances | Outlines
    labels: str | Sequence[str] | None = None
    scores: Sequence[float | None] | None = None
    image_size: tuple[int, int] | None = None
    vectors: np.ndarray | None = None


@dataclass(frozen=True)
class Entry:
    """One image of an input, described without the work of producing its shapes.

    Attributes:
        image: The path of the image, or the name of one that has no local file.
        image_options: Its page and channels, from `build_image_options`.
        stamp: A fingerprint of what determines the shapes, apart from the image and the model. If
            it is None, any stored shapes from the same image and model are up to date.
        read_contents: Produces the shapes.
        read_file_scale: Returns the calibration of the image file, or None.
        scale: The calibration that the input states, which takes precedence over the file's.
        model: The fingerprint of the model that made the shapes, if it is known.
        digest: The digest of the file that they were made from. The default is the current file.
        file_state: The state of the file when it had that digest.
        version_1_state: What format version 1 hashed into its stamp, for detections.
    """

    image: Path | str
    image_options: dict[str, Any]
    stamp: str | None
    read_contents: Callable[[], Contents]
    read_file_scale: Callable[[], Scale | None]
    scale: Scale | None = None
    model: str | None = None
    digest: str | None = None
    file_state: FileState | None = None
    version_1_state: Any = None

    def compute_version_1_stamp(self, pixel_size: float, fields: dict[str, Any]) -> str:
        """Compute the stamp that an index of format version 1 stored for this entry."""
        return _compute_stamp((self.version_1_state, self.image_options, pixel_size, fields))


def list_image_entries(
    paths: Iterable[Path],
    model: Predictor,
    model_fingerprint: str,
    *,
    min_score: float | None = None,
    page: int | None = None,
    channels: Sequence[int] | None = None,
) -> Iterator[Entry]:
    """Yield an entry for the detections in each image, or in each page of a stack.

    Args:
        paths: The image files.
        model: The model that segments them.
        model_fingerprint: The result of `compute_fingerprint` for `model`.
        min_score: The score threshold. The default is the model's own.
        page: The page to read from a stack. The default is every page.
        channels: The channels to read.
    """

    def detect_instances(path: Path, selection: Selection) -> Contents:
        return Contents(model.segment(path, min_score, **selection._asdict()))

    stamp = None if min_score is None else _compute_stamp(float(min_score))
    for path in paths:
        file_state = read_file_state(path)
        for selection in list_selections(model.info.scaling, path, page, channels):
            yield Entry(
                path,
                build_image_options(None, *selection),
                stamp,
                partial(detect_instances, path, selection),
                partial(read_scale, path, selection.page),
                model=model_fingerprint,
                version_1_state=(model_fingerprint, min_score, file_state and file_state[:2]),
            )


def list_silhouette_entries(paths: Iterable[Path], root: Path) -> Iterator[Entry]:
    """Yield an entry for each image of one shape. A subdirectory of `root` is its label."""

    def trace_silhouette(path: Path, label: str | None) -> Contents:
        mask = read_silhouette(path)
        return Contents([outline_of(mask)], label, image_size=mask.shape)

    for path in paths:
        label = path.parent.name if root in path.parents[1:] else None
        read_contents = partial(trace_silhouette, path, label)
        yield Entry(path, {}, _compute_stamp(label), read_contents, partial(read_scale, path, None))


def list_sample_entries(samples: Iterable[Sample], class_names: Sequence[str]) -> Iterator[Entry]:
    """Yield an entry for the labelled instances of each sample, except its crowd regions."""
    for sample in samples:
        pieces = sample.pieces()
        rows = [row for row, parts in enumerate(pieces) if parts and not sample.crowd[row]]
        yield _build_outline_entry(
            sample.path,
            build_image_options(sample.path, sample.page, sample.channels),
            [merge_traced_pieces(pieces[row]) for row in rows],
            {"labels": [class_names[sample.labels[row]] for row in rows]},
            (sample.height, sample.width),
        )


def list_prediction_entries(images: Iterable[ImagePredictions]) -> Iterator[Entry]:
    """Yield an entry for each image of an output directory of `predict`."""
    for image in images:
        options = build_image_options(image.path, image.page, image.channels)
        if options.get("page") != image.page and _is_replaced(image.path, image.digest):
            options = build_image_options(None, image.page, image.channels)
        yield _build_outline_entry(
            image.path,
            options,
            image.outlines,
            {"labels": image.labels, "scores": image.scores},
            image.image_size,
            scale=image.scale,
            model=image.model,
            digest=image.digest,
        )


def list_shard_entries(paths: Iterable[Path], descriptor: Descriptor) -> Iterator[Entry]:
    """Yield an entry for each record of the shards at `paths`, for an index with `descriptor`."""

    def unpack_record(record: ShardRecord) -> Contents:
        vectors = record.get_compatible_vectors(descriptor)
        polygons = record.get_polygons()
        return Contents(polygons, record.labels, record.scores, record.image_size, vectors)

    for path in paths:
        for record in read_shard(path):
            image = record.get_location()
            yield Entry(
                image,
                build_image_options(None, record.page, record.channels),
                record.stamp,
                partial(unpack_record, record),
                # A record of format version 1 has no calibration.
                record.get_scale if record.digest else partial(read_scale, image, None),
                model=record.model,
                digest=record.digest,
                file_state=record.file_state,
                version_1_state=record.stamp,
            )


def _build_outline_entry(
    path: Path,
    image_options: dict[str, Any],
    outlines: list[np.ndarray],
    columns: dict[str, list[Any]],
    image_size: tuple[int, int],
    **attributes: Any,
) -> Entry:
    polygons = Polygons.from_arrays(outlines)
    valid_rows = np.flatnonzero(compute_areas(polygons))
    if skipped_count := len(polygons) - len(valid_rows):
        logger.warning("%s: skipped %d outlines with no area.", path, skipped_count)
    valid_columns: dict[str, Any] = {
        name: [column[row] for row in valid_rows] for name, column in columns.items()
    }
    stamp = _compute_stamp((polygons.points.tobytes(), valid_columns, image_size))
    # The name of an in-memory image, such as "image 0", is not unique across data sets.
    image = path if path.is_absolute() or path.is_file() else f"{path} {stamp}"
    if scale := attributes.get("scale"):
        stamp = _compute_stamp((stamp, *scale))
    contents = Contents(polygons.take(valid_rows), image_size=image_size, **valid_columns)

    def read_file_scale() -> Scale | None:
        file_scale = read_scale(path, image_options.get("page"))
        return None if file_scale and _is_replaced(path, attributes.get("digest")) else file_scale

    return Entry(image, image_options, stamp, lambda: contents, read_file_scale, **attributes)


def _is_replaced(path: Path, digest: str | None) -> bool:
    """Test whether the header of the file at `path` is not that of the image with `digest`."""
    return digest is not None and inspect_file(path).digest != digest


def _compute_stamp(values: Any) -> str:
    """Hash the `repr` of `values`. Indexes store the result, so it must not change."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
