"""Reads a file as the rows of a task, and reports the bad ones together."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from remotetune.errors import DataError
from remotetune.recipes.config import TaskName
from remotetune.recipes.data.columns import match_columns
from remotetune.recipes.data.messages import BadRowError
from remotetune.recipes.data.read import Record, read_records
from remotetune.recipes.data.shapes import Cells, Row
from remotetune.recipes.sections import DataConfig

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    unused_columns: list[str]


def load_table(path: Path, settings: DataConfig, task: TaskName = "sft") -> Table:
    records = read_records(path)
    found, named = _columns(records), settings.columns
    if settings.answer_marker and task == "sft" and not named:
        # Such a file often keeps the columns that its text was made from.
        text = next((name for name in found if name.strip().lower() == "text"), None)
        named = {"text": text} if text else {}
    columns = match_columns(path.name, found, named, task) if found else {}
    if settings.answer_marker and found and (task != "sft" or "text" not in columns):
        raise DataError(
            f"data.answer_marker is for sft on a text column, and {path.name} is read by "
            f"{', '.join(columns.values())}.\n"
            "  Leave it out, or name the column in data.columns.text."
        )
    rows, problems = [], []
    for record in records:
        try:
            if record.problem or not isinstance(record.values, dict):
                kind = type(record.values).__name__
                raise BadRowError(record.problem or f"a {kind}, not a table of columns")
            if not columns:
                raise BadRowError("a table with no columns")
            rows.append(
                Cells(f"{path.name}, {record.place}", record.values, columns, settings).row()
            )
        except BadRowError as error:
            problems.append(f"{record.place}: {error}")
    if problems:
        shown = "".join(f"\n  {problem}" for problem in problems[:_PROBLEMS_SHOWN])
        raise DataError(
            f"{path.name} has {len(problems):,} bad row(s) of {len(records):,}:{shown}\n"
            "  Mend or remove them."
        )
    return Table(rows, [name for name in found if name not in (*columns.values(), "tools", "")])


def fitting_task(path: Path, settings: DataConfig, tasks: Sequence[TaskName]) -> TaskName:
    """The first of these that the file has the columns for, or else the first."""
    found = _columns(read_records(path))
    for task in tasks:
        with contextlib.suppress(DataError):
            match_columns(path.name, found, settings.columns, task)
            return task
    return tasks[0]


def _columns(records: Sequence[Record]) -> list[str]:
    tables = (record.values for record in records if isinstance(record.values, dict))
    return list(dict.fromkeys(name for table in tables for name in table))
