"""Works out which of a file's columns plays which role."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from remotetune.errors import DataError, suggestion
from remotetune.recipes.config.sections import Role, TaskName

# For each task, the roles that make a row.
_SHAPES: dict[TaskName, list[tuple[Role, ...]]] = {
    "sft": [
        ("messages",),
        ("prompt", "completion"),
        ("instruction", "output"),
        ("text",),
        ("segments",),
    ],
    "dpo": [
        ("prompt", "chosen", "rejected"),
        ("instruction", "chosen", "rejected"),
        ("chosen", "rejected"),
    ],
    "classify": [("text", "label")],
}
# What any conversation may have besides, whatever its other columns are called.
_BESIDE_ANY: dict[Role, tuple[str, ...]] = {
    "system": ("system", "system_prompt", "system_instruction", "systeminstruction"),
    "input": ("input",),
    "context": ("context", "article"),
    "history": ("history",),
    "tools": ("tools", "functions", "toolconfig", "tool_config"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_OPTIONAL: dict[TaskName, dict[Role, tuple[str, ...]]] = {
    "sft": _BESIDE_ANY
    | {"reasoning": ("reasoning_content", "reasoning", "thinking"), "label": ("kto_tag", "label")},
    "dpo": _BESIDE_ANY,
    "classify": {},
}
_ADVICE = {
    "sft": "messages; prompt and completion; instruction, input and output; or text",
    "dpo": "chosen and rejected, and the prompt unless they hold it",
    "classify": "text and label",
}
# Other names under which a role is taken, where nothing else could be meant.
_CONVERSATIONS = ("conversations", "conversation", "contents")
_SYNONYMS: dict[TaskName, dict[Role, tuple[str, ...]]] = {
    "sft": {
        "messages": _CONVERSATIONS,
        "prompt": ("instruction", "question", "query", "problem", "input"),
        "completion": ("output", "answer", "response", "reply", "solution"),
    },
    "dpo": {
        "chosen": ("preferred_output", "chosen_response", "chosen_messages"),
        "rejected": ("non_preferred_output", "rejected_response", "rejected_messages"),
        "prompt": ("question", "query", "problem", "input", *_CONVERSATIONS, "messages"),
    },
    "classify": {
        "text": ("sentence", "content", "review", "utterance"),
        "label": ("labels", "category", "class", "intent", "sentiment", "target"),
    },
}
# Vaguer names, for a file that has no other for the role.
_LAST_RESORTS: dict[Role, tuple[str, ...]] = {
    "prompt": ("input_text", "message_1", "article", "context"),
    "completion": (
        *("output_text", "message_2", "summary", "generation", "revision"),
        *("target", "targets"),
    ),
}
_QUESTION_NAMES = ("prompt", "instruction", "question", "query", "source", "input", "text")
_ANSWER_NAMES = ("completion", *_SYNONYMS["sft"]["completion"], "target")
_KNOWN = {
    *get_args(Role),
    "system_prompt",
    *(word for roles in _SYNONYMS.values() for words in roles.values() for word in words),
}


def spelling(column: str) -> str:
    """A header without its case, and without the spaces that cannot be seen."""
    return "_".join(re.sub("[\ufeff\u200b]", "", column).casefold().split())


def likelier_task(unused: Iterable[str], *, learns_whole_text: bool) -> TaskName | None:
    """What the columns that sft does not use were probably made for."""
    words = set(map(spelling, unused))
    if {"chosen", "rejected"} <= words or words.intersection(_SYNONYMS["dpo"]["rejected"]):
        return "dpo"
    has_label = words & {"label", *_SYNONYMS["classify"]["label"]}
    return "classify" if has_label and learns_whole_text else None


def count_known(cells: Iterable[str], named: Mapping[Role, str]) -> int:
    """How many of these could name a column that we read."""
    return len({*_KNOWN, *map(spelling, named.values())}.intersection(map(spelling, cells)))


@dataclass(frozen=True)
class Columns:
    """The column of each role that makes a row, and those in which each other role may be."""

    required: dict[Role, str]
    optional: dict[Role, list[str]]


def match_columns(
    name: str, found: list[str], named: Mapping[Role, str], task: TaskName
) -> Columns:
    """An optional role that is named as "" is not read."""
    listing = f"  Found: {', '.join(found)[:500]}"
    may_have = _OPTIONAL[task]
    named = {
        role: column
        if role in may_have and not column
        else _as_found(name, role, column, found, listing)
        for role, column in named.items()
    }
    free: dict[str, str] = {}
    for column in (column for column in found if column not in named.values()):
        other = free.setdefault(spelling(column), column)
        if other != column and spelling(other) in _KNOWN:
            raise DataError(f"{name} has both {other!r} and {column!r}.\n  Use one spelling.")
    needed = {role: column for role, column in named.items() if role not in may_have}
    required = _required(free, needed, task)
    is_text = bool(required.keys() & {"text", "segments"})
    if not required or (is_text and any(named.get(role) for role in may_have)):
        raise _no_shape(name, found, free, named, task, listing)
    left = {word: column for word, column in free.items() if column not in required.values()}
    optional = {
        role: [named[role]] if role in named else [left[word] for word in words if word in left]
        for role, words in may_have.items()
    }
    return Columns(required, {} if is_text else {r: c for r, c in optional.items() if any(c)})


def _required(free: dict[str, str], named: dict[Role, str], task: TaskName) -> dict[Role, str]:
    """Empty if the columns make no shape."""
    answers = _answers(free)
    synonyms = _SYNONYMS[task]
    if task == "dpo" and free.keys() & {"rejected_response", "rejected_messages"}:
        # ms-swift adds the rejected answer to a row for sft.
        chosen = (*synonyms["chosen"], "messages", *_CONVERSATIONS, *_ANSWER_NAMES)
        synonyms = synonyms | {"chosen": chosen}
    if task == "dpo" and "instruction" in (*free, *named):
        synonyms = synonyms | {"prompt": ()}
    attempts = [free] if task == "sft" else []
    # With several columns that could be the answer, only the user can say which is.
    if task != "sft" or len(answers) < 2 or "completion" in named:
        attempts.append(_with_synonyms(free, named, synonyms))
        if task == "sft":
            attempts.append(_with_synonyms(attempts[-1], named, _LAST_RESORTS))
    for known, roles in itertools.product(attempts, _SHAPES[task]):
        columns = {role: known[role] for role in roles if role in known} | named
        # Text beside an answer is more likely a question than something to learn by itself.
        doubtful = roles == ("text",) and "text" not in named and answers
        if columns.keys() == set(roles) and not doubtful:
            return columns
    return {}


def _answers(free: Mapping[str, str]) -> list[str]:
    return [free[word] for word in _ANSWER_NAMES if word in free]


def _no_shape(
    name: str,
    found: list[str],
    free: Mapping[str, str],
    named: Mapping[Role, str],
    task: TaskName,
    listing: str,
) -> DataError:
    answers = _answers(free)
    answer = next(iter(answers), None)
    if named:
        return DataError(
            f"data.columns names {', '.join(named)}, which does not make a whole row of {name}.\n"
            f"{listing}\n"
            f"  For {task}, name {_ADVICE[task]}."
        )
    if task != "sft":
        roles = ("prompt", "chosen", "rejected") if task == "dpo" else ("text", "label")
        known = _with_synonyms(free, named, _SYNONYMS[task])
        flags = " ".join(f"--data.columns.{role} {known.get(role, 'COLUMN')}" for role in roles)
        return DataError(
            f"{name} lacks a column that {task} needs.\n{listing}\n  Name the columns: {flags}"
            + "\n  For rows with one answer each, the task is sft." * bool(answer)
        )
    if _required(dict(free), {}, "dpo"):
        return DataError(f"{name} holds preference pairs.\n{listing}\n  Pass task='dpo'.")
    question = next((free[word] for word in _QUESTION_NAMES if word in free), "COLUMN")
    has = "no known pair of columns for the question and the answer"
    if len(answers) > 1:
        has = f"several columns that could be the answer: {', '.join(answers)}"
    return DataError(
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
    free: Mapping[str, str], named: Mapping[Role, str], synonyms: Mapping[Role, Sequence[str]]
) -> dict[str, str]:
    known = dict(free)
    for role, words in synonyms.items():
        if role not in (*known, *named) and (word := next((w for w in words if w in known), None)):
            known[role] = known.pop(word)
    return known
