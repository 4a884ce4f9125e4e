import errno
import os
import sqlite3
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from keras_ese.cli import main
from keras_ese.common.disk_space import translate_disk_full_errors
from keras_ese.common.files import write_atomically
from keras_ese.errors import DiskFullError

# Every write to this device fails with ENOSPC.
FULL_DEVICE = Path("/dev/full")


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights", bytes(100_000))


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["weights"] = np.zeros(100_000)


def write_with_tensorflow(path):
    import tensorflow as tf

    tf.io.write_file(str(path), bytes(100_000))


def fill_database(*arguments, **options):
    connection = sqlite3.connect(":memory:")
    try:
        connection.executescript("PRAGMA max_page_count = 1; CREATE TABLE parts (id)")
    finally:
        connection.close()


@pytest.mark.skipif(not FULL_DEVICE.exists(), reason="requires /dev/full")
@pytest.mark.parametrize("write_file", [write_zip, write_hdf5, write_with_tensorflow])
def test_write_on_full_disk_names_file_and_keeps_its_content(tmp_path, write_file):
    path = tmp_path / "model.keras"
    path.write_text("trained")
    with (
        pytest.raises(DiskFullError, match=f"Cannot write {path}: No space left"),
        write_atomically(path) as temporary_path,
    ):
        temporary_path.symlink_to(FULL_DEVICE)
        write_file(temporary_path)
    assert path.read_text() == "trained"
    assert list(tmp_path.iterdir()) == [path]


def test_quota_error_is_found_behind_cleanup_error():
    with pytest.raises(DiskFullError) as exception_info, translate_disk_full_errors("run"):
        try:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        finally:
            raise ValueError("The file is still open.")
    assert (exception_info.value.errno, exception_info.value.filename) == (errno.EDQUOT, "run")


def test_other_errors_are_not_translated(tmp_path):
    with pytest.raises(FileNotFoundError), translate_disk_full_errors(tmp_path):
        (tmp_path / "missing").read_bytes()


def test_command_names_its_output_when_database_is_full(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("keras_ese.pipelines.training_run.api.read_config", fill_database)
    monkeypatch.setattr(sys, "argv", ["keras-ese", "train", "data", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="1"):
        main()
    assert f"Error: Cannot write {tmp_path}: database or disk is full." in capsys.readouterr().err
