"""Limits and checks that apply to every image format."""

from collections.abc import Sequence

from keras_ese.errors import ImageError

MAX_PIXELS = 2**30


def resolve_page_index(page: int | None, page_count: int) -> int:
    """Return the index of the page to decode. `page` is ignored if the file has one page.

    Raises:
        ImageError: If the file has several pages and `page` is `None` or out of range.
    """
    if page_count == 1:
        return 0
    if page is None or not 0 <= page < page_count:
        raise ImageError(
            f"a stack of {page_count} pages requires a `page` from 0 to {page_count - 1}. "
            f"Received: page={page}."
        )
    return page


def locate_page(page_index: int, page_counts: Sequence[int]) -> tuple[int, int]:
    """Return the index of the series that contains a page, and the page's index in that series."""
    for series_index, page_count in enumerate(page_counts):
        if page_index < page_count:
            return series_index, page_index
        page_index -= page_count
    raise ImageError("the file contains no image.")


def check_pixel_count(height: int, width: int) -> None:
    """Raise `ImageError` if a page has more than `MAX_PIXELS` pixels."""
    if height * width > MAX_PIXELS:
        raise ImageError(f"the size {width} x {height} exceeds the limit of {MAX_PIXELS:,} pixels.")


def check_plane_count(plane_count: int, declared_count: int) -> None:
    """Raise `ImageError` if a file stores fewer planes than its metadata declares."""
    if plane_count < declared_count:
        raise ImageError(
            f"truncated; only {plane_count} of the {declared_count} declared planes are readable."
        )
