"""One exception for the many ways in which libraries report a full disk."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keras_ese.errors import DiskFullError, EseError

_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
# SQLite reports EDQUOT, and ENOSPC on its shared-memory file, as I/O errors.
_SQLITE_SPACE_CODES = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR_WRITE,
    sqlite3.SQLITE_IOERR_SHMSIZE,
)
# The message of a failed C++ stream, which has no errno. OpenVINO writes through one.
_STREAM_ERROR_MESSAGE = "iostream error"


@contextmanager
def translate_disk_full_errors(path: str | Path) -> Iterator[None]:
    """Raise `DiskFullError` if the block fails for lack of disk space or quota.

    Args:
        path: The file or directory that the block writes, for the error message.
    """
    try:
        yield
    except EseError:
        raise
    except Exception as error:
        if cause := _find_disk_full_cause(error):
            raise DiskFullError(*cause, os.fspath(path)) from error
        raise


def _find_disk_full_cause(error: BaseException | None) -> tuple[int, str] | None:
    """Return the errno and the reason if `error`, or an error that led to it, is a full disk."""
    # Closing a partly written zip or HDF5 file raises a second error, which hides the first.
    while error is not None:
        for number in _SPACE_ERRNOS:
            # h5py, TensorFlow and Beam have the operating system's reason only in their messages.
            if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
                return number, os.strerror(number)
        is_sqlite_error = getattr(error, "sqlite_errorcode", None) in _SQLITE_SPACE_CODES
        if is_sqlite_error or _STREAM_ERROR_MESSAGE in str(error):
            return errno.ENOSPC, " ".join(str(error).split())
        error = error.__cause__ or error.__context__
    return None
