"""The assignment of unique output names and COCO image ids to images."""

import itertools
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from keras_ese.common.files import normalize_filename
from keras_ese.pipelines.prediction.records import ImageId, ImageRecord

logger = logging.getLogger(__name__)

# File systems limit a file name to 255 bytes, which must also hold a counter and an extension.
_MAX_STEM_BYTES = 200


def find_common_directory(paths: Iterable[Path]) -> Path | None:
    """Return the deepest directory that contains all files, or `None` if there is none."""
    try:
        return Path(os.path.commonpath({path.parent for path in paths}))
    except ValueError:  # There is no path, or the paths are on different Windows drives.
        return None


def assign_output_names(images: Collection[ImageRecord], all_images: Iterable[ImageRecord]) -> None:
    """Give each of `images` that has no name one that none of `all_images` has."""
    used_names = {normalize_filename(image.name) for image in all_images}
    root = find_common_directory(image.path for image in images)
    for image in images:
        if image.name:
            continue
        suffix = "" if image.page is None else f"_page{image.page:04}"
        if image.channels is not None:
            suffix += f"_channel{'-'.join(map(str, image.channels))}"
        relative_path = image.path.relative_to(root or image.path.anchor)
        candidates = (name + suffix for name in _generate_candidate_names(relative_path))
        image.name = next(name for name in candidates if normalize_filename(name) not in used_names)
        used_names.add(normalize_filename(image.name))


def assign_image_ids(
    requested_ids: Mapping[ImageRecord, ImageId | None], all_images: Iterable[ImageRecord]
) -> None:
    """Give each image its requested id, or else its current id, or else the lowest unused id.

    Args:
        requested_ids: For each image of the run, its id in the annotations, or `None`.
        all_images: All images of the journal. An image that requests no id keeps its own.
    """
    owners = {image.image_id: image for image in all_images if requested_ids.get(image) is None}
    owners.pop(None, None)
    displaced_images, conflicting_paths = [], []
    for image, image_id in requested_ids.items():
        if image_id is not None and owners.setdefault(image_id, image) is image:
            image.image_id = image_id
        elif owners.get(image.image_id) is not image:
            displaced_images.append(image)
            if image_id is not None and owners[image_id].file is not image.file:
                conflicting_paths.append(image.path)
    if conflicting_paths:
        logger.warning(
            "%d images, such as %s, get new image ids, because theirs are already in use.",
            len(conflicting_paths),
            conflicting_paths[0],
        )
    for image in displaced_images:
        if image.image_id is not None and owners.setdefault(image.image_id, image) is not image:
            image.image_id = None
    unused_ids = (number for number in itertools.count(1) if number not in owners)
    for image in displaced_images:
        if image.image_id is None:
            image.image_id = next(unused_ids)


def _generate_candidate_names(relative_path: Path) -> Iterator[str]:
    """Yield `plate/a`, `plate/a_png`, `plate/a_2`, `plate/a_3` and so on for `plate/a.png`."""
    stem = os.fsencode(relative_path.stem)[:_MAX_STEM_BYTES].decode(errors="ignore") or "_"
    directories = [os.fsencode(part).decode(errors="ignore") for part in relative_path.parts[:-1]]
    # YOLO derives a label path by replacing the last directory named `images` in the image path.
    name = PurePosixPath(*(part for part in directories if part not in ("images", "..")), stem)
    extension = relative_path.suffix[1:].encode("ascii", "ignore").decode()
    yield str(name)
    yield f"{name}_{extension}"
    for number in itertools.count(2):
        yield f"{name}_{number}"
