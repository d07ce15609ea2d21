"""Gives `chosen` and `rejected` columns to pairs that list their answers, each with a verdict."""

from typing import Any

from remotetune.recipes.data.formats.base import Record
from remotetune.recipes.data.schemas.cell_values import as_text, decoded

_SIDES = {
    **dict.fromkeys(("1", "1.0", "preferred"), "chosen"),
    **dict.fromkeys(("0", "0.0", "non-preferred"), "rejected"),
}


def with_sides(record: Record) -> Record:
    values = record.values
    if not isinstance(values, dict):
        return record
    if "completions" in values and "contents" in values:  # Vertex AI
        used, prompt = {"contents", "completions"}, values["contents"]
        answers = [(c.get("score"), c.get("completion")) for c in _objects(values["completions"])]
    elif candidates := _candidates(values.get("messages")):  # Bedrock
        used, prompt = {"messages"}, _objects(values["messages"])[:-1]
        answers = [
            (one.get("preferenceLabel"), {"role": "assistant", "content": one.get("content")})
            for one in candidates
        ]
    else:
        return record
    sides = {_SIDES.get(as_text(verdict).lower()): answer for verdict, answer in answers}
    rest = {key: value for key, value in values.items() if key not in used}
    pair = {"prompt": prompt, "chosen": sides.get("chosen"), "rejected": sides.get("rejected")}
    is_pair = len(answers) == 2 and sides.keys() == {"chosen", "rejected"}
    problem = None if is_pair else "its answers are not one preferred and one that is not"
    return Record(record.place, rest | pair, problem, record.faults)


def _candidates(messages: object) -> list[dict[str, Any]]:
    if isinstance(messages, str) and "preferenceLabel" in messages:
        messages = decoded(messages)
    last = messages[-1] if isinstance(messages, list) and messages else None
    return _objects(last.get("candidates")) if isinstance(last, dict) else []


def _objects(cell: object) -> list[dict[str, Any]]:
    value = decoded(cell)
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []
