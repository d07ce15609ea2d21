"""Settings as flags, such as `--train.steps 20`."""

import argparse
import json
from collections.abc import Collection

from remotetune.cli.placement import names_a_file
from remotetune.errors import ConfigError

_OWN_FLAGS = ("--json", "--detach", "--verbose")
_LISTS = (
    *("samples", "capture_env_vars", "lora.targets", "model.add_tokens"),
    *("track", "metrics", "callbacks"),
)
_BOOLEANS = ("true", "false", "1", "0", "yes", "no")


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", nargs="?", metavar="CONFIG", help="a TOML, YAML or JSON file of settings"
    )


def take_settings(
    words: list[str], sections: Collection[str] | None = None
) -> list[tuple[str, str]]:
    """Remove the `--name value` pairs from `words`, and leave the rest to argparse.

    With `sections`, only the settings in those are taken.
    """
    from remotetune.recipes.config.tuning_config import SHORTHANDS, setting_fields

    fields = setting_fields()
    pairs, rest, queue = [], [], words[::-1]
    while queue:
        word = queue.pop()
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        is_other = sections is not None and name.partition(".")[0] not in sections
        if not word.startswith("--") or word in _OWN_FLAGS or is_other:
            rest.append(word)
            continue
        following = queue[-1] if queue and not queue[-1].startswith("--") else None
        is_switch = name in fields and fields[name].annotation in (bool, bool | None)
        if is_switch and not equals and str(following).lower() not in _BOOLEANS:
            value = "true"
        elif not equals:
            if following is None and (name in fields or name in SHORTHANDS):
                raise ConfigError(f"{word} needs a value.")
            value = "" if following is None else queue.pop()
        pairs.append((name, value))
    words[:] = rest
    # A list may be given by repeating its flag.
    for name in _LISTS:
        if len(values := [value for key, value in pairs if key == name]) > 1:
            pairs.append((name, json.dumps(values)))
    needs = [value for key, value in pairs if key == "requirements"]
    if len(needs) > 1 or (needs and not needs[0].startswith("[") and not names_a_file(needs[0])):
        pairs.append(("requirements", json.dumps(needs)))
    return pairs
