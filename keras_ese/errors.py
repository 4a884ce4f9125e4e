"""Exceptions for problems that the user can fix. Each message names the input and the cause."""


class EseError(Exception):
    """The base class of all keras-ese exceptions."""


class DataError(EseError, ValueError):
    """A dataset or its annotations are invalid."""


class ImageError(DataError):
    """An image or a video cannot be read.

    Attributes:
        reason: The cause, without the name of the file.
        source: The path of the file, or a description of an image in memory, if it is known.
    """

    def __init__(self, reason: str, source: object = None) -> None:
        super().__init__(reason, source)
        self.reason, self.source = reason, source

    def __str__(self) -> str:
        return self.reason if self.source is None else f"{self.source}: {self.reason}"


class ShapeError(EseError, ValueError):
    """A polygon or a set of coefficients does not describe a valid shape."""


class ConfigError(EseError, ValueError):
    """An argument or a config value is unknown or out of range."""


class ModelError(EseError):
    """A model cannot be loaded, trained or exported."""


class DiskFullError(EseError, OSError):
    """A write failed for lack of disk space or quota. Its `filename` is the destination."""

    def __str__(self) -> str:
        return (
            f"Cannot write {self.filename}: {self.strerror}. Free space on its disk, or raise "
            "your quota, and try again."
        )


class ShapeIndexError(EseError):
    """A shape index cannot be opened or modified."""


class ServingError(EseError):
    """A server is unreachable or rejected a request."""
