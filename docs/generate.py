"""Writes the tables of settings.md from the code: `python docs/generate.py`."""

import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from remotetune.recipes.config.tuning_config import RemoteOptions, setting_fields

PAGE = Path(__file__).with_name("settings.md")
# The page's own text ends with this line.
MARK = "<!-- The rest is written by docs/generate.py. -->\n"

_WORDS = {str: "text", int: "integer", float: "number", bool: "true or false"}
_HEADER = "| Setting | Takes | Default | Meaning |\n|---|---|---|---|\n"
_RUN, _PLACE = "The run", "Where it runs"
_INTRODUCTIONS = {_PLACE: "These are the [options of `@remote`](remote.md#options).\n\n"}


def page() -> str:
    tables = {_RUN: "", _PLACE: ""}
    for name, field in setting_fields().items():
        section = name.rpartition(".")[0] or (
            _PLACE if name in RemoteOptions.model_fields else _RUN
        )
        cells = f"`{name}`", _kind(field.annotation), _default(field.default), field.description
        row = " | ".join((cell or "").replace("|", r"\|") for cell in cells)
        tables[section] = tables.get(section, "") + f"| {row} |\n"
    written = (
        f"\n## {title}\n\n{_INTRODUCTIONS.get(title, '')}{_HEADER}{rows}"
        for title, rows in tables.items()
    )
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "".join(written)


def _kind(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _kind(parts[0])
    if origin is Literal:
        return ", ".join(map(_code, parts))
    if origin in (Union, UnionType):
        return " or ".join(_kind(part) for part in parts if part is not NoneType)
    if origin is tuple:
        return f"list of {_kind(parts[0])}"
    if origin is dict:
        keys = f", by {_kind(parts[0])}" if parts[0] is not str else ""
        return f"table of {_kind(parts[1])}{keys}"
    return _WORDS.get(annotation, "tables" if isinstance(annotation, type) else "anything")


def _default(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_code, value))
    return "" if value in (None, {}) else _code(value)


def _code(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
