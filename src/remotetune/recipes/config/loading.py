"""Lays arguments over the environment, over a file, over the defaults."""

import contextlib
import glob
import io
import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import pydantic
import yaml

from remotetune.encoding import detect
from remotetune.env_vars import user_env_vars
from remotetune.errors import ConfigError
from remotetune.recipes.config import example, functions
from remotetune.recipes.config.sections import TaskName, separated
from remotetune.recipes.config.tuning_config import TuningConfig, expand_shorthand, setting_fields
from remotetune.recipes.messages.notices import notice

ConfigSource = TuningConfig | str | os.PathLike[str] | None
Layer = dict[str, Any]

FILE_FORMAT_VERSION = 1

# A file may hold these beside its settings: what became of a run, and an editor's schema.
NOT_SETTINGS = (
    *("versions", "identity", "hardware", "held_out_rows", "data_rows"),
    *("template_date", "trained_tokens", "quantizes_experts", "eval_steps", "$schema"),
)
_PREFIX = "REMOTETUNE_"
_INPUT_PATHS = {
    "model": ("name", "tokenizer", "chat_template", "adapter"),
    "data": ("path", "eval"),
}
# The two of a section say the same thing, so either one replaces both from below.
_ALTERNATIVES: dict[str, Layer] = {
    "train": {"steps": None, "epochs": None},
    "data": {"path": None, "mix": ()},
}


def resolve(
    source: ConfigSource, arguments: Mapping[str, Any], *, task: TaskName | None = None
) -> TuningConfig:
    """`task` is for settings that name none. Without it, the result's is then left unset."""
    layers = _layers(source, arguments)
    config = TuningConfig(**merged([{"task": task} if task else {}, *layers]))
    if not config.data.sources:
        if config.task != "sft" or config.data.columns or isinstance(config.data.eval, str):
            raise ConfigError("data.path is missing.\n  Name the file to train on.")
        return TuningConfig(**merged([example.SETTINGS, *layers, {"data": {"path": example.DATA}}]))
    return config


def as_given(source: ConfigSource, arguments: Mapping[str, Any]) -> TuningConfig:
    """Settings that need name no data."""
    return TuningConfig(**merged(_layers(source, arguments)))


def shared_output(source: ConfigSource, arguments: Mapping[str, Any]) -> str | None:
    """The output of settings that need not be complete."""
    return TuningConfig(output=merged(_layers(source, arguments)).get("output")).output


def as_layer(source: ConfigSource | Mapping[str, Any]) -> Layer:
    return _layer(source) if isinstance(source, Mapping | TuningConfig) else _from_file(source)


def nested(name: str, value: Any) -> Layer:
    """One setting, by its dotted name."""
    for key in reversed(name.split(".")):
        value = {key: value}
    return _layer(value)


def from_text(pairs: Iterable[tuple[str, str]]) -> Layer:
    """Settings from dotted names and text, as flags and environment variables give them."""
    fields = setting_fields()
    layers = []
    for name, text in pairs:
        value: Any = text
        kind = fields[name].annotation if name in fields else None
        is_collection = any(get_origin(one) in (tuple, dict) for one in (kind, *get_args(kind)))
        is_section = name in TuningConfig.model_fields and name not in fields
        if text == "null":
            value = None
        elif (is_collection or is_section) and text.startswith(("[", "{")):
            with contextlib.suppress(ValueError):  # A prompt may start with a bracket too.
                value = json.loads(text)
        layers.append(nested(name, value))
    return merged(layers)


def _layers(source: ConfigSource, arguments: Mapping[str, Any]) -> list[Layer]:
    if isinstance(source, TuningConfig):
        return [_from_environment(), _layer(source), _layer(arguments)]
    return [_from_file(source), _from_environment(), _layer(arguments)]


def _layer(values: Mapping[str, Any] | pydantic.BaseModel) -> Layer:
    """Plain nested dictionaries, with shorthands written out so that they merge key by key."""
    if isinstance(values, pydantic.BaseModel):
        named = values.model_fields_set.intersection(functions.SETTINGS)  # Not as their names.
        return values.model_dump(exclude_unset=True) | {x: getattr(values, x) for x in named}
    layer = {}
    for name, value in values.items():
        if isinstance(value, pydantic.BaseModel):
            value = value.model_dump(exclude_unset=True)
        layer[str(name)] = expand_shorthand(name, value)
    return layer


def merged(layers: Iterable[Layer]) -> Layer:
    result: Layer = {}
    for layer in layers:
        for name, blank in _ALTERNATIVES.items():
            section = layer.get(name)
            if isinstance(section, Mapping) and any(map(section.get, blank)):
                result = _overlay(result, {name: blank})
        result = _overlay(result, layer)
    return result


def _overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> Layer:
    result = dict(below)
    for key, value in above.items():
        are_sections = isinstance(value, Mapping) and isinstance(below.get(key), Mapping)
        result[key] = _overlay(below[key], value) if are_sections else value
    return result


def _from_environment() -> Layer:
    pairs = []
    for name, text in sorted(user_env_vars().items()):
        section, is_nested, key = name.removeprefix(_PREFIX).partition("__")
        # Other environment variables share the prefix, but only a setting has two underscores.
        is_setting = is_nested or section.lower() in TuningConfig.model_fields
        if name.startswith(_PREFIX) and text and is_setting:
            key = key if section == "ENV" else key.lower().replace("__", ".")
            pairs.append((f"{section.lower()}.{key}".rstrip("."), text))
    return from_text(pairs)


def _from_file(source: str | os.PathLike[str] | None) -> Layer:
    if source is None:
        return {}
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"The first argument is a TuningConfig or a file, not a {type(source).__name__}.\n"
            "  Pass a dictionary as settings: run_tuning(**settings)"
        )
    path = Path(os.path.expanduser(source))
    # An empty YAML section is null.
    values = {key: value for key, value in _parse(path).items() if value is not None}
    layer = _layer({key: value for key, value in values.items() if key not in NOT_SETTINGS})
    version = layer.pop("format_version", FILE_FORMAT_VERSION)
    if version != FILE_FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format_version {version}, and this remotetune reads "
            f"{FILE_FORMAT_VERSION}.\n  Upgrade remotetune."
        )
    for name, keys in _INPUT_PATHS.items():
        if isinstance(section := layer.get(name), dict):
            section |= {key: _beside(section[key], path.parent) for key in keys if key in section}
            if isinstance(section.get("mix"), list):
                section["mix"] = [_beside(source, path.parent) for source in section["mix"]]
    for name in layer.keys() & functions.SETTINGS:
        if isinstance(given := separated(layer[name]), list):
            layer[name] = [_function_beside(one, path.parent) for one in given]
    listed = layer.get("requirements")
    if isinstance(listed, str) and os.path.isfile(path.parent / listed):
        layer["requirements"] = str(path.parent / listed)
    return layer


def _beside(value: object, folder: Path) -> object:
    """A path, or a source of a mix, as it is seen from `folder` if it is there."""
    if isinstance(value, dict) and "path" in value:
        return value | {"path": _beside(value["path"], folder)}
    if not (value and isinstance(value, str)):
        return value
    matches = glob.iglob(value, root_dir=folder, recursive=True)
    return str(folder / value) if os.path.exists(folder / value) or any(matches) else value


def _function_beside(value: object, folder: Path) -> object:
    file, _, name = str(value).rpartition(":")
    return f"{_beside(file, folder)}:{name}" if file.endswith(".py") else value


def _parse(path: Path) -> Mapping[str, Any]:
    parsers: dict[str, Any] = {
        ".toml": tomllib.loads,
        ".yaml": yaml.safe_load,
        ".yml": yaml.safe_load,
        ".json": json.loads,
    }
    remedy = "  A model or a data file goes by name: model=..., data=... (--model, --data)."
    if path.suffix.lower() not in parsers:
        raise ConfigError(f"{path} is not a TOML, YAML or JSON file of settings.\n{remedy}")
    try:
        raw = path.read_bytes()
        encoding = detect(io.BytesIO(raw))
        text = io.StringIO(raw.decode(encoding.name), newline=None).read()
        values = parsers[path.suffix.lower()](text)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.\n  Check the path.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text.\n  Save it as UTF-8.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(
            f"{path} is not valid {path.suffix[1:].upper()}: {error}\n  Fix it there."
        ) from None
    if not isinstance(values, Mapping | None):
        raise ConfigError(f"{path} holds a {type(values).__name__}, not settings.\n{remedy}")
    if encoding.guessed_word:
        notice(f"{encoding.caution(path.name)} If that is wrong, save it as UTF-8.")
    return values or {}
