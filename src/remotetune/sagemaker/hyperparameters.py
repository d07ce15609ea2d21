"""Turns a job's hyperparameters, which are all text and often quoted twice, into settings."""

import ast
import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from remotetune.errors import ConfigError, suggestion
from remotetune.recipes.config.loading import from_text
from remotetune.recipes.config.tuning_config import TuningConfig, setting_fields

_PREFIX = "SM_HP_"
_ROWS, _ACCUMULATED = "per_device_train_batch_size", "gradient_accumulation_steps"
# Names such as lora_rank and dpo_beta are ours already, with an underscore for the dot.
_ALIASES = {
    "base_model": "model.name",
    "base_model_revision": "model.revision",
    "parent_model_artifact": "model.adapter",
    "trust_remote_code": "model.trust_remote_code",
    "n_epochs": "train.epochs",
    "learning_rate": "train.learning_rate",
    "max_seq_length": "data.max_length",
    "max_prompt_length": "dpo.max_prompt_length",
    "max_completion_length": "dpo.max_completion_length",
    "lora_target_modules": "lora.targets",
    "dpo_loss_type": "dpo.loss",
    "model": "model.name",
    "data": "data.path",
    _ROWS: _ROWS,
    _ACCUMULATED: _ACCUMULATED,
}


def to_settings(stored: Mapping[str, Any], processes: int) -> dict[str, Any]:
    """`stored` is hyperparameters.json, which `SM_HP_*` environment variables override."""
    env = {k.removeprefix(_PREFIX): v for k, v in os.environ.items() if k.startswith(_PREFIX)}
    given: dict[str, str] = {}
    for source in (stored, env):
        for name, value in source.items():
            # SageMaker adds its own, for its toolkit and for tuning jobs.
            if not name.lower().startswith(("sagemaker_", "_tuning_")):
                setting = _setting(name)
                if (text := _unquoted(value)) is not None:
                    given[setting] = text
    if given.keys() >= {"train.steps", "train.epochs"}:
        raise ConfigError("n_epochs and train.steps both say how long to train.\n  Give one.")
    if given.keys() & {_ROWS, _ACCUMULATED}:
        if "train.batch_size" in given:
            raise ConfigError(
                f"train.batch_size counts a step's rows over all devices, as {_ROWS} and "
                f"{_ACCUMULATED} do together.\n  Give it or them."
            )
        default = str(TuningConfig().train.batch_size)
        rows = _count(_ROWS, given.pop(_ROWS, default))
        rows *= _count(_ACCUMULATED, given.pop(_ACCUMULATED, "1"))
        given["train.batch_size"] = str(rows * processes)
    return from_text(given.items())


def _setting(name: str) -> str:
    known = {_flat(key): key for key in (*TuningConfig.model_fields, *setting_fields())} | _ALIASES
    flat = _flat(name)
    if flat.startswith("data_columns_"):
        return f"data.columns.{flat.removeprefix('data_columns_')}"
    if flat not in known:
        raise ConfigError(
            f"There is no hyperparameter {name!r}.{suggestion(flat, known)}\n"
            f"  Use a setting from `remotetune tune --help`, or one of: {', '.join(_ALIASES)}"
        )
    return known[flat]


def _flat(name: str) -> str:
    return re.sub(r"[._-]+", "_", name.lower())


def _unquoted(value: Any) -> str | None:
    """The value as a flag would give it. SDKs write JSON, Python's own notation, or both."""
    while isinstance(value, str) and value.strip()[:1] in tuple("\"'[{"):
        try:
            value = json.loads(value)
        except ValueError:
            with contextlib.suppress(ValueError, SyntaxError):
                value = ast.literal_eval(value.strip())
                continue
            break
    if value is None or value in ("", "None", "null"):
        return None
    return value if isinstance(value, str) else json.dumps(value, default=list)


def _count(name: str, text: str) -> int:
    if not re.fullmatch(r"0*[1-9]\d*(\.0*)?", text.strip()):
        raise ConfigError(f"{name} should be a whole number from 1, not {text!r}.")
    return int(float(text))
