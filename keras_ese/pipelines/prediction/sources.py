"""The inputs of a prediction run: their discovery and their pages."""

import logging
from collections.abc import Sequence
from pathlib import Path

from keras_ese.common.files import walk_files
from keras_ese.data.inputs import find_inputs
from keras_ese.errors import ConfigError
from keras_ese.imaging.listing import is_image_filename, is_unsupported_image_filename
from keras_ese.imaging.video import is_video_path
from keras_ese.inference.channel_selection import list_selections
from keras_ese.inference.model_info import InputScaling
from keras_ese.pipelines.prediction.records import Source

logger = logging.getLogger(__name__)


def find_sources(paths: Sequence[Path]) -> dict[Path, int | str | None]:
    """Expand the absolute `inputs` of `predict` to file paths, each with its image id or `None`.

    Images in unsupported formats are included, so that the run reports them as unreadable.
    """
    if not paths:
        raise ConfigError("`inputs` must contain at least one path. Received an empty sequence.")
    readable_inputs: list[Path] = []
    unsupported_paths: list[Path] = []
    video_paths: list[Path] = []
    for path in paths:
        names = list(walk_files(path)) if path.is_dir() else []
        unsupported_names = list(filter(is_unsupported_image_filename, names))
        unsupported_paths += map(Path, unsupported_names)
        video_paths += filter(is_video_path, map(Path, names))
        if not unsupported_names or any(map(is_image_filename, names)):
            readable_inputs.append(path)
    sources = find_inputs(readable_inputs) if readable_inputs else {}
    for path in video_paths:
        if path not in sources:
            logger.warning("%s: skipping a video. To process it, pass its own path.", path)
    return sources | {path: sources.get(path) for path in unsupported_paths}


def split_into_pages(
    scaling: InputScaling, path: Path, page: int | None, channels: Sequence[int] | None
) -> list[Source]:
    """Return a source for each selected page of a stack, or one for an image or a video."""
    if is_video_path(path):
        return [Source(path, None, None if channels is None else tuple(channels))]
    return [
        Source(path, *selection) for selection in list_selections(scaling, path, page, channels)
    ]
