"""Non-fatal problems in a dataset, such as skipped annotations and missing images."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from keras_ese.errors import ImageError

# The `Fault.kind` of a box annotation.
BOX_ONLY = "box with no outline"
BOX_ADVICE = "To convert boxes to outlines, run `keras-ese outline DATA --out DIRECTORY`."


class Fault(NamedTuple):
    """A non-fatal problem in a dataset.

    Attributes:
        file: The path of the affected image or annotation file.
        kind: A short fixed description, by which faults are grouped and counted.
        detail: The location in the file, or the invalid value. It may be empty.
    """

    file: str
    kind: str
    detail: str = ""

    @classmethod
    def from_image_error(cls, file: object, kind: str, error: ImageError) -> Fault:
        """Create a fault whose `detail` is the reason of `error`."""
        return cls(str(file), kind, error.reason.rstrip("."))

    def __str__(self) -> str:
        return f"{self.file}: {self.kind}" + (f" ({self.detail})" if self.detail else "")


def count_faults_by_kind(faults: Iterable[Fault]) -> dict[str, int]:
    """Count the faults of each `kind`, ordered from the most to the least frequent."""
    return dict(Counter(fault.kind for fault in faults).most_common())


def summarize_faults(faults: Iterable[Fault]) -> str:
    """Format one indented line per `kind`, with its first fault and the count of the others."""
    faults = list(faults)
    first_fault_by_kind = {fault.kind: fault for fault in reversed(faults)}
    lines = []
    for kind, count in count_faults_by_kind(faults).items():
        suffix = f", and {count - 1:,} more of this kind" if count > 1 else ""
        lines.append(f"  {first_fault_by_kind[kind]}{suffix}")
        if kind == BOX_ONLY:
            lines.append(f"    {BOX_ADVICE}")
    return "\n".join(lines)
