"""Digests that identify an image by its content, whatever its name and directory.

Runs store these digests, so a change to their definition needs a new version of `split.json`.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import compress
from pathlib import Path

import numpy as np

from keras_ese.common.concurrency import prefetch_map
from keras_ese.data import Sample
from keras_ese.errors import ImageError

# Two samples are the same image if they have any digest in common.
type Digests = frozenset[str]

_BLOCK_BYTES = 4096
_BLOCK_COUNT = 64
# JPEG and PNG are entropy-coded, so one changed pixel changes the size or the subsequent bytes.
_COMPRESSED_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_COMPRESSED_BLOCK_COUNT = 4
# Decoding more pixels than this would delay the start of training by over a second.
_MAX_DECODED_PIXELS = 64_000_000
_DECODING_THREAD_COUNT = 4


def compute_digests(samples: Sequence[Sample], always_decode: bool = False) -> list[Digests]:
    """Compute the digests of each sample.

    The file digest is independent of the decoder and of the selected channels. The pixel digest
    also matches a copy in another lossless format, or with other metadata.

    Args:
        samples: The images.
        always_decode: Whether to compute pixel digests even if `samples` has over 64 megapixels.

    Raises:
        ImageError: If an image file cannot be opened.
    """
    hash_file = cache(_hash_file)  # The pages of a stack share one file.
    digests = []
    for sample in samples:
        content = sample.content
        source_digest = hash_file(sample.path) if content is None else _hash_content(content)
        digests.append(frozenset([f"{source_digest}:{sample.page or 0}"]))
    pixel_count = sum(sample.height * sample.width for sample in samples)
    if pixel_count > _MAX_DECODED_PIXELS and not always_decode:
        return digests
    pixel_digests = prefetch_map(
        _hash_pixels, samples, 4 * _DECODING_THREAD_COUNT, _DECODING_THREAD_COUNT
    )
    return list(map(frozenset.union, digests, pixel_digests, strict=True))


def match_digests(image_digests: Sequence[Digests], known_digests: Digests) -> np.ndarray:
    """Return a Boolean array that is true for each image with a digest in `known_digests`."""
    return np.array([not known_digests.isdisjoint(digests) for digests in image_digests], bool)


def merge_digests(image_digests: Sequence[Digests], is_selected: np.ndarray) -> Digests:
    """Return the union of the digests of the images for which `is_selected` is true."""
    return frozenset().union(*compress(image_digests, is_selected))


def _hash_file(path: Path) -> str:
    """Hash the size of a file and evenly spaced blocks of it, which cover all of a small file."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            blocks = [file.read(_BLOCK_BYTES)]
            is_compressed = blocks[0].startswith(_COMPRESSED_SIGNATURES)
            block_count = _COMPRESSED_BLOCK_COUNT if is_compressed else _BLOCK_COUNT
            for index in range(1, block_count):
                file.seek(max(size - _BLOCK_BYTES, 0) * index // (block_count - 1))
                blocks.append(file.read(_BLOCK_BYTES))
    except OSError as error:
        raise ImageError(f"the file cannot be read: {error.strerror}.", path) from None
    return _hash_bytes(str(size), b"".join(blocks))


def _hash_pixels(sample: Sample) -> Digests:
    # The code that trains on or scores an undecodable image reports it.
    with suppress(ImageError):
        return frozenset([_hash_content(sample.image())])
    return frozenset()


def _hash_content(content: np.ndarray | bytes) -> str:
    if isinstance(content, bytes):
        return _hash_bytes("", content)
    return _hash_bytes(f"{content.shape}{content.dtype.str}", content.tobytes())


def _hash_bytes(header: str, content: bytes) -> str:
    digest = hashlib.sha256(header.encode())
    digest.update(content)
    return digest.hexdigest()[:24]
