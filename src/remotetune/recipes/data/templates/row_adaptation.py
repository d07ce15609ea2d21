"""Gives a row the form that a chat template takes, where it has no place for the row's own."""

import dataclasses
import itertools
import json
import re
from typing import Any

from remotetune.recipes.data.schemas.messages import REASONING, Message
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.templates.dialect import Dialect, Tools, call_id, said
from remotetune.recipes.data.templates.reasoning import END_THINK, THINK, Frame

_TOOLS_IN_TEXT = "You can call these tools:"
_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


def adapt_row(row: Row, dialect: Dialect, frame: Frame) -> Row:
    """The start of a conversation is adapted as it is within the whole."""
    if _is_usual(row, dialect, frame):
        return row
    # Messages are added and joined, so the answers are marked, and counted again afterwards.
    asked = next((n for n, one in enumerate(row.messages) if one["role"] == "user"), 0)
    learned = {n for n in row.answers if n > asked or dialect.answers_unasked} or {*row.answers}
    messages = [
        _with_reasoning_apart(message, frame) | ({} if index in learned else {"weight": 0})
        if message["role"] == "assistant"
        else message
        for index, message in enumerate(row.messages)
    ]
    messages, tools = _with_tools(messages, row.tools, dialect)
    messages = _with_systems(_with_calls(messages, dialect), dialect)
    answers = tuple(
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight") != 0
    )
    return dataclasses.replace(row, messages=tuple(messages), answers=answers, tools=tools)


def _is_usual(row: Row, dialect: Dialect, frame: Frame) -> bool:
    """Plain turns that alternate, as in most rows."""
    skipped = row.messages[0]["role"] == "system" and dialect.takes_system
    return not row.tools and all(
        len(message) == 2
        and message["role"] == role
        and (frame.uses_think_tags or _with_reasoning_apart(message, frame) is message)
        for message, role in zip(row.messages[skipped:], itertools.cycle(("user", "assistant")))
    )


def _with_reasoning_apart(message: Message, frame: Frame) -> Message:
    """A template with other markers would show <think> as the answer."""
    if frame.uses_think_tags:
        return message
    for opener, closer in ((THINK, END_THINK), (frame.opener.strip(), frame.closer.strip())):
        block, end, text = message["content"].lstrip().partition(closer)
        # A model whose prompt opened the block has written only its end, on a line of its own.
        is_ended = closer == END_THINK and (block.endswith("\n") or text.startswith("\n"))
        if end and (is_ended or (opener and block.startswith(opener))):
            thoughts = message.get(REASONING), block.removeprefix(opener).strip()
            reasoning = "\n\n".join(filter(None, thoughts))
            apart = message | {"content": text.lstrip().removeprefix(frame.lead.strip())}
            return apart | {REASONING: reasoning} if reasoning else apart
    return message


def _with_tools(
    messages: list[Message], tools: Tools, dialect: Dialect
) -> tuple[list[Message], Tools]:
    if not tools:
        return messages, None
    if (form := dialect.tools_form) in ("wrapped", "bare"):
        tools = [_completed(tool, dialect) for tool in tools]
        return messages, [tool.get("function", tool) if form == "bare" else tool for tool in tools]
    has_system = messages[0]["role"] == "system"
    system = messages[0] if has_system else said("system", "")
    if form:
        system = {form: json.dumps(tools, ensure_ascii=False)} | system
    else:
        lines = [_TOOLS_IN_TEXT, *(json.dumps(tool, ensure_ascii=False) for tool in tools)]
        system = _joined(system, said("system", "\n".join(lines)))
    return [system, *messages[has_system:]], None


def _completed(tool: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    if "function" not in tool:
        return tool
    function = dict(tool["function"])
    if dialect.needs_whole_tools:
        function |= _BLANK_FUNCTION | function
    given = function.get("parameters")
    if isinstance(given, dict) and "properties" not in given:
        # xLAM lists the parameters themselves, with no schema around them.
        if all(isinstance(one, dict) for one in given.values()) and dialect.needs_a_schema:
            function["parameters"] = {"type": "object", "properties": given}
        elif dialect.needs_whole_tools:
            function["parameters"] = given | {"properties": {}}
    return tool | {"function": function}


def _with_calls(messages: list[Message], dialect: Dialect) -> list[Message]:
    """For a template that shows one call a turn, each is followed by its own result."""
    adapted: list[Message] = []
    numbers, index = itertools.count(), 0
    while index < len(messages):
        turn = messages[index]
        index += 1
        if "tool_calls" not in turn or not dialect.takes_calls:
            adapted.append(turn)
            continue
        results = list(itertools.takewhile(lambda one: one["role"] == "tool", messages[index:]))
        index += len(results)
        calls = turn["tool_calls"]
        # With no ids, templates name every result after the last call.
        needs_ids = dialect.call_ids != "optional" or len({_name(call) for call in calls}) > 1
        # Most show no ids, so the order alone says which call a result answers.
        owned = sorted(zip(_owners(calls, results), results, strict=True), key=lambda pair: pair[0])
        if needs_ids:
            calls = [_with_id(call, next(numbers), dialect) for call in calls]
        owners = [owner for owner, _ in owned]
        results = [
            result | {"tool_call_id": calls[owner]["id"]} if "id" in calls[owner] else result
            for owner, result in owned
        ]
        if len(calls) == 1 or dialect.takes_several_calls or len(set(owners)) < len(calls):
            adapted += [turn | {"tool_calls": calls}, *results]
            continue
        blank = said("assistant", "", weight=turn.get("weight"))
        for number, call in enumerate(calls):
            own = (one for one, owner in zip(results, owners, strict=True) if owner == number)
            adapted += [(blank if number else turn) | {"tool_calls": [call]}, *own]
    return adapted


def _owners(calls: list[dict[str, Any]], results: list[Message]) -> list[int]:
    """Which call each result answers: by its id, else by its name, else in order."""
    owners: list[int] = []
    free = list(range(len(calls)))
    for result in results:
        given = result.get("tool_call_id")
        by_id = [number for number in free if given and calls[number].get("id") == given]
        by_name = [number for number in free if _name(calls[number]) == result.get("name")]
        owners.append(owner := (by_id or by_name or free or [len(calls) - 1])[0])
        free = [number for number in free if number != owner]
    return owners


def _name(call: dict[str, Any]) -> str:
    return str(call["function"]["name"])


def _with_id(call: dict[str, Any], number: int, dialect: Dialect) -> dict[str, Any]:
    pattern = "[A-Za-z0-9]{9}" if dialect.call_ids == "ours" else ".+"
    return call if re.fullmatch(pattern, call.get("id", "")) else call | {"id": call_id(number)}


def _with_systems(messages: list[Message], dialect: Dialect) -> list[Message]:
    """A system message with no place of its own joins the first one, or else the user's."""
    kept: list[Message] = []
    is_folded = False
    for message in messages:
        before, role = kept[-1]["role"] if kept else None, message["role"]
        folds = False
        if role == "system" and dialect.takes_system and all(m["role"] == role for m in kept):
            joins = bool(kept) and not dialect.takes_several_systems
        else:
            if folds := role == "system" and not dialect.takes_later_system:
                message = message | {"role": "user"}
            is_repeated = before == message["role"] == "user"
            joins = is_repeated and (folds or is_folded or not dialect.takes_repeated_user)
        kept.append(_joined(kept.pop(), message) if joins else message)
        is_folded = folds
    return kept


def _joined(first: Message, second: Message) -> Message:
    texts = filter(None, (first["content"], second["content"]))
    return second | first | {"content": "\n\n".join(texts)}
