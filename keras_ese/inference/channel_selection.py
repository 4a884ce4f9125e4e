"""The selection of the pages and channels of an image that a model segments."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_ese.data import Sample
from keras_ese.errors import ImageError
from keras_ese.imaging.decoding import ImageSource, read_image
from keras_ese.imaging.metadata import read_image_metadata
from keras_ese.imaging.opening import ImageFile, wrap_decode_errors
from keras_ese.imaging.stains import find_stain_channels
from keras_ese.inference.model_info import InputScaling
from keras_ese.results.source_image import has_pages_as_channels


class ModelInput(NamedTuple):
    """A decoded image, reduced to the channels that a model segments.

    Attributes:
        pixels: The array to pass to `Predictor.run`.
        channels: The result of `resolve_channels`.
    """

    pixels: np.ndarray
    channels: tuple[int, ...] | None


class Selection(NamedTuple):
    """One image of a file, as the `page` and `channels` arguments of `Predictor.segment`."""

    page: int | None
    channels: tuple[int, ...] | None


def list_selections(
    scaling: InputScaling, file: ImageFile, page: int | None, channels: Sequence[int] | None
) -> list[Selection]:
    """List the images of a file that `predict`, `index add` and `bulk` segment.

    Args:
        scaling: The model's `info.scaling`.
        file: The path or the bytes of an image file. If it is unreadable, the result has one
            selection, so that the error is reported when that is decoded.
        page: The page to read from a stack. The default is every page. A file that has one page
            ignores it.
        channels: The channels to read. The default is the model's stored selection, if the file
            has those channels.
    """
    channels = None if channels is None else tuple(channels)
    try:
        metadata = read_image_metadata(file)
    except ImageError:
        return [Selection(None, channels)]
    if channels is None and (stored_channels := scaling.source_channels):
        selects_pages = scaling.channels_are_pages and page is None and metadata.page_count > 1
        if selects_pages or metadata.channel_count > max(stored_channels):
            channels = stored_channels
    if metadata.page_count == 1 or (page is None and has_pages_as_channels(metadata, channels)):
        return [Selection(None, channels)]
    pages = range(metadata.page_count) if page is None else [page]
    return [Selection(index, channels) for index in pages]


def resolve_channels(
    scaling: InputScaling, all_channels: np.ndarray, channels: Sequence[int] | None = None
) -> tuple[int, ...] | None:
    """Determine which channels of an image a model segments.

    An explicit selection takes precedence over the model's stored one. Without either, a
    one-channel model takes the only channel with signal, and averages only a single stain or a
    color photo.

    Args:
        scaling: The model's `info.scaling`.
        all_channels: The image, of shape `(height, width, channels)`, without alpha.
        channels: The explicit selection, if any.

    Returns:
        The zero-based channel indices, or `None` for a whole image of up to three channels.

    Raises:
        ImageError: If the channels are ambiguous, or their count does not suit the model.
    """
    channel_count = all_channels.shape[2]
    if channels is not None:
        _validate_channel_count(scaling, len(channels), f"channels={list(channels)} selects")
        return tuple(map(int, channels))
    if stored_channels := scaling.source_channels:
        if channel_count > max(stored_channels):
            return stored_channels
        if channel_count != len(stored_channels):
            raise ImageError(
                f"the model was trained on channels={list(stored_channels)}, but the image has "
                f"{channel_count} channels. Select the equivalent ones with `channels` (--channel)."
            )
    if scaling.channels == 1 and channel_count > 1:
        stain_channels = find_stain_channels(all_channels)
        if len(stain_channels) > 1:
            photo_hint = " If it is a color photo, select all three." if channel_count == 3 else ""
            raise ImageError(
                f"the model takes one channel, but the image has {channel_count} channels, of "
                f"which {list(stain_channels)} show different stains. Select the one to segment "
                f"with `channels` (--channel).{photo_hint}"
            )
        return stain_channels or (None if channel_count == 3 else (0,))
    _validate_channel_count(scaling, channel_count, "the image has")
    return tuple(range(channel_count)) if channel_count > 3 else None


def read_model_input(
    scaling: InputScaling,
    source: ImageSource,
    page: int | None = None,
    channels: Sequence[int] | None = None,
) -> ModelInput:
    """Decode an image, and select its channels with `resolve_channels`.

    Raises:
        ImageError: If `source` cannot be decoded, or its channels do not suit the model.
    """
    with wrap_decode_errors(source):
        is_file = isinstance(source, str | os.PathLike | bytes)
        if channels is None and page is None and is_file and scaling.channels_are_pages:
            is_stack = read_image_metadata(source).page_count > 1  # type: ignore[arg-type]
            channels = scaling.source_channels if is_stack else None
        if channels is not None:
            pixels = read_image(source, page, channels)
            channels = resolve_channels(scaling, pixels, channels)
        else:
            pixels = _read_candidate_channels(scaling, source, page)
            if channels := resolve_channels(scaling, pixels):
                pixels = read_image(pixels, channels=channels)
    if pixels.shape[2] == 2 and scaling.channels == 3:
        pixels = np.pad(pixels, [(0, 0), (0, 0), (0, 1)])  # Red and green, without blue.
    return ModelInput(pixels, channels)


def read_sample_input(scaling: InputScaling, sample: Sample) -> ModelInput:
    """Decode a dataset's sample with `read_model_input`, and verify its size."""
    source = sample.path if sample.content is None else sample.content
    try:
        model_input = read_model_input(scaling, source, sample.page, sample.channels)
    except ImageError as error:
        raise ImageError(error.reason, sample.path) from None
    sample.validate_size(model_input.pixels)
    return model_input


def _read_candidate_channels(
    scaling: InputScaling, source: ImageSource, page: int | None
) -> np.ndarray:
    """Read all channels except alpha. An array's fourth channel is data if the model takes it."""
    takes_fourth_channel = 3 in (scaling.source_channels or range(scaling.channels))
    if takes_fourth_channel and isinstance(source, np.ndarray) and source.shape[2:] == (4,):
        return read_image(source, channels=range(4))
    return read_image(source, page)


def _validate_channel_count(scaling: InputScaling, channel_count: int, subject: str) -> None:
    valid_counts = {scaling.channels}
    if scaling.converts_channels:
        valid_counts = {1, 3} if scaling.channels == 1 else {1, 2, 3}
    if channel_count not in valid_counts:
        raise ImageError(
            f"{subject} {channel_count} channels, but the model takes {scaling.channels}. "
            f"Select {scaling.channels} with `channels` (--channel)."
        )
