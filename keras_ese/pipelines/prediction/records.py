"""The files and the images that a prediction journal records."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from keras_ese.imaging.identity import ImageIdentity

type ImageId = int | str

# A part is one output of one image. Each format is a part, and these formats have additional ones.
COCO_IMAGE_PART, COCO_ANNOTATIONS_PART = "coco image", "coco objects"
CSV_IMAGE_PART = "csv image"
YOLO_IMAGE_PART = "yolo image"


class Source(NamedTuple):
    """One input of a run: a file, with the page and the channels that are selected from it."""

    path: Path
    page: int | None = None
    channels: tuple[int, ...] | None = None


class FileState(NamedTuple):
    """The location and the content of a file.

    Attributes:
        path: The absolute path.
        size: The size in bytes when `digest` was computed.
        mtime_ns: The modification time when `digest` was computed.
        digest: The result of `compute_content_digest`. It is `None` in a migrated journal until
            the file is found with its recorded size and modification time.
    """

    path: Path
    size: int
    mtime_ns: int
    digest: str | None


@dataclass(eq=False)
class FileRecord:
    """An input file, with the columns that were taken from its name, and its images."""

    key: int
    state: FileState
    fields: Mapping[str, str] = field(default_factory=dict)
    images: list[ImageRecord] = field(default_factory=list, repr=False)


@dataclass(eq=False)
class ImageRecord:
    """One selection of page and channels from a file, or a whole video.

    Attributes:
        key: The primary key in the journal.
        file: The file that contains the image.
        page: The page, or `None` if the whole file is one image.
        channels: The segmented channels, or `None` for the default selection.
        name: The unique relative path of the image's output files, without an extension.
        image_id: The unique COCO image id.
    """

    key: int
    file: FileRecord
    page: int | None
    channels: tuple[int, ...] | None
    name: str = ""
    image_id: ImageId | None = None

    @property
    def path(self) -> Path:
        """The last known location of the file."""
        return self.file.state.path

    @property
    def identity(self) -> ImageIdentity:
        """The content, page and channels. The digest is empty while it is unknown."""
        return ImageIdentity(self.file.state.digest or "", self.page, self.channels)


class Fragment(NamedTuple):
    """The share of one image in a file that covers all images.

    Attributes:
        image: The image.
        model: The key of the model in the journal.
        content: The encoded rows.
    """

    image: ImageRecord
    model: int
    content: bytes


class ModelRecord(NamedTuple):
    """A model's fingerprint, or `None` for migrated results, and its class names by category id."""

    fingerprint: str | None
    categories: dict[int, str]
