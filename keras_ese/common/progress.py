"""The type of a progress-bar hook."""

from collections.abc import Callable, Iterable
from typing import Any

# Wraps an iterable and yields the same items while it reports progress. `iter` reports nothing.
type ProgressWrapper = Callable[[Iterable[Any]], Iterable[Any]]
