"""The signature names and status codes of a SavedModel export.

Stored exports and third-party clients depend on these values, so they must not change.
"""

from enum import IntEnum, StrEnum

# The maximum pixel count that the graph decodes from one file. It admits a 64-megapixel image.
MAX_FILE_PIXELS = 2**26
# Relative to the version directory. TF Serving runs these requests before it serves a version.
WARMUP_REQUESTS_PATH = "assets.extra/tf_serving_warmup_requests"


class Signature(StrEnum):
    """The names of the SavedModel's entry points."""

    DEFAULT = "serving_default"
    WITH_MIN_SCORE = "with_min_score"
    COMPACT = "compact"
    FROM_PIXELS = "from_pixels"
    INFO = "info"


class Status(IntEnum):
    """The values of the `status` output, which has one value per image of a request."""

    OK = 0
    EMPTY = 1
    NOT_AN_IMAGE = 2
    TOO_LARGE = 3
    WRONG_CHANNELS = 4
