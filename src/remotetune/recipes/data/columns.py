"""Works out which of a file's columns plays which role."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import get_args

from remotetune.errors import DataError, suggestion
from remotetune.recipes.sections import Role, TaskName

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
_CONVERSATIONS = ("conversations", "conversation")
_SYNONYMS: dict[TaskName, dict[Role, tuple[str, ...]]] = {
    "sft": {
        "messages": _CONVERSATIONS,
        "prompt": ("instruction", "question", "query", "problem", "input"),
        "completion": ("output", "answer", "response", "reply", "solution"),
        "input": ("context",),
        "system": ("system_prompt",),
    },
    "dpo": {
        "prompt": ("question", "query", "input", *_CONVERSATIONS),
        "chosen": ("preferred_output",),
        "rejected": ("non_preferred_output",),
    },
    "classify": {
        "text": ("sentence", "content", "review", "utterance"),
        "label": ("labels", "category", "class", "intent", "sentiment", "target"),
    },
}
_QUESTION_NAMES = ("prompt", "instruction", "question", "query", "source", "input", "text")
_ANSWER_NAMES = ("completion", *_SYNONYMS["sft"]["completion"], "target")
_KNOWN = {
    *get_args(Role),
    *(word for roles in _SYNONYMS.values() for words in roles.values() for word in words),
}


def spelling(column: str) -> str:
    """A header without its case, and without the spaces that cannot be seen."""
    return "_".join(re.sub("[\ufeff\u200b]", "", column).casefold().split())


def is_label(column: str) -> bool:
    return spelling(column) in ("label", *_SYNONYMS["classify"]["label"])


def count_known(cells: Iterable[str], named: Mapping[Role, str]) -> int:
    """How many of these could name a column that we read."""
    return len({*_KNOWN, *map(spelling, named.values())}.intersection(map(spelling, cells)))


def match_columns(
    name: str, found: list[str], named: Mapping[Role, str], task: TaskName
) -> dict[Role, str]:
    """The column of each role that the file's shape uses."""
    listing = f"  Found: {', '.join(found)[:500]}"
    named = {role: _as_found(name, role, column, found, listing) for role, column in named.items()}
    free: dict[str, str] = {}
    for column in (column for column in found if column not in named.values()):
        other = free.setdefault(spelling(column), column)
        if other != column and spelling(other) in _KNOWN:
            raise DataError(f"{name} has both {other!r} and {column!r}.\n  Use one spelling.")
    answers = [free[word] for word in _ANSWER_NAMES if word in free]
    answer = next(iter(answers), None)
    attempts = [free]
    is_alpaca = task == "dpo" and "instruction" in free
    # With several columns that could be the answer, only the user can say which is.
    if not is_alpaca and (task != "sft" or len(answers) < 2 or "completion" in named):
        attempts.append(free := _with_synonyms(free, named, task))
    for known, (required, optional) in itertools.product(
        attempts if task == "sft" else [free], _SHAPES[task].items()
    ):
        roles = (*required, *optional)
        columns = {role: known[role] for role in roles if role in known} | named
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
    has = "no known pair of columns for the question and the answer"
    if len(answers) > 1:
        has = f"several columns that could be the answer: {', '.join(answers)}"
    raise DataError(
        f"{name} has {has}.\n{listing}\n"
        f"  Name the columns: --data.columns.prompt {question} "
        f"--data.columns.completion {answer or 'COLUMN'}"
        + ". If the file has no header, add one."
        * (not count_known(found, named))
    )


def _as_found(name: str, role: Role, column: str, found: list[str], listing: str) -> str:
    alike = [other for other in found if spelling(other) == spelling(column)]
    if column not in found and len(alike) != 1:
        raise DataError(
            f"data.columns.{role} is {column!r}, and {name} has no such column."
            f"{suggestion(column, found)}\n{listing}"
        )
    return column if column in found else alike[0]


def _with_synonyms(
    free: Mapping[str, str], named: Mapping[Role, str], task: TaskName
) -> dict[str, str]:
    known = dict(free)
    for role, words in _SYNONYMS[task].items():
        if role not in (*known, *named) and (word := next((w for w in words if w in known), None)):
            known[role] = known.pop(word)
    return known
