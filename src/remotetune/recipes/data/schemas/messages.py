"""Brings chat messages, as tools export them, into one form."""

import re
from collections.abc import Iterator
from typing import Any

from remotetune.recipes.data.limits import MAX_MESSAGES, TOO_DEEP, is_too_deep
from remotetune.recipes.data.schemas.cell_values import BadRowError, as_text, decoded, first_of
from remotetune.recipes.data.schemas.content_parts import read_parts, result_text
from remotetune.recipes.data.schemas.loss_flags import common_weight, take_weight
from remotetune.recipes.data.schemas.media import check_no_media
from remotetune.recipes.data.schemas.tools import as_calls

# It has `role` and `content`, which is text, and may have `reasoning_content`, `tool_calls` and
# `weight`. Any other key of the file's goes on to the template.
Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_KEYS = (
    *(REASONING, "reasoning", "thinking", "thought", "thoughts", "reasoning_text"),
    *("tool_plan", "reasoning_details", "thinking_blocks"),
)

_CALLERS = ("function_call", "tool_call")
# With the names that ShareGPT and others give them. `developer` is OpenAI's newer name for the
# system role, which most templates would drop in silence.
_SPEAKERS = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "model", "bot", "bard", "bing", *_CALLERS),
    "tool": (
        *("function", "observation", "observations", "function_response", "tool_response"),
        *("ipython", "environment"),
    ),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in (role, *names)}
_SPEAKER_KEYS = ("role", "from", "author")
_CONTENT_KEYS = ("content", "value", "parts", "refusal")
# As NumPy prints an array of messages, with no commas, which is what `Dataset.to_csv` writes.
_MANGLED = re.compile(
    r"""\s*\['?\{(?=.*["'](role|from)["']: ?["'](user|human|assistant|gpt))""", re.S
)


def holds_messages(cell: object) -> bool:
    if isinstance(cell, str) and "{" not in cell:
        return False
    if isinstance(value := _listed(cell), str):  # Those that cannot be decoded make a bad row.
        return bool(_MANGLED.match(value))
    return isinstance(value, list) and any(map(_is_message, value))


def as_messages(cell: object) -> list[Message]:
    value = _listed(cell)
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise BadRowError("the messages are not a JSON list of objects with role and content")
    if len(value) > MAX_MESSAGES:
        raise BadRowError(f"more than the limit of {MAX_MESSAGES:,} messages")
    if all(map(_is_plain, value)):
        return [{"role": one["role"], "content": as_text(one["content"])} for one in value]
    if is_too_deep(value):
        raise BadRowError(TOO_DEEP)
    messages: list[Message] = []
    was_piece = False
    for given in (message for item in value for message in _spelled_out(item)):
        is_piece = _speaker(given) in _CALLERS or given.get("type") == "reasoning"
        for message in _read(given):
            before = messages[-1] if messages and (is_piece or was_piece) else {}
            if before.get("role") == message["role"] == "assistant":
                message = _one_turn(messages.pop(), message)
            messages.append(message)
        was_piece = is_piece
    for message in messages:
        has_more = any(message.get(key) for key in ("tool_calls", "function_calls", REASONING))
        is_empty = not (message["content"].strip() or has_more)
        if is_empty and message["role"] in ("user", "assistant"):
            raise BadRowError(f"a message of the {message['role']} has no content")
    return messages


def as_exchanges(cell: object) -> list[Message]:
    """Alpaca's history: a list of earlier questions, each with its answer."""
    pairs = decoded(cell)
    if pairs == [] or not as_text(cell).strip():
        return []
    if holds_messages(pairs):
        return as_messages(pairs)
    if not isinstance(pairs, list) or any(
        not isinstance(pair, list | tuple) or len(pair) != 2 for pair in pairs
    ):
        raise BadRowError("'history' is not a JSON list of [question, answer] pairs")
    return as_messages([{"user": asked, "assistant": answer} for asked, answer in pairs])


def as_stored_in_a_pair(cell: object) -> object:
    """A pair's cell may be one message, or OpenAI's input, which a CSV holds as text."""
    value = decoded(cell) if isinstance(cell, str) and cell.startswith("{") else None
    return value if isinstance(value, dict) and holds_messages(value) else cell


def as_system(cell: object) -> str:
    """Vertex AI gives it as a message, and Bedrock in parts."""
    value = decoded(cell)
    if isinstance(value, dict) and "parts" in value:
        value = value["parts"]
    if isinstance(value, list) and all(isinstance(one, dict) and "text" in one for one in value):
        return "\n\n".join(as_text(one["text"]) for one in value)
    return as_text(cell)


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    if system and not (messages and messages[0]["role"] == "system"):
        return [{"role": "system", "content": system}, *messages]
    return messages


def _listed(cell: object) -> object:
    """A cell may hold one message, or have its messages under a key, as OpenAI's pairs do."""
    return cell.get("messages", [cell]) if isinstance(cell, dict) else decoded(cell)


def _is_message(item: object) -> bool:
    """An answer may be JSON that speaks of roles, such as those of a company's staff."""
    if not isinstance(item, dict):
        return False
    texts = ("content",) if "author" in item else (*_CONTENT_KEYS, "text", "tool_calls")
    has_text = not item.keys().isdisjoint(texts)
    return (_speaker(item) in _ROLES and has_text) or {"role", "content"} <= item.keys()


def _is_plain(item: Message) -> bool:
    content = item.get("content")
    is_text = len(item) == 2 and isinstance(content, str) and bool(content.strip())
    return is_text and item.get("role") in ("system", "user", "assistant")


def _speaker(message: Message) -> str:
    return str(first_of(message, *_SPEAKER_KEYS)).strip().lower().replace("-", "_")


def _spelled_out(item: Message) -> list[Message]:
    """The messages of an item that has no role."""
    # Arrow gives every message every key, and a template takes even a null `tool_calls` for calls.
    item = {k: v for k, v in item.items() if v is not None and (v != [] or k == "content")}
    if first_of(item, *_SPEAKER_KEYS):
        return [item]
    if "parts" in item:  # Vertex AI's default, which its tools' results rely on.
        return [{"role": "user", **item}]
    # The items of OpenAI's Responses.
    if item.get("type") == "function_call":
        return [{"role": "function_call", "content": item}]
    if item.get("type") == "function_call_output":
        result = {"content": item.get("output"), "tool_call_id": item.get("call_id")}
        return [{"role": "tool", **result}]
    if item.get("type") == "reasoning":
        thoughts = first_of(item, "content", "summary")
        return [{"role": "assistant", "type": "reasoning", "content": thoughts}]
    # ms-swift's exchanges, as {"human": ..., "assistant": ...}.
    turns = (
        {"role": role, "content": item[key]}
        for role in _SPEAKERS
        for key in item
        if _ROLES.get(key) == role
    )
    return list(turns) or [item]


def _read(given: Message) -> Iterator[Message]:
    """Tools' results may be parts of another message, and then come before it."""
    speaker, rest = _speaker(given), dict(given)
    if not (role := _ROLES.get(speaker)):
        named = first_of(given, *_SPEAKER_KEYS)
        raise BadRowError(f"a message has the role {named!r}, not one of {', '.join(_SPEAKERS)}")
    check_no_media(given)
    content, weight = first_of(given, *_CONTENT_KEYS), take_weight(rest)
    calls = [rest.pop(key) for key in ("function_call", "tool_calls") if key in rest]
    if speaker in _CALLERS and not calls:
        thought = re.match(r"(?s)\s*<think>.*?</think>|", text := as_text(content))
        assert thought
        content, calls = thought[0], [text[thought.end() :]]
    elif role == "tool" and "parts" not in given:
        content = result_text(content)
    parts = read_parts(content)
    yield from parts.results
    if parts.results and not parts.text.strip():
        return
    message: Message = {"role": role, "content": parts.text}
    if role == "assistant":
        under_keys = [rest.pop(key) for key in REASONING_KEYS if key in rest]
        # Anything else is a switch, such as `"thinking": false`.
        thoughts = [read_parts(one) for one in under_keys if isinstance(one, str | list)]
        texts = [parts.reasoning, *(one.text + one.reasoning for one in thoughts)]
        if reasoning := "\n\n".join(dict.fromkeys(text for text in texts if text.strip())):
            message[REASONING] = reasoning
        calls = [
            call
            for some in calls
            if as_text(some).strip() not in ("", "{}")
            for call in as_calls(some)
        ]
        if calls or parts.calls:
            message["tool_calls"] = [*parts.calls, *calls]
        if weight != 0:
            pieces = [*(parts.weights or [None]), *(w for one in thoughts for w in one.weights)]
            weight = next((w for w in (common_weight(pieces), weight) if w is not None), None)
        if weight not in (None, 1):
            message["weight"] = weight or 0
    elif calls or parts.calls or parts.reasoning:
        raise BadRowError(f"a message of the {role} has reasoning or a tool call")
    others = rest.keys() - {*_SPEAKER_KEYS, *_CONTENT_KEYS, "type"}
    yield message | {key: value for key, value in rest.items() if key in others}


def _one_turn(first: Message, second: Message) -> Message:
    """Some formats give a turn's reasoning, its text and each of its calls a message apiece."""
    turn = second | first
    for key in ("content", REASONING, "tool_calls"):
        if key in first and key in second:
            turn[key] = first[key] + second[key]
    # ms-swift marks a series of calls on the first, and reasoning has no mark of its own.
    if first["content"] or (second["content"] and "tool_calls" in first):
        common_weight([first.get("weight"), second.get("weight")])
    return turn
