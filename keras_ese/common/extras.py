"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any

from keras_ese.errors import ModelError


def import_extra(module_name: str, extra_name: str) -> Any:
    """Import an optional dependency.

    Args:
        module_name: The absolute name of the module.
        extra_name: The extra of the keras-ese package that installs the module.

    Raises:
        ModelError: If the module is not installed. The message has the install command.
    """
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModelError(
            f"The optional dependency {module_name} is not installed. "
            f'In the keras-ese checkout, run: pip install ".[{extra_name}]"'
        ) from error
