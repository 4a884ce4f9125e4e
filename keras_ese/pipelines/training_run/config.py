"""The config of a training run: a YAML file, with overrides from the caller."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field

from keras_ese.common.validation import validate_choice
from keras_ese.errors import ConfigError
from keras_ese.training.options import BatchOptions, CodecOptions, ModelOptions, Options

_SECTION_TYPES: dict[str, type[Options]] = {
    "codec": CodecOptions,
    "model": ModelOptions,
    "batches": BatchOptions,
}


class RunConfig(Options):
    """The settings of a training run.

    Attributes:
        data: The path of the dataset.
        page: The page to read from multi-page images, counted from 0.
        read_channels: The channels to read from multi-channel images, counted from 0.
        validation: The fraction of the images to hold out if the dataset has no `val` split.
        minutes: The time budget.
        steps: The step budget. With both budgets, the run stops when either is spent.
        start_from: A model or preset whose weights initialize the new model.
        codec: The arguments of `Codec.fit`.
        model: The arguments of `Segmenter.for_dataset`.
        batches: The arguments of `Segmenter.batches`.
    """

    data: str
    page: int | None = Field(None, ge=0)
    read_channels: tuple[int, ...] | None = None
    validation: float = Field(0.1, gt=0, lt=1)
    minutes: float | None = Field(None, gt=0)
    steps: int | None = Field(None, ge=1)
    start_from: str | None = None
    codec: CodecOptions | None = None
    model: ModelOptions = ModelOptions.from_dict({})
    batches: BatchOptions = BatchOptions.from_dict({})

    def to_yaml(self) -> str:
        """Serialize the settings that are not `None`, in the format that `read_config` reads."""
        values = self.model_dump(mode="json", exclude_none=True)
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None)


class _ConfigLoader(yaml.SafeLoader):
    """A loader that keeps `no` and `on` as strings, for the type of each setting to interpret."""


_ConfigLoader.add_constructor("tag:yaml.org,2002:bool", _ConfigLoader.construct_scalar)


def read_config(path: Path, overrides: Mapping[str, Any] | Sequence[str] = ()) -> RunConfig:
    """Read a YAML config, or create the default config for a dataset.

    Args:
        path: A YAML config or a dataset.
        overrides: Settings that replace those in the file, as a mapping or as `key=value` strings.
            The section of a key is optional: `long_side` is the same as `model.long_side`.

    Raises:
        ConfigError: If the file is not valid YAML, or a setting is unknown or invalid.
    """
    is_yaml_file = path.suffix.lower() in (".yaml", ".yml") and path.is_file()
    values = _read_yaml_mapping(path) if is_yaml_file else {}
    is_yolo_dataset = "names" in values
    if not is_yaml_file or is_yolo_dataset:
        values = {"data": str(path.resolve())}
    elif isinstance(values.get("data"), str):
        values["data"] = _resolve_path(values["data"], path)
    codec = values.get("codec")
    if isinstance(codec, dict) and str(codec.get("basis")).endswith(".npy"):
        codec["basis"] = _resolve_path(codec["basis"], path)
    # Validate before applying the overrides, so that only the file's own errors name the file.
    try:
        _build_config(values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not isinstance(overrides, Mapping):
        overrides = parse_overrides(overrides)
    for key, value in overrides.items():
        _apply_override(values, key, value)
    return _build_config(values)


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `key=value` strings whose values are YAML. The last value of a key takes precedence.

    Raises:
        ConfigError: If a string has no `=`, or its value is not valid YAML.
    """
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise ConfigError(f"--set takes key=value. Received: {assignment!r}.")
        # A repeated key moves to the end, after any other spelling of the same setting.
        overrides.pop(key, None)
        overrides[key] = _parse_yaml(text, f"--set {key}")
    return overrides


def _read_yaml_mapping(path: Path) -> dict[str, Any]:
    values = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict) or not values:
        raise ConfigError(f"{path}: a config must be a YAML mapping of settings, and needs `data`.")
    return values


def _parse_yaml(text: bytes | str, source: str) -> Any:
    try:
        return yaml.load(text, _ConfigLoader)
    except yaml.YAMLError as error:
        raise ConfigError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def _resolve_path(text: str, config_path: Path) -> str:
    if "KERAS_ESE_DATA" in text and "KERAS_ESE_DATA" not in os.environ:
        raise ConfigError(
            f"{config_path} refers to the environment variable KERAS_ESE_DATA, which is not set. "
            "Set it to the directory that contains the datasets."
        )
    path = Path(os.path.expandvars(text)).expanduser()
    # A variable's value is relative to the working directory; a literal path, to the config file.
    return str((path if text.startswith("$") else config_path.parent / path).resolve())


def _apply_override(values: dict[str, Any], key: str, value: Any) -> None:
    # Maps each setting to its section. Top-level settings have the section "".
    sections = {name: "" for name in RunConfig.model_fields if name not in _SECTION_TYPES}
    for section, options_type in _SECTION_TYPES.items():
        sections |= dict.fromkeys(options_type.model_fields, section)
    prefix, _, name = key.rpartition(".")
    names_in_section = [setting for setting, section in sections.items() if prefix in ("", section)]
    validate_choice("setting", name, names_in_section or sections)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if section := sections[name]:
        values[section] = {**(values.get(section) or {}), name: value}
    else:
        values[name] = value


def _build_config(values: Mapping[str, Any]) -> RunConfig:
    settings = {name: value for name, value in values.items() if value is not None}
    for section, options_type in _SECTION_TYPES.items():
        if isinstance(settings.get(section), dict):
            settings[section] = options_type.from_dict(settings[section])
    return RunConfig.from_dict(settings)
