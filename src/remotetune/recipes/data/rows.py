"""Turns records of any known shape into rows: a conversation, or plain text."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remotetune.errors import DataError
from remotetune.recipes.config import DataConfig, Role
from remotetune.recipes.data.columns import match_columns
from remotetune.recipes.data.messages import (
    BadRowError,
    Message,
    as_messages,
    as_text,
    decoded,
    holds_messages,
    with_system,
)
from remotetune.recipes.data.read import Record, read_records

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Row:
    """Either `text`, learned whole, or `messages`, of which those at `answers` are learned."""

    place: str
    text: str | None = None
    messages: tuple[Message, ...] = ()
    answers: tuple[int, ...] = ()
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    unused_columns: list[str]


def load_table(path: Path, settings: DataConfig) -> Table:
    records = read_records(path)
    tables = [record.values for record in records if isinstance(record.values, dict)]
    found = list(dict.fromkeys(name for table in tables for name in table))
    columns = match_columns(path.name, found, settings.columns) if tables else {}
    rows, problems = [], []
    for record in records:
        try:
            rows.append(_row(record, f"{path.name}, {record.place}", columns, settings.system))
        except BadRowError as error:
            problems.append(f"{record.place}: {error}")
    if problems:
        shown = "".join(f"\n  {problem}" for problem in problems[:_PROBLEMS_SHOWN])
        raise DataError(
            f"{path.name} has {len(problems):,} bad row(s) of {len(records):,}:{shown}\n"
            "  Mend or remove them."
        )
    return Table(rows, [name for name in found if name not in (*columns.values(), "tools", "")])


def question(prompt: str, system: str | None) -> tuple[Message, ...]:
    return tuple(with_system([{"role": "user", "content": prompt}], system))


def _row(record: Record, place: str, columns: Mapping[Role, str], system: str | None) -> Row:
    values = record.values
    if record.problem or not isinstance(values, dict):
        raise BadRowError(record.problem or f"a {type(values).__name__}, not a table of columns")

    def text(role: Role, *, required: bool = True) -> str:
        cell = as_text(values.get(columns.get(role)))
        if required and not cell.strip():
            raise BadRowError(f"{columns[role]!r} is missing or empty")
        return cell

    def turns(role: Role, speaker: str, extra: str = "") -> list[Message]:
        if holds_messages(cell := values.get(columns[role])):
            return as_messages(cell)
        return [
            {"role": speaker, "content": text(role) + (f"\n\n{extra}" if extra.strip() else "")}
        ]

    if "text" in columns:
        return Row(place, text=text("text"))
    if "messages" in columns:
        context, learned = [], as_messages(values.get(columns["messages"]))
    else:
        context = turns(
            "prompt" if "prompt" in columns else "instruction",
            "user",
            text("input", required=False),
        )
        learned = turns("completion" if "completion" in columns else "output", "assistant")
    messages = with_system([*context, *learned], text("system", required=False) or system)
    answers = tuple(
        index
        for index in range(max(1, len(messages) - len(learned)), len(messages))
        if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0
    )
    if not answers:
        raise BadRowError("no assistant message follows a prompt, so there is nothing to learn")
    tools = decoded(values.get("tools")) or None
    if not isinstance(tools, list | None):
        raise BadRowError("'tools' is not a JSON list")
    return Row(place, None, tuple(messages), answers, tools)
