"""Detection of truncated video files, from the byte lengths that their containers declare.

A frame count cannot do this: many containers only estimate it, and edit lists hide frames.
"""

import struct
from pathlib import Path
from typing import BinaryIO

_MP4_FIRST_BOX_TYPES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_MP4_MEDIA_BOX_TYPES = (b"moov", b"moof", b"mdat")
_EBML_HEADER_ID = b"\x1a\x45\xdf\xa3"
_EBML_SEGMENT_ID = b"\x18\x53\x80\x67"
_UNKNOWN_RIFF_LENGTH = 2**32 - 1


def read_declared_size(path: Path) -> int:
    """Return the byte count that an MP4, QuickTime, AVI or Matroska file declares, or else 0."""
    with open(path, "rb") as file:
        signature = file.read(8)
        file.seek(0)
        if signature.startswith(b"RIFF"):
            return _read_riff_size(file)
        if signature.startswith(_EBML_HEADER_ID):
            return _read_matroska_size(file)
        return _read_mp4_size(file) if signature[4:] in _MP4_FIRST_BOX_TYPES else 0


def _read_riff_size(file: BinaryIO) -> int:
    """Find the end of the last RIFF chunk. An AVI file over 1 GiB has several."""
    end = 0
    while len(header := file.read(8)) == 8:
        chunk_id, length = struct.unpack("<4sI", header)
        if chunk_id != b"RIFF" or length == _UNKNOWN_RIFF_LENGTH:
            break
        end = file.tell() + length
        file.seek(end + length % 2)
    return end


def _read_mp4_size(file: BinaryIO) -> int:
    """Find the end of the last box of media. Some cameras append data that is not a box."""
    offset = end = 0
    while len(header := file.read(16)) == 16:
        length, box_type, extended_length = struct.unpack(">I4sQ", header)
        length = extended_length if length == 1 else length
        if length < 8 or not box_type.isascii():  # A length of 0 extends to the end of the file.
            break
        offset += length
        end = offset if box_type in _MP4_MEDIA_BOX_TYPES else end
        file.seek(offset)
    return end


def _read_matroska_size(file: BinaryIO) -> int:
    """Find the end of the segment that follows the EBML header."""
    file.seek(len(_EBML_HEADER_ID))
    file.seek(_read_ebml_length(file), 1)
    if file.read(len(_EBML_SEGMENT_ID)) != _EBML_SEGMENT_ID:
        return 0
    length = _read_ebml_length(file)
    return file.tell() + length


def _read_ebml_length(file: BinaryIO) -> int:
    """Read a variable-length integer. A live recording has all bits set, which is read as 0."""
    first_byte = file.read(1)
    byte_count = 9 - int.from_bytes(first_byte).bit_length()
    mask = 2 ** (7 * byte_count) - 1
    length = int.from_bytes(first_byte + file.read(byte_count - 1)) & mask
    return 0 if length == mask else length
