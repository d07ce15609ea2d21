"""Finds what a chat template has left out of its rendering, and names it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from remotetune.recipes.data.schemas.messages import Message
from remotetune.recipes.data.templates.dialect import Dialect, Tools
from remotetune.recipes.data.templates.reasoning import split_inline

_MESSAGES = {
    "system": "a system message",
    "user": "a message of the user's",
    "assistant": "a message of the assistant's",
    "tool": "a tool's result",
}
# Under these, a message has its tools or calls as text already.
_WRITTEN_OUT = {"tools": "the tools", "functions": "the tools", "function_calls": "tool calls"}


def without_a_place(message: Message, dialect: Dialect) -> str | None:
    """What the probes show that the template drops. A short text could be found by chance."""
    if message["role"] == "tool" and not dialect.tool_role:
        return _MESSAGES["tool"]
    if not (calls := message.get("tool_calls")):
        return None
    if not dialect.takes_calls:
        return "tool calls"
    if len(calls) > 1 and not dialect.takes_several_calls:
        return "several tool calls in one turn, unless each has its result"
    if split_inline(message["content"])[1].strip() and not dialect.takes_text_beside_calls:
        return "text beside a tool call"
    return None


def missing_from(text: str, message: Message) -> str | None:
    """Apart from any reasoning."""
    role, content = message["role"], message["content"]
    if not is_in(text, split_inline(content)[1] if role == "assistant" else content):
        return _MESSAGES[role]
    if len(message) == 2:
        return None
    for call in message.get("tool_calls", ()):
        function = call["function"]
        if not all(is_in(text, one) for one in _texts([function["name"], function["arguments"]])):
            return f"the call to {function['name']!r}"
    written = (key for key in _WRITTEN_OUT if isinstance(message.get(key), str))
    return next((_WRITTEN_OUT[key] for key in written if not is_in(text, message[key])), None)


def missing_tool(text: str, tools: Tools) -> str | None:
    for tool in tools or ():
        function = tool.get("function", tool)
        schema = function.get("parameters")
        keys = schema.get("properties") if isinstance(schema, dict) else None
        described = [function.get("name"), function.get("description")]
        described += keys if isinstance(keys, dict) else ()
        if not all(is_in(text, one) for one in _texts(described)):
            return f"the tool {function.get('name')!r}"
    return None


def is_in(text: str, piece: str) -> bool:
    """Templates trim, indent and escape, so its words in their order are enough."""
    if (piece := piece.strip()) in text or json.dumps(piece)[1:-1] in text:
        return True
    at = 0
    for word in (words := re.findall(r"\w+", piece)):
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return bool(words)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
