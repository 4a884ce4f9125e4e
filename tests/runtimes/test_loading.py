"""Version selection and load errors of exports."""

import shutil

import pytest

import keras_ese as ese
from keras_ese.errors import ModelError
from keras_ese.runtimes.manifest import MANIFEST_FILENAME


def test_load_selects_latest_or_named_version(stub_export_directory):
    assert ese.load(stub_export_directory).info.class_names == ("spot",)
    assert ese.load(str(stub_export_directory / "1")).info.class_names == ("dot",)


@pytest.mark.parametrize(
    ("filename", "modify_content", "message"),
    [
        (
            MANIFEST_FILENAME,
            lambda content: content.replace(b'"format_version": 3', b'"format_version": 4'),
            "Upgrade",
        ),
        (MANIFEST_FILENAME, lambda content: content[:100], "damaged"),
        ("saved_model.pb", lambda content: content[:1000], "cannot be loaded"),
    ],
)
def test_load_rejects_newer_or_corrupt_export(
    stub_export_directory, tmp_path, filename, modify_content, message
):
    path = shutil.copytree(stub_export_directory / "1", tmp_path / "1") / filename
    path.write_bytes(modify_content(path.read_bytes()))
    with pytest.raises(ModelError, match=message):
        ese.load(tmp_path)
