"""Calls the functions that a model has asked for, and gives it their results as tokens."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from remotetune.errors import ConfigError, DataError
from remotetune.recipes.data.schemas.messages import Message
from remotetune.recipes.data.schemas.row_schemas import Row
from remotetune.recipes.data.templates.dialect import QUESTION, said
from remotetune.recipes.data.tokenize import ChatEncoder
from remotetune.recipes.scoring.functions import NamedFunction, call_all

# How many of a call's last tokens it is found again by.
_ANCHOR = 4


def results_of(tools: Sequence[NamedFunction], turns: Sequence[Message]) -> list[list[Message]]:
    """For each turn, a message for each of its calls. Those that are `async` run together."""
    by_name = {tool.name: tool.function for tool in tools}

    def run(name: str, arguments: Any) -> Any:
        if name not in by_name:
            raise LookupError(f"There is no tool {name!r}. The tools: {', '.join(by_name)}.")
        return by_name[name](**arguments)

    asked = [[call["function"] for call in turn["tool_calls"]] for turn in turns]
    calls = [
        functools.partial(run, x["name"], x.get("arguments", {})) for own in asked for x in own
    ]
    results = map(_as_text, call_all(calls))
    return [[said("tool", next(results), name=one["name"]) for one in own] for own in asked]


def following(encoder: ChatEncoder, row: Row, turn: Message, results: list[Message]) -> list[int]:
    """What the template has from the end of a turn of calls to the start of the model's next.

    Templates rewrite earlier turns, and the model's own tokens have to stay as they were sampled.
    So this is cut from an exchange that has nothing else.
    """
    asked = said("user", QUESTION), said("assistant", "", tool_calls=turn["tool_calls"])
    prompt = encoder.chat_prompt([*asked, *results], row.tools, row.template_kwargs)
    ready, _ = encoder.prepared(dataclasses.replace(row, messages=(*asked, *results), answers=(1,)))
    [(called, _)] = encoder.sequences(dataclasses.replace(ready, answers=ready.answers[:1]))
    # Once results follow, some templates have another end token there, or none.
    for last in (called[-_ANCHOR - 1 : -1], called[-1:]):
        count, places = len(_ends_of(last, called)), _ends_of(last, prompt)
        if len(places) >= count:
            rest = prompt[places[count - 1] :]
            return rest[len(last) > 1 and rest[0] in (called[-1], *encoder.end_tokens) :]
    raise DataError("The template writes a turn of calls otherwise once their results follow.")


def check_template(encoder: ChatEncoder, row: Row) -> None:
    """That a call of the row's first tool can be read, and a result given back."""
    assert row.tools
    function = {"name": row.tools[0]["function"]["name"], "arguments": {"word": "tide"}}
    turn = said("assistant", "", tool_calls=[{"type": "function", "function": function}])
    exchange = dataclasses.replace(row, messages=(said("user", QUESTION), turn), answers=(1,))
    try:
        [(ids, learned)] = encoder.sequences(encoder.prepared(exchange)[0])
        start = learned.index(True)
        if "tool_calls" not in encoder.message(ids[start:], ids[:start], row.tools):
            raise DataError("A call that it writes cannot be read back.")
        following(encoder, row, turn, [said("tool", "High", name=function["name"])])
    except DataError as error:
        cause = str(error).partition("\n")[0].removeprefix(f"{row.place}: ")
        raise ConfigError(
            f"The model cannot call tools with its chat template: {cause}\n"
            "  Use a model that can, such as Qwen3, or name another in model.chat_template."
        ) from None


def _as_text(result: object) -> str:
    if isinstance(result, Exception):
        result = {"error": str(result) or type(result).__name__}
    return str(result).encode(errors="replace").decode()


def _ends_of(part: list[int], ids: list[int]) -> list[int]:
    return [n for n in range(len(part), len(ids) + 1) if ids[n - len(part) : n] == part]
