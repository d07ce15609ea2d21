"""Turns records of any known shape into rows: a conversation, or plain text."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remotetune.errors import DataError, suggestion
from remotetune.recipes.config import DataConfig, Role
from remotetune.recipes.data.read import Record, read_records

# Chat templates take dictionaries, with whatever further keys the template knows.
Message = dict[str, Any]

_SHAPES: tuple[tuple[Role, ...], ...] = (
    ("messages",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
)
_SPEAKERS = ("system", "developer", "user", "assistant", "tool")
_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Row:
    """Either `text`, learned whole, or `messages`, of which those at `answers` are learned."""

    place: str
    text: str | None = None
    messages: tuple[Message, ...] = ()
    answers: tuple[int, ...] = ()
    tools: list[Any] | None = None


class _BadRowError(Exception):
    pass


def load_rows(path: Path, settings: DataConfig) -> list[Row]:
    records = read_records(path)
    tables = [record.values for record in records if isinstance(record.values, dict)]
    found = list(dict.fromkeys(name for table in tables for name in table))
    columns = _columns(path.name, found, settings.columns) if tables else {}
    rows, problems = [], []
    for record in records:
        try:
            rows.append(_row(record, f"{path.name}, {record.place}", columns, settings.system))
        except _BadRowError as error:
            problems.append(f"{record.place}: {error}")
    if problems:
        shown = "".join(f"\n  {problem}" for problem in problems[:_PROBLEMS_SHOWN])
        raise DataError(
            f"{path.name} has {len(problems):,} bad row(s) of {len(records):,}:{shown}\n"
            "  Mend or remove them."
        )
    return rows


def question(prompt: str, system: str | None) -> tuple[Message, ...]:
    return tuple(_with_system([{"role": "user", "content": prompt}], system))


def _columns(name: str, found: list[str], named: Mapping[Role, str]) -> dict[Role, str]:
    """The column of each role that the file's shape uses."""
    listing = f"  Found: {', '.join(found)}"
    for role, column in named.items():
        if column not in found:
            raise DataError(
                f"data.columns.{role} is {column!r}, and {name} has no such column."
                f"{suggestion(column, found)}\n{listing}"
            )
    free = {column.strip().lower(): column for column in found if column not in named.values()}
    for shape in _SHAPES:
        roles: tuple[Role, ...] = (
            *shape,
            "system",
            *(("input",) if "instruction" in shape else ()),
        )
        columns = {role: free[role] for role in roles if role in free} | dict(named)
        if set(shape) <= columns.keys() <= set(roles):
            return columns
    if named:
        raise DataError(
            f"data.columns names {', '.join(named)}, which does not make a whole row of {name}.\n"
            f"{listing}\n  Name messages; prompt and completion; instruction, input and "
            "output; or text."
        )
    prompt, answer = (
        ["QUESTION", "ANSWER", *found][-2:] if len(found) > 1 else ("QUESTION", "ANSWER")
    )
    raise DataError(
        f"{name} has no column for the answer.\n{listing}\n"
        f"  Name the columns: --data.columns.prompt {prompt} --data.columns.completion {answer}"
    )


def _row(record: Record, place: str, columns: Mapping[Role, str], system: str | None) -> Row:
    values = record.values
    if record.problem or not isinstance(values, dict):
        raise _BadRowError(record.problem or f"a {type(values).__name__}, not a table of columns")

    def text(role: Role, *, required: bool = True) -> str:
        cell = _text(values.get(columns.get(role)))
        if required and not cell.strip():
            raise _BadRowError(f"{columns[role]!r} is missing or empty")
        return cell

    def turns(role: Role, speaker: str) -> list[Message]:
        cell = values.get(columns[role])
        if isinstance(cell, list) and cell and isinstance(cell[0], dict) and "role" in cell[0]:
            return _messages(cell)
        return [{"role": speaker, "content": text(role)}]

    if "text" in columns:
        return Row(place, text=text("text"))
    if "messages" in columns:
        context, learned = [], _messages(values.get(columns["messages"]))
    elif "prompt" in columns:
        context, learned = turns("prompt", "user"), turns("completion", "assistant")
    else:
        extra = text("input", required=False)
        request = text("instruction") + (f"\n\n{extra}" if extra.strip() else "")
        context, learned = [{"role": "user", "content": request}], turns("output", "assistant")
    messages = _with_system([*context, *learned], text("system", required=False) or system)
    first = max(1, len(messages) - len(learned))
    answers = tuple(i for i in range(first, len(messages)) if messages[i]["role"] == "assistant")
    if not answers:
        raise _BadRowError("no assistant message follows a prompt, so there is nothing to learn")
    tools = values.get("tools")
    return Row(place, None, tuple(messages), answers, tools if isinstance(tools, list) else None)


def _text(cell: object) -> str:
    text = (
        cell
        if isinstance(cell, str)
        else ""
        if cell is None
        else json.dumps(cell, ensure_ascii=False)
    )
    if cell != cell:  # pandas writes NaN for an empty cell.
        return ""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _BadRowError("the text holds half of a surrogate pair, such as a cut emoji") from None
    return text


def _messages(cell: object) -> list[Message]:
    if isinstance(cell, str):  # A CSV cell holds them as JSON.
        try:
            cell = json.loads(cell)
        except ValueError:
            raise _BadRowError("the messages are text that is not JSON") from None
    if not isinstance(cell, list) or not all(isinstance(message, dict) for message in cell):
        raise _BadRowError("the messages are not a list of tables with role and content")
    return [_message(message) for message in cell]


def _message(message: Message) -> Message:
    role, content = message.get("role"), message.get("content")
    if role not in _SPEAKERS:
        raise _BadRowError(f"a message has the role {role!r}, not one of {', '.join(_SPEAKERS)}")
    if isinstance(content, list):
        if not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            raise _BadRowError("a message holds something other than text")
        content = "".join(part["text"] for part in content)
    content = _text(content)
    if role == "assistant" and not content.strip() and not message.get("tool_calls"):
        raise _BadRowError("an assistant message is empty")
    return {**message, "content": content}


def _with_system(messages: list[Message], system: str | None) -> list[Message]:
    if system and not any(message["role"] == "system" for message in messages):
        return [{"role": "system", "content": system}, *messages]
    return messages
