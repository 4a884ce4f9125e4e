"""A pytest plugin that divides the test files between xdist's workers, for `--dist loadgroup`."""

import pytest

# Each worker builds its own session fixtures, so the files that use these run on one worker.
EXPENSIVE_FIXTURES = {"trained_model", "stub_export_directory"}
SHARED_GROUP = "expensive_fixtures"
# The longest groups start first, so that no worker is left with one of them at the end.
LONGEST_GROUPS = (
    SHARED_GROUP,
    "tests/docs/test_manual.py",
    "tests/docs/test_notebooks.py",
    "tests/models/detectors/test_detectors.py",
    "tests/cli/test_train.py",
    "tests/training/test_mirrored_strategy.py",
    "tests/pipelines/training_run/test_distributed.py",
)


def pytest_collection_modifyitems(items):
    shared_paths = {item.path for item in items if EXPENSIVE_FIXTURES & set(item.fixturenames)}

    def get_group(item):
        return SHARED_GROUP if item.path in shared_paths else item.nodeid.partition("::")[0]

    for item in items:
        item.add_marker(pytest.mark.xdist_group(get_group(item)))
    ranks = {group: rank for rank, group in enumerate(LONGEST_GROUPS)}
    items.sort(key=lambda item: ranks.get(get_group(item), len(ranks)))
