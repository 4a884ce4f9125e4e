"""The cache file of a FAISS index: the serialized index, then a trailer that validates it."""

import logging
import os
import secrets
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import faiss

from keras_ese.common.files import write_atomically
from retrieval.storage.shape_store import Commit

logger = logging.getLogger(__name__)

CACHE_FILENAME = "vectors.faiss"
_MAGIC = b"kESE-001"
# The magic number, a `Commit`, the trained size, and the CRC-32 of the serialized index.
_TRAILER = struct.Struct("<8s6q")
_BLOCK_BYTES = 1 << 20


class CachedIndex(NamedTuple):
    """The content of a cache file.

    Attributes:
        faiss_index: The FAISS index.
        commit: The state of the store that `faiss_index` represents.
        trained_size: The number of shapes in the store when `faiss_index` was trained.
    """

    faiss_index: faiss.Index
    commit: Commit
    trained_size: int


def save_faiss_index(
    directory: Path, faiss_index: faiss.Index, commit: Commit, trained_size: int
) -> None:
    """Replace the cache file in `directory` atomically. See `CachedIndex` for the arguments.

    A failure is logged and not raised, because the cache can be rebuilt from the store.
    """
    path = directory / CACHE_FILENAME
    temporary_path = directory / f"{CACHE_FILENAME}.{secrets.token_hex(4)}.tmp"
    checksum = 0

    def write_block(block: bytes) -> int:
        nonlocal checksum
        checksum = zlib.crc32(block, checksum)
        return file.write(block)

    try:
        for stale_path in directory.glob(f"{CACHE_FILENAME}.*.tmp"):
            stale_path.unlink(missing_ok=True)
        # No flush is needed: the checksum detects a file that a power failure truncated.
        with (
            write_atomically(path, temporary_path, durable=False),
            temporary_path.open("wb") as file,
        ):
            faiss.write_index(faiss_index, faiss.PyCallbackIOWriter(write_block, _BLOCK_BYTES))
            file.write(_TRAILER.pack(_MAGIC, *commit, trained_size, checksum))
    except (OSError, RuntimeError) as error:
        logger.warning("Cannot save %s, so it will be rebuilt: %s", path, error)


def load_faiss_index(directory: Path) -> CachedIndex | None:
    """Load the cache file in `directory`, or return None if it is missing or corrupt."""
    path = directory / CACHE_FILENAME
    try:
        with path.open("rb") as file:
            index_bytes = file.seek(-_TRAILER.size, os.SEEK_END)
            magic, *commit, trained_size, expected_checksum = _TRAILER.unpack(file.read())
            # FAISS does not validate the sizes in a file, so verify the checksum before parsing.
            file.seek(0)
            checksum = 0
            for offset in range(0, index_bytes, _BLOCK_BYTES):
                checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, index_bytes - offset)), checksum)
            if magic == _MAGIC and checksum == expected_checksum:
                file.seek(0)
                faiss_index = faiss.read_index(faiss.PyCallbackIOReader(file.read, _BLOCK_BYTES))
                return CachedIndex(faiss_index, Commit(*commit), trained_size)
    except FileNotFoundError:
        return None
    except OSError, RuntimeError:
        pass
    logger.warning("Cannot read %s, so it will be rebuilt.", path)
    return None
