"""Grouping of the samples that a split must keep together."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from keras_ese.data.sample import Sample
from keras_ese.imaging.identity import compute_content_digest

_PROBE_BYTES = 4096


def compute_group_keys(samples: Sequence[Sample]) -> list[Hashable]:
    """Return a key for each sample, which is equal for all samples of one source image.

    Byte-identical copies share a key, as do Roboflow's `<name>.rf.<hash>.jpg` augmentations. So do
    the pages of a stack, unless all samples come from that stack.
    """
    from scipy.cluster.hierarchy import DisjointSet

    file_keys = _compute_file_keys({sample.path for sample in samples if sample.content is None})
    content_keys = [
        file_keys[sample.path] if sample.content is None else _compute_content_key(sample.content)
        for sample in samples
    ]
    if len(set(content_keys)) == 1:
        return [sample.page for sample in samples]
    groups = DisjointSet(content_keys)
    key_by_name: dict[str, Hashable] = {}
    for sample, key in zip(samples, content_keys, strict=True):
        name, separator, _ = sample.path.name.partition(".rf.")
        if separator:
            groups.merge(key, key_by_name.setdefault(name, key))
    return [groups[key] for key in content_keys]


def _compute_content_key(content: np.ndarray | bytes) -> Hashable:
    if isinstance(content, bytes):
        return compute_content_digest(content)
    return content.shape, compute_content_digest(content.tobytes())


def _compute_file_keys(paths: Iterable[Path]) -> dict[Path, Hashable]:
    """Map each path to a key that only byte-identical files share, with minimal reads."""
    keys: dict[Path, Hashable] = dict.fromkeys(paths)
    # Each function is more expensive than the last, and runs only on files that are still equal.
    key_functions: list[Callable[[Path], Hashable]] = [_hash_probe, compute_content_digest]
    for compute_key in key_functions:
        key_counts = Counter(keys.values())
        for path in [path for path, key in keys.items() if key_counts[key] > 1]:
            keys[path] = os.path.realpath(path)  # For a file that is missing.
            with suppress(OSError):
                keys[path] = compute_key(path)
    return keys


def _hash_probe(path: Path) -> Hashable:
    """Return the size of a file and a hash of the block at its middle."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(size // 2)
        return size, hash(file.read(_PROBE_BYTES))
