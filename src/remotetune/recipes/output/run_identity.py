"""Compares the identity that a run has stored with that of a call."""

from collections.abc import Mapping
from typing import Any

from remotetune.recipes.models.notes import FORMER_MAX_LENGTH

# Matches anything: data that only the job's host can compare, or rewards that have failed.
UNREAD = "not read here"
REWARD_SOURCE = "rewards.source"
# A run that was begun before these settings existed did without them.
_LATER_SETTINGS = dict.fromkeys(
    (
        "model.chat_template",
        "data.chat_template_kwargs",
        "data.mix",
        "train.best_by",
        "train.patience",
    )
)
# What a run may resolve for itself when it begins. Those of a group are resolved together.
_RESOLVED = (
    ("model.dtype",),
    ("model.revision",),
    ("lora.rank", "lora.alpha"),
    ("train.steps", "train.epochs"),
)


def is_legacy(stored: Mapping[str, Any]) -> bool:
    """Whether the run began when rows had a default limit, and adapters passed on no settings."""
    return "model.weights" not in stored


def differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Going by the stored keys lets a later version add fingerprints."""
    if is_legacy(stored) and not now.get("data.max_length"):
        now = {**now, "data.max_length": FORMER_MAX_LENGTH}
    pairs = {key: (value, now.get(key)) for key, value in {**_LATER_SETTINGS, **stored}.items()}
    return {key: pair for key, pair in pairs.items() if UNREAD not in pair and pair[0] != pair[1]}


def differences_from_run(
    config: Mapping[str, Any], now: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    """From the run of this config.json. A call may name what that run made of an open setting."""
    found = differences(config["identity"], now)
    for group in _RESOLVED:
        keys = {key: key.split(".") for key in group if found.keys() & set(group)}
        if all(now.get(key) == config[section][name] for key, (section, name) in keys.items()):
            found = {key: pair for key, pair in found.items() if key not in group}
    return found
