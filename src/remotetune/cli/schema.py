"""`remotetune schema`, and the settings as that schema gives them.

Help and completion read the stored schema, since importing the settings' classes takes longer
than either may.
"""

import argparse
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from remotetune.cli.printing import AddCommand
from remotetune.installation import PACKAGE

_FILE = PACKAGE / "config.schema.json"


class Flag(NamedTuple):
    name: str
    help: str
    choices: list[str]
    is_switch: bool


def add_commands(add: AddCommand) -> None:
    add("schema", help="print the JSON Schema of a file of settings").set_defaults(run=_print)


def flags() -> list[Flag]:
    return list(_flags(json.loads(_FILE.read_bytes()), "--"))


def task_names(*, with_section: bool = False) -> list[str]:
    settings = json.loads(_FILE.read_bytes())["properties"]
    return [name for name in settings["task"]["enum"] if name in settings or not with_section]


def _print(_: argparse.Namespace) -> None:
    print(_FILE.read_text("utf-8"), end="")


def _flags(section: Mapping[str, Any], prefix: str) -> Iterator[Flag]:
    for key, schema in section["properties"].items():
        if "properties" in schema:
            yield from _flags(schema, f"{prefix}{key}.")
        elif "default" in schema:  # What has none is no setting.
            default, choices = schema["default"], [one for one in schema.get("enum", ()) if one]
            shown = default[0] if isinstance(default, list) and default else default
            words = "; ".join(filter(None, [schema["description"], "|".join(choices)]))
            words += "" if default in (None, [], {}) else f" [{shown}]"
            types = {one.get("type") for one in schema.get("anyOf", [schema])}
            yield Flag(prefix + key, words, choices, types - {"null"} == {"boolean"})
