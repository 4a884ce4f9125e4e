"""Shards: the output files of a bulk run, with one line of JSON for each image."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from keras_ese.common.validation import validate_format_version
from keras_ese.errors import DataError
from keras_ese.results.instances import Instances
from keras_ese.shapes.geometry import Polygons
from retrieval.descriptors.contours import compute_areas
from retrieval.descriptors.descriptor import Descriptor
from retrieval.image_files import FileState, escape_undecodable
from retrieval.units import Scale

FORMAT_VERSION = 2
SHARD_PREFIX, SHARD_SUFFIX = "shapes", ".jsonl"


class ShardRecord(msgspec.Struct, omit_defaults=True):
    """The instances that were detected in one image, or in one page of a stack.

    The arrays are little-endian bytes, with one row for each element of `labels`. The attributes
    from `digest` on are None in a record of format version 1.

    Attributes:
        format_version: The version of the shard format.
        source: The path or URL of the image.
        stamp: A fingerprint of the image, the model and the score threshold.
        image_size: The height and width of the image.
        labels: The class name of each instance.
        scores: The confidence score of each instance.
        polygons: `(count, point_count, 2)` float32 vertices, in pixels.
        codec: The fingerprint of the codec of `coefficients`.
        coefficients: `(count, coefficient_count)` float32 shape coefficients.
        descriptor: The string form of the descriptor of `vectors`.
        vectors: `(count, dimensions)` float16 vectors, as an index stores them.
        digest: The SHA-256 digest of the image file.
        page: The page that was segmented, or None for a whole file.
        channels: The channels that were segmented, or None for the default selection.
        model: The fingerprint of the model.
        pixel_size: The calibration of the file, or None if it has none.
        unit: The unit of `pixel_size`.
        file_state: The size, modification time and inode of a local file.
        encoded_source: The bytes of a path that is not UTF-8. `source` then has escapes.
    """

    format_version: int
    source: str
    stamp: str
    image_size: tuple[int, int]
    labels: list[str]
    scores: list[float]
    polygons: bytes
    codec: str
    coefficients: bytes
    descriptor: str
    vectors: bytes
    digest: str | None = None
    page: int | None = None
    channels: tuple[int, ...] | None = None
    model: str | None = None
    pixel_size: float | None = None
    unit: str | None = None
    file_state: FileState | None = None
    encoded_source: bytes | None = None

    @classmethod
    def from_instances(
        cls, instances: Instances, source: str, stamp: str, descriptor: Descriptor, **origin: Any
    ) -> ShardRecord:
        """Create a record from a model's output. Instances with zero area are dropped.

        Args:
            instances: The instances that were detected in one image.
            source: The path or URL of the image.
            stamp: A fingerprint of the image, the model and the score threshold.
            descriptor: The descriptor that computes `vectors`.
            **origin: The attributes from `digest` to `file_state`.
        """
        instances = instances[compute_areas(Polygons.from_arrays(instances.polygons)) > 0]
        polygons = Polygons.from_arrays(instances.polygons)
        vectors = descriptor.compute_vectors(polygons, compute_areas(polygons))
        return cls(
            format_version=FORMAT_VERSION,
            source=escape_undecodable(source),
            stamp=stamp,
            image_size=instances.image_size,
            labels=instances.names,
            scores=instances.scores.tolist(),
            polygons=instances.polygons.astype("<f4").tobytes(),
            codec=instances.codec.fingerprint,
            coefficients=instances.coefficients.astype("<f4").tobytes(),
            descriptor=str(descriptor),
            vectors=vectors.astype("<f2").tobytes(),
            encoded_source=None if escape_undecodable(source) == source else os.fsencode(source),
            **origin,
        )

    def get_location(self) -> Path | str:
        """Return the path of a local image, or the URL of any other."""
        source = os.fsdecode(self.encoded_source or self.source)
        return source if "://" in source else Path(source)

    def get_scale(self) -> Scale | None:
        """Return the calibration of the image file, or None if it has none."""
        return Scale(self.pixel_size, self.unit) if self.pixel_size and self.unit else None

    def get_polygons(self) -> np.ndarray:
        """Return the polygons as a read-only array of shape `(count, point_count, 2)`."""
        instance_count = len(self.labels)
        # NumPy cannot infer a dimension of an empty array.
        point_count = -1 if instance_count else 3
        return np.frombuffer(self.polygons, "<f4").reshape(instance_count, point_count, 2)

    def get_compatible_vectors(self, descriptor: Descriptor) -> np.ndarray | None:
        """Return the float16 vectors for a pixel size of 1, or None if `descriptor` differs."""
        if not self.labels or str(descriptor) != self.descriptor:
            return None
        return np.frombuffer(self.vectors, "<f2").reshape(len(self.labels), -1)


def find_shards(path: Path) -> list[Path]:
    """List the shards in a bulk run's output directory, or return `[path]` if it is a shard."""
    if path.is_dir():
        return sorted(path.glob(f"{SHARD_PREFIX}-*{SHARD_SUFFIX}"))
    return [path] if path.suffix == SHARD_SUFFIX else []


def read_shard(path: Path) -> Iterator[ShardRecord]:
    """Read the records of a shard.

    Args:
        path: The path of a `.jsonl` shard.

    Yields:
        One record for each image.

    Raises:
        DataError: If a line is malformed, or is in the format of a newer release.

    Example:
        ```python
        for record in read_shard(Path("output/shapes-00000-of-00001.jsonl")):
            print(record.source, len(record.labels))
        ```
    """
    with path.open("rb") as file:
        for line_number, line in enumerate(file, start=1):
            try:
                version = msgspec.json.decode(line, type=_RecordHeader).format_version
                validate_format_version(path, version, FORMAT_VERSION, DataError)
                yield msgspec.json.decode(line, type=ShardRecord)
            except msgspec.DecodeError as error:
                raise DataError(
                    f"{path}, line {line_number}: not a whole record ({error}). The shard is "
                    "truncated or corrupt; write it again."
                ) from None


class _RecordHeader(msgspec.Struct):
    """The field that records of every format version have."""

    format_version: int
