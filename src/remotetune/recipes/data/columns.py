"""Works out which of a file's columns plays which role."""

from collections.abc import Mapping
from typing import get_args

from remotetune.errors import DataError, suggestion
from remotetune.recipes.config import TaskName
from remotetune.recipes.sections import Role

# For each task, the roles that make a row, and those that it may have besides.
_SHAPES: dict[TaskName, dict[tuple[Role, ...], tuple[Role, ...]]] = {
    "sft": {
        ("messages",): ("system",),
        ("prompt", "completion"): ("system", "input"),
        ("instruction", "output"): ("system", "input"),
        ("text",): (),
    },
    "dpo": {
        ("prompt", "chosen", "rejected"): ("system", "input"),
        ("instruction", "chosen", "rejected"): ("system", "input"),
        ("chosen", "rejected"): ("system",),
    },
    "classify": {("text", "label"): ()},
}
_ADVICE = {
    "sft": "messages; prompt and completion; instruction, input and output; or text",
    "dpo": "chosen and rejected, and the prompt unless they hold it",
    "classify": "text and label",
}
# Other names under which a role is taken, where nothing else could be meant.
_SYNONYMS: dict[TaskName, dict[Role, tuple[str, ...]]] = {
    "sft": {},
    "dpo": {"prompt": ("question", "query", "input")},
    "classify": {
        "text": ("sentence", "content", "review", "utterance"),
        "label": ("labels", "category", "class", "intent", "sentiment", "target"),
    },
}
_QUESTION_NAMES = ("prompt", "instruction", "question", "query", "source", "input", "text")
_ANSWER_NAMES = ("completion", "output", "answer", "response", "target", "reply")


def is_label(column: str) -> bool:
    return column.strip().lower() in ("label", *_SYNONYMS["classify"]["label"])


def match_columns(
    name: str, found: list[str], named: Mapping[Role, str], task: TaskName
) -> dict[Role, str]:
    """The column of each role that the file's shape uses."""
    listing = f"  Found: {', '.join(found)}"
    for role, column in named.items():
        if column not in found:
            raise DataError(
                f"data.columns.{role} is {column!r}, and {name} has no such column."
                f"{suggestion(column, found)}\n{listing}"
            )
    free: dict[str, str] = {}
    for column in (column for column in found if column not in named.values()):
        other = free.setdefault(column.strip().lower(), column)
        if other != column and other.strip().lower() in get_args(Role):
            raise DataError(f"{name} has both {other!r} and {column!r}.\n  Use one spelling.")
    answer = next((free[word] for word in _ANSWER_NAMES if word in free), None)
    if not (task == "dpo" and "instruction" in free):
        for role, words in _SYNONYMS[task].items():
            if role not in (*free, *named) and (
                word := next((w for w in words if w in free), None)
            ):
                free[role] = free.pop(word)
    for required, optional in _SHAPES[task].items():
        roles = (*required, *optional)
        columns = {role: free[role] for role in roles if role in free} | dict(named)
        # Text beside an answer is more likely a question than something to learn by itself.
        doubtful = required == ("text",) and "text" not in named and answer
        if set(required) <= columns.keys() <= set(roles) and not doubtful:
            return columns
    if named:
        raise DataError(
            f"data.columns names {', '.join(named)}, which does not make a whole row of {name}.\n"
            f"{listing}\n"
            f"  For {task}, name {_ADVICE[task]}."
        )
    if task != "sft":
        roles = ("prompt", "chosen", "rejected") if task == "dpo" else ("text", "label")
        flags = " ".join(f"--data.columns.{role} {free.get(role, 'COLUMN')}" for role in roles)
        raise DataError(
            f"{name} lacks a column that {task} needs.\n{listing}\n  Name the columns: {flags}"
            + "\n  For rows with one answer each, the task is sft." * bool(answer)
        )
    if {"chosen", "rejected"} <= free.keys():
        raise DataError(f"{name} holds preference pairs.\n{listing}\n  Pass task='dpo'.")
    question = next((free[word] for word in _QUESTION_NAMES if word in free), "COLUMN")
    raise DataError(
        f"{name} has no known pair of columns for the question and the answer.\n{listing}\n"
        f"  Name the columns: --data.columns.prompt {question} "
        f"--data.columns.completion {answer or 'COLUMN'}"
    )
