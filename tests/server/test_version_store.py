"""Loading of old versions on request."""

import shutil

import pytest

from keras_ese.errors import ConfigError
from keras_ese.server import version_store
from keras_ese.server.model_manager import ModelManager
from keras_ese.server.version_store import MAX_PINNED_VERSIONS, VersionStore


@pytest.fixture
def loaded_numbers(tmp_path, monkeypatch):
    """The numbers of the versions that were loaded, among the versions 1 to 9 in `tmp_path`."""
    numbers = []
    monkeypatch.setattr(version_store, "_load_session", lambda path: numbers.append(int(path.name)))
    for number in range(1, 10):
        (tmp_path / str(number)).mkdir()
    return numbers


def test_store_loads_on_request_and_evicts_least_recently_used(loaded_numbers, tmp_path):
    store = VersionStore(tmp_path)
    assert MAX_PINNED_VERSIONS == 4
    for number in (1, 2, 3, 4, 1, 5, 1, 2):
        assert store.get_version(number).number == number
    assert loaded_numbers == [9, 1, 2, 3, 4, 5, 2]
    assert store.latest_version.number == 9


def test_pinned_version_outlives_new_export_until_it_is_deleted(loaded_numbers, tmp_path):
    store = VersionStore(tmp_path)
    pinned_version = store.get_version(9)
    (tmp_path / "10").mkdir()
    store.refresh_versions()
    assert store.get_version(9) is pinned_version
    assert loaded_numbers == [9, 10]
    shutil.rmtree(tmp_path / "9")
    store.refresh_versions()
    assert store.get_version(9) is None
    statuses = store.get_statuses()
    states = [statuses[number].State.Name(statuses[number].state) for number in (8, 9, 10)]
    assert states == ["AVAILABLE", "END", "AVAILABLE"]


@pytest.mark.parametrize(
    ("labels", "message"), [({"stable": 11}, "version 11"), ({"a/b": 1}, "letters, digits")]
)
def test_manager_rejects_invalid_label(loaded_numbers, tmp_path, labels, message):
    with pytest.raises(ConfigError, match=message):
        ModelManager(VersionStore(tmp_path), "dots", 1, labels)
