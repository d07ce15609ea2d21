"""Works out which of a file's columns plays which role, by the schema of the task."""

import abc
import functools
import importlib
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import ClassVar, Literal, get_args

from remotetune.errors import DataError, suggestion
from remotetune.recipes.config.sections import TASKS, Role, TaskName
from remotetune.recipes.data.schemas.cell_values import normalized
from remotetune.recipes.data.schemas.row_schemas import Cells, Columns, Row

# The names under which each role is looked for, best first.
Synonyms = dict[Role, tuple[str, ...]]
# The columns that `data.columns` does not name, by their normalized names.
Free = Mapping[str, str]
Named = Mapping[Role, str]
# What rows are read for: a task, or to be answered.
Purpose = Literal[TaskName, "sample"]

CONVERSATIONS = ("conversations", "conversation", "contents")
COMPLETIONS = ("output", "answer", "response", "reply", "solution")
ANSWERS = ("completion", *COMPLETIONS, "target")


class TaskSchema(abc.ABC):
    """A task's columns, and how they become a row. Each task has one, in `tasks/NAME.py`."""

    # Each set of roles that makes a row, best first.
    shapes: ClassVar[Sequence[tuple[Role, ...]]]
    # Those in words, for "For TASK, name ...".
    advice: ClassVar[str]
    # Other names under which a role is taken, where nothing else could be meant.
    synonyms: ClassVar[Synonyms] = {}
    # What a row may have besides. By default, what any conversation may.
    optional: ClassVar[Synonyms] = {
        "system": ("system", "system_prompt", "system_instruction", "systeminstruction"),
        "input": ("input",),
        "context": ("context", "article"),
        "history": ("history",),
        "tools": ("tools", "functions", "toolconfig", "tool_config"),
        "chat_template_kwargs": ("chat_template_kwargs",),
    }
    takes_answer_marker: ClassVar[bool] = False
    # For "To learn the ..., pass task=", if `is_suggested_by` says so.
    learns: ClassVar[str] = "rows"

    @abc.abstractmethod
    def row(self, cells: Cells) -> Row:
        """Raises `BadRowError` for a record that makes none."""

    def is_suggested_by(self, unused: set[str], *, learns_whole_text: bool) -> bool:
        """Whether the columns that sft does not use were probably made for this task."""
        return False

    def candidates(self, free: Free, named: Named) -> list[Free]:
        """Each way to take columns for roles, best first."""
        return [with_synonyms(free, named, self.synonyms)]

    def required(self, free: Free, named: Named) -> dict[Role, str]:
        """Empty if the columns make no shape."""
        for known, roles in itertools.product(self.candidates(free, named), self.shapes):
            columns = {role: known[role] for role in roles if role in known} | dict(named)
            # Text beside an answer is more likely a question than something to learn by itself.
            doubtful = roles == ("text",) and "text" not in named and answer_columns(free)
            if columns.keys() == set(roles) and not doubtful:
                return columns
        return {}

    def explain(self, task: Purpose, free: Free) -> tuple[str, str]:
        """What is wrong with a file whose columns make no shape, and the remedy."""
        known = with_synonyms(free, {}, self.synonyms)
        flags = (f"--data.columns.{role} {known.get(role, 'COLUMN')}" for role in self.shapes[0])
        hint = "\n  For rows with one answer each, the task is sft." * bool(answer_columns(free))
        return f"lacks a column that {task} needs", f"Name the columns: {' '.join(flags)}{hint}"


@functools.cache
def schema_of(task: str) -> TaskSchema:
    schema: TaskSchema = importlib.import_module(f"{__package__}.tasks.{task}").Schema()
    return schema


def answer_columns(free: Free) -> list[str]:
    return [free[word] for word in ANSWERS if word in free]


def count_known(cells: Iterable[str], named: Named) -> int:
    """How many of these could name a column that we read."""
    return len({*_known(), *map(normalized, named.values())}.intersection(map(normalized, cells)))


def match_columns(name: str, found: list[str], named: Named, task: Purpose) -> Columns:
    """An optional role that is named as "" is not read."""
    schema, listing = schema_of(task), f"  Found: {', '.join(found)[:500]}"
    may_have = schema.optional
    named = {
        role: _as_found(name, role, given, found, listing) if given or role not in may_have else ""
        for role, given in named.items()
    }
    free: dict[str, str] = {}
    for column in (column for column in found if column not in named.values()):
        other = free.setdefault(normalized(column), column)
        if other != column and normalized(other) in _known():
            raise DataError(f"{name} has both {other!r} and {column!r}.\n  Use one spelling.")
    required = schema.required(free, {r: c for r, c in named.items() if r not in may_have})
    if not (required or named):
        problem, remedy = schema.explain(task, free)
        raise DataError(f"{name} {problem}.\n{listing}\n  {remedy}")
    is_text = bool(required.keys() & {"text", "segments"})
    if not required or (is_text and any(named.get(role) for role in may_have)):
        raise DataError(
            f"data.columns names {', '.join(named)}, which does not make a whole row of {name}.\n"
            f"{listing}\n  For {task}, name {schema.advice}."
        )
    left = {word: column for word, column in free.items() if column not in required.values()}
    optional = {
        role: [named[role]] if role in named else [left[word] for word in words if word in left]
        for role, words in may_have.items()
    }
    return Columns(required, {} if is_text else {r: c for r, c in optional.items() if any(c)})


def with_synonyms(free: Free, named: Named, synonyms: Synonyms) -> Free:
    known = dict(free)
    for role, words in synonyms.items():
        if role not in (*known, *named) and (word := next((w for w in words if w in known), None)):
            known[role] = known.pop(word)
    return known


@functools.cache
def _known() -> Collection[str]:
    synonyms = (words for task in TASKS for words in schema_of(task).synonyms.values())
    return {*get_args(Role), "system_prompt", *itertools.chain(*synonyms)}


def _as_found(name: str, role: Role, column: str, found: list[str], listing: str) -> str:
    alike = [other for other in found if normalized(other) == normalized(column)]
    if column not in found and len(alike) != 1:
        raise DataError(
            f"data.columns.{role} is {column!r}, and {name} has no such column."
            f"{suggestion(column, found)}\n{listing}"
        )
    return column if column in found else alike[0]
