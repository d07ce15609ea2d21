"""Brings chat messages, as tools export them, into the form that chat templates expect."""

import ast
import contextlib
import json
import re
from typing import Any, TypeGuard

from remotetune.recipes.data.limits import (
    LONGEST_ROW,
    MOST_MESSAGES,
    TOO_DEEP,
    TOO_LONG,
    is_too_deep,
)

# Chat templates take dictionaries, with whatever further keys the template knows.
Message = dict[str, Any]

# With the names that ShareGPT and others give them. `developer` is OpenAI's newer name for the
# system role, which most templates would drop in silence.
_SPEAKERS = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "model", "bot", "bard", "bing", "function_call"),
    "tool": ("function", "observation", "function_response"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in (role, *names)}
# As NumPy prints an array of messages, with no commas, which is what `Dataset.to_csv` writes.
_MANGLED = re.compile(
    r"""\s*\['?\{(?=.*["'](role|from)["']: ?["'](user|human|assistant|gpt))""", re.S
)


class BadRowError(Exception):
    """One row's problem. They are collected into a `DataError`."""


def as_text(cell: object) -> str:
    if cell is None or cell != cell:  # pandas writes NaN for an empty cell.
        return ""
    if isinstance(cell, bytes):
        text = cell.decode(errors="surrogateescape")
    elif cell and _are_parts(cell) and all(part.get("type") == "text" for part in cell):
        text = "".join(part["text"] for part in cell)
    elif isinstance(cell, list | dict | bool):
        text = json.dumps(cell, ensure_ascii=False, default=str)
    else:
        text = str(cell)
    if len(text) > LONGEST_ROW:
        raise BadRowError(TOO_LONG)
    return text


def encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        if 0x80 <= (byte := ord(text[error.start]) - 0xDC00) <= 0xFF:  # How readers keep one.
            raise BadRowError(
                f"the byte 0x{byte:X} is not in the encoding of the rest of the file; save it as "
                "UTF-8, or set data.encoding"
            ) from None
        raise BadRowError("the text holds half of a surrogate pair, such as a cut emoji") from None


def decoded(cell: object) -> object:
    """A list or table that is stored as text, as in a CSV cell. Anything else stays."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        if cell.lstrip().startswith(("[{'", "[['")):  # As pandas writes a list to CSV.
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
                return ast.literal_eval(cell.lstrip())
    return cell


def holds_messages(cell: object) -> bool:
    if isinstance(value := _listed(cell), str):  # Those that cannot be decoded make a bad row.
        return bool(_MANGLED.match(value))
    return isinstance(value, list) and any(map(_is_message, value))


def as_messages(cell: object) -> list[Message]:
    value = _listed(cell)
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise BadRowError("the messages are not a JSON list of tables with role and content")
    if len(value) > MOST_MESSAGES:
        raise BadRowError(f"more than the limit of {MOST_MESSAGES:,} messages")
    messages = [_message(message) for message in value]
    if any(len(message) > 2 for message in messages) and is_too_deep(messages):
        raise BadRowError(TOO_DEEP)
    return messages


def as_exchanges(cell: object) -> list[Message]:
    """Alpaca's history: a list of earlier questions, each with its answer."""
    pairs = decoded(cell)
    if pairs == [] or not as_text(cell).strip():
        return []
    if holds_messages(pairs):
        return as_messages(pairs)
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise BadRowError("'history' is not a JSON list of [question, answer] pairs")
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
    return as_messages([{"role": role, "content": text} for turn in turns for role, text in turn])


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    if system and not any(message["role"] == "system" for message in messages):
        return [{"role": "system", "content": system}, *messages]
    return messages


def _listed(cell: object) -> object:
    """A cell may hold one message, or have its messages under a key, as OpenAI's pairs do."""
    return cell.get("messages", [cell]) if isinstance(cell, dict) else decoded(cell)


def _is_message(item: object) -> bool:
    """An answer may be JSON that speaks of roles, such as those of a company's staff."""
    if not isinstance(item, dict):
        return False
    is_known = str(item.get("role", item.get("from"))).strip().lower() in _ROLES
    has_text = not item.keys().isdisjoint(("content", "value", "text", "tool_calls"))
    return (is_known and has_text) or {"role", "content"} <= item.keys()


def _are_parts(cell: object) -> TypeGuard[list[dict[str, str]]]:
    return isinstance(cell, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in cell
    )


def _message(given: Message) -> Message:
    # Arrow gives every message every key, and a template takes even a null `tool_calls` for calls.
    message = {key: value for key, value in given.items() if value not in (None, [])}
    speaker = message.get("role") or message.pop("from", None)
    if not (role := _ROLES.get(str(speaker).strip().lower())):
        raise BadRowError(f"a message has the role {speaker!r}, not one of {', '.join(_SPEAKERS)}")
    if "value" in message and "content" not in message:
        key = "function_call" if speaker == "function_call" else "content"
        message[key] = message.pop("value")
    if called := decoded(message.pop("function_call", None)):
        functions = called if isinstance(called, list) else [called]
        message["tool_calls"] = [{"type": "function", "function": one} for one in functions]
    content = message.get("content")
    if _are_parts(content):
        content = "".join(part["text"] for part in content)
    elif isinstance(content, list):
        raise BadRowError("a message holds something other than text")
    content = as_text(content)
    if calls := decoded(message.get("tool_calls")):
        if not isinstance(calls, list):
            raise BadRowError("'tool_calls' is not a list")
        message["tool_calls"] = [_call(call) for call in calls]
    elif role in ("user", "assistant") and not content.strip():
        raise BadRowError(f"a message of the {role} has no content")
    return {**message, "role": role, "content": content}


def _call(call: object) -> object:
    """OpenAI stores a call's arguments as JSON text, which a template would encode again."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict):
        raise BadRowError("a tool call is not a table with a name and arguments")
    if function is call:
        return call
    return {**call, "function": {**function, "arguments": decoded(function.get("arguments", {}))}}
