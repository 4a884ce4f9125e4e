import pytest

from keras_ese.common.validation import validate_format_version
from keras_ese.errors import ModelError


@pytest.mark.parametrize("version", [1, 2])
def test_validate_format_version_accepts_supported_versions(version):
    validate_format_version("model.keras", version, 2, ModelError)


def test_validate_format_version_newer_version_error_names_source_and_versions():
    with pytest.raises(ModelError, match=r"model\.keras is in format 3.*up to 2\. Upgrade"):
        validate_format_version("model.keras", 3, 2, ModelError)
