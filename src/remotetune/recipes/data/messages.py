"""Brings chat messages, as tools export them, into the form that chat templates expect."""

import contextlib
import json
from typing import Any

# Chat templates take dictionaries, with whatever further keys the template knows.
Message = dict[str, Any]

_SPEAKERS = ("system", "user", "assistant", "tool")


class BadRowError(Exception):
    """One row's problem. They are collected into a `DataError`."""


def as_text(cell: object) -> str:
    if cell is None or cell != cell:  # pandas writes NaN for an empty cell.
        return ""
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRowError("the text holds half of a surrogate pair, such as a cut emoji") from None
    return text


def decoded(cell: object) -> object:
    """A list or table that is stored as JSON text, as in a CSV cell. Anything else stays."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    return cell


def holds_messages(cell: object) -> bool:
    value = decoded(cell)
    return isinstance(value, list) and any(
        isinstance(item, dict) and "role" in item for item in value
    )


def as_messages(cell: object) -> list[Message]:
    value = decoded(cell)
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise BadRowError("the messages are not a JSON list of tables with role and content")
    return [_message(message) for message in value]


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    if system and not any(message["role"] == "system" for message in messages):
        return [{"role": "system", "content": system}, *messages]
    return messages


def _message(given: Message) -> Message:
    # Arrow gives every message every key, and a template takes even a null `tool_calls` for calls.
    message = {key: value for key, value in given.items() if value not in (None, [])}
    # OpenAI's newer name for the system role, which most templates would drop in silence.
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in _SPEAKERS:
        raise BadRowError(f"a message has the role {role!r}, not one of {', '.join(_SPEAKERS)}")
    content = message.get("content")
    if isinstance(content, list):
        if not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            raise BadRowError("a message holds something other than text")
        content = "".join(part["text"] for part in content)
    content = as_text(content)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_call(call) for call in calls]
    elif role in ("user", "assistant") and not content.strip():
        raise BadRowError(f"a message of the {role} has no content")
    return {**message, "role": role, "content": content}


def _call(call: object) -> object:
    """OpenAI stores a call's arguments as JSON text, which a template would encode again."""
    if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
        return {
            **call,
            "function": {**function, "arguments": decoded(function.get("arguments", {}))},
        }
    return call
