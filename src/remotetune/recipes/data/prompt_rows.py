"""Prompts as rows that end where the model is to answer: from a file, or given in Python."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from remotetune.errors import ConfigError, DataError
from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.config.tuning_config import TuningConfig
from remotetune.recipes.data.loading import with_run_marker
from remotetune.recipes.data.mix import load_sources
from remotetune.recipes.data.schemas.cell_values import BadRowError
from remotetune.recipes.data.schemas.messages import as_messages
from remotetune.recipes.data.schemas.row_schemas import Row, asking_in_text
from remotetune.recipes.data.schemas.tools import as_tools


def from_data(settings: DataConfig, marker: str | Literal[False] | None) -> list[Row]:
    """`marker` is the run's."""
    if not settings.sources:
        raise ConfigError("data has no path.\n  Name the file of prompts.")
    return list(
        load_sources(with_run_marker(settings, marker).sources, "sample", keeps_records=True)
    )


def from_prompts(prompts: Iterable[Any]) -> list[Row]:
    if not isinstance(prompts, Iterable):
        raise ConfigError(f"prompts is {prompts!r}.\n  Give a list, or name a file in data.")
    listed = [prompts] if isinstance(prompts, str) else list(prompts)
    if listed and all(isinstance(one, dict) and "role" in one for one in listed):
        listed = [listed]  # One conversation.
    TuningConfig(samples=[one for one in listed if isinstance(one, str)])  # Checks their encoding.
    return [_row(f"Prompt {number}", one) for number, one in enumerate(listed, 1)]


def with_tools(rows: Sequence[Row], tools: Sequence[Any] | None) -> list[Row]:
    """For the rows that have none of their own."""
    schemas = schemas_of(tools or ())
    return [dataclasses.replace(row, tools=row.tools or schemas or None) for row in rows]


def schemas_of(tools: Sequence[Any]) -> list[dict[str, Any]]:
    try:
        return as_tools([_schema(tool) if callable(tool) else tool for tool in tools])
    except BadRowError as error:
        raise ConfigError(f"{error}.\n  Give JSON Schemas, or Python functions.") from None


def _row(place: str, prompt: object) -> Row:
    if isinstance(prompt, str):
        return dataclasses.replace(
            asking_in_text(place, prompt), record=json.dumps({"prompt": prompt})
        )
    try:
        messages = as_messages(prompt)
        if not messages or messages[-1]["role"] == "assistant":
            raise BadRowError("it does not end with a message for the assistant to answer")
    except BadRowError as error:
        raise DataError(
            f"{place}: {error}.\n  Give a text, or a list such as "
            "[{'role': 'user', 'content': 'Hello'}]. Rows with columns go in data."
        ) from None
    return Row(
        place, messages=tuple(messages), record=json.dumps({"prompt": messages}, default=str)
    )


def _schema(function: Any) -> object:
    try:
        from transformers.utils.chat_template_utils import get_json_schema

        return get_json_schema(function)
    except Exception as error:  # It has errors of its own, and may not be installed.
        raise ConfigError(
            f"The tool {getattr(function, '__name__', function)} cannot be described: {error}\n"
            "  Give it type hints and a docstring with Args, or pass its JSON Schema."
        ) from None
