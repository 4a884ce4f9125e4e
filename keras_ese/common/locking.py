"""An exclusive lock between processes and threads."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from keras_ese.errors import ConfigError


@contextmanager
def hold_lock(path: Path, conflict_message: str) -> Iterator[None]:
    """Hold a lock within the block. The operating system releases it if the process is killed.

    It is SQLite's file lock, which works on every platform, and also between threads.

    Args:
        path: The lock file. It is created empty if it is missing, and its holder may delete it.
        conflict_message: The error message if the lock is already held.

    Raises:
        ConfigError: If the lock is already held, or the file system does not support locks.
    """
    # Create the file with Python, whose errors name the cause. An existing file is not opened,
    # because closing a descriptor releases every POSIX lock that this process has on the file.
    if not path.exists():
        path.touch()
    with closing(sqlite3.connect(path, timeout=0)) as connection:
        try:
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.DatabaseError as error:
            is_held = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
            message = conflict_message if is_held else f"{path} cannot be locked: {error}."
            raise ConfigError(message) from None
        if not path.exists():  # The previous holder deleted the file after it was opened here.
            raise ConfigError(conflict_message)
        yield
