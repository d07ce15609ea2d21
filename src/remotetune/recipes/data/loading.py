"""Reads files as the rows of a task, and reports the bad ones together."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from remotetune.errors import DataError
from remotetune.recipes.config.sections import TASKS, DataConfig, TaskName
from remotetune.recipes.data import cache, sources
from remotetune.recipes.data.bad_rows import BadRows
from remotetune.recipes.data.dataset import Facts, RowDataset, Writer
from remotetune.recipes.data.formats import read_records
from remotetune.recipes.data.formats.base import File, Record
from remotetune.recipes.data.ranked_answers import with_sides
from remotetune.recipes.data.schemas.answer_markers import find_marker
from remotetune.recipes.data.schemas.cell_values import BadRowError, normalized
from remotetune.recipes.data.schemas.columns import Purpose, match_columns, schema_of
from remotetune.recipes.data.schemas.loss_flags import may_be_a_class, unequal, verdict_of
from remotetune.recipes.data.schemas.optional_columns import can_be
from remotetune.recipes.data.schemas.row_schemas import Cells, Columns, Row
from remotetune.recipes.data.sources import Files, Wanted
from remotetune.recipes.messages.notices import collected, counting, notice

_Bounds = tuple[str | None, str | None]

# The rows that decide a file's columns.
_SAMPLED = 1000
_SAMPLED_CHARACTERS = 2**24
_FOR_READING = {
    *("columns", "system", "answer_marker", "template"),
    *("encoding", "sheet", "text_rows", "skip_bad_rows"),
}


def load_dataset(
    source: str | Path,
    settings: DataConfig,
    task: Purpose = "sft",
    wanted: Wanted | None = None,
    *,
    keeps_records: bool = False,
) -> RowDataset:
    """Without `keeps_records`, a column that is not used is in no row, and so is sent nowhere."""
    wanted = wanted or Wanted(settings.config, settings.split)
    with sources.found(str(source), wanted) as found:
        digest = _digest(found)
        reading = settings.model_dump(include=_FOR_READING) | {"records": keeps_records}
        key = json.dumps([found.name, list(found.paths), digest, wanted.bounds, task, reading])

        def fill(folder: Path) -> None:
            reader = _Reader(found, settings, task, keeps_records)
            reader.fill(folder, wanted.bounds, digest, joined_digest([key]))

        dataset = RowDataset(cache.entry("rows", key, fill))
    for note in dataset.facts.notes:
        notice(note)
    return dataset


def read_into(folder: Path, files: Files, settings: DataConfig) -> RowDataset:
    """For sft, and outside the cache."""
    _Reader(files, settings, "sft", False).fill(folder, (None, None), "", "")
    return RowDataset(folder)


def fitting_task(settings: DataConfig, tasks: Sequence[TaskName]) -> TaskName:
    """The first of these that the data has the columns for. Text beside a label is to classify."""
    settings = settings.sources[0]
    name, columns = _first_columns(settings)
    fits = {}
    for task in tasks:
        with contextlib.suppress(DataError):
            fits[task] = match_columns(name, columns, settings.columns, task).required
    if "classify" in fits and "sft" in fits:
        is_text = "text" in fits["sft"] and not settings.answer_marker
        del fits["sft" if is_text else "classify"]
    return next(iter(fits), "sft" if "sft" in tasks else tasks[0])


def with_run_marker(settings: DataConfig, marker: str | Literal[False] | None) -> DataConfig:
    """A run's answer marker applies to a file that has a column of texts, and names no marker."""
    if marker is None or settings.answer_marker is not None:
        return settings
    first = settings.sources[0]
    has_texts = "text" in (first.columns or map(normalized, _first_columns(first)[1]))
    return settings.model_copy(update={"answer_marker": marker}) if has_texts else settings


def _first_columns(settings: DataConfig) -> tuple[str, list[str]]:
    """The name of the first file, and its columns."""
    wanted = Wanted(settings.config, settings.split)
    with collected(), sources.found(str(settings.path), wanted) as found:
        name, path = next(iter(found.paths.items()))
        return name, _columns(_sample(_read(File(path, name, settings, lambda _: None))))


class _Reader:
    def __init__(
        self, found: Files, settings: DataConfig, task: Purpose, keeps_records: bool
    ) -> None:
        self._found, self._settings, self._task = found, settings, task
        self._keeps_records = keeps_records
        self._problems = BadRows(found.name, settings.skip_bad_rows)
        self._notes: dict[str, None] = {}
        self._schemas: list[_FileSchema] = []
        self._weights = {1.0}

    def fill(self, folder: Path, bounds: _Bounds, digest: str, key: str) -> None:
        with contextlib.closing(Writer(folder)) as writer:
            self._copy(bounds, writer)
            writer.describe(self._facts(digest, key))

    def _copy(self, bounds: _Bounds, writer: Writer) -> None:
        needs_total = any(bound and not bound.isdecimal() for bound in bounds)
        total = sum(1 for _ in self._records()) if needs_total else 0
        start, stop = (_index(bound, total) for bound in bounds)
        records = itertools.islice(self._records(), start, stop)
        bad_answers = 0
        for schema, record in counting(records, f"Reading {self._found.name}", "rows"):
            try:
                if row := schema.row(record, keeps_record=self._keeps_records):
                    if row.weights != self._weights:
                        raise unequal(row.weights | self._weights)
                    writer.add(row)
                else:
                    bad_answers += 1
            except BadRowError as error:
                within = f"{schema.name}, " * (schema.name != self._found.name)
                self._problems.add(f"{within}{record.place}: {error}")
        total = writer.count + self._problems.count
        if bad_answers and not total:
            raise DataError(
                f"Every answer of {self._found.name} is labelled as bad, and sft learns only good "
                "ones.\n  If the label means something else, set data.columns.label to ''."
            )
        if bad_answers:
            self._note(
                f"{bad_answers:,} row(s) of {self._found.name} are labelled as bad answers, and "
                "are left out. To learn from those too, pass task='kto'. If the label means "
                "something else, set data.columns.label to ''."
            )
        if not total:
            raise DataError(f"{self._found.name} has no rows.\n  Check the file and data.split.")
        self._notes |= dict.fromkeys(self._problems.finish(total))

    def _facts(self, digest: str, key: str) -> Facts:
        unused = list(dict.fromkeys(name for schema in self._schemas for name in schema.unused))
        found = self._schemas[0].columns
        columns = {str(role): name for role, name in found.required.items()}
        columns |= {role: " or ".join(names) for role, names in found.optional.items()}
        task = next(filter(None, (schema.likelier_task for schema in self._schemas)), None)
        skipped, notes = self._problems.count, list(self._notes)
        return Facts(self._found.name, digest, key, columns, unused, task, skipped, notes)

    def _records(self) -> Iterator[tuple["_FileSchema", Record]]:
        for name, path in self._found.paths.items():
            records = _read(file := File(path, name, self._settings, self._note))
            first = _sample(records)
            schema = _FileSchema(file, first, self._task)
            if not self._schemas:
                self._weights = {schema.usual_weight(first)}
            self._schemas += [schema] * bool(first)
            yield from ((schema, record) for record in itertools.chain(first, records))

    def _note(self, note: str) -> None:
        self._notes[note] = None


class _FileSchema:
    """How the records of one file become rows."""

    def __init__(self, file: File, first: Sequence[Record], task: Purpose) -> None:
        settings = file.settings
        self.name, self._settings, self._task = file.name, settings, task
        self._task_schema, self._seen = schema_of(task), dict.fromkeys(_columns(first))
        self._ignored: set[str] = set()
        self.columns = self._match() if self._seen else Columns({}, {})
        answer = self.columns.required.get("completion", self.columns.required.get("output", ""))
        self._ignored = {
            name
            for role, names in self.columns.optional.items()
            for name in names
            if role not in settings.columns
            and not can_be(role, name, _cells(first, name), _cells(first, answer), settings)
        }
        if self._ignored:
            self.columns = self._match()
        text = self.columns.required.get("text")
        seeks_marker = self._task_schema.takes_answer_marker and settings.answer_marker is None
        if seeks_marker and text and (marker := find_marker(_cells(first, text))):
            self._settings = settings.model_copy(update={"answer_marker": marker})
            does = "left out. To keep" if task == "sample" else "learned. To learn"
            file.note(
                f"In the texts, only what follows {marker!r} is {does} all of each, "
                "set data.answer_marker to false."
            )

    @property
    def unused(self) -> list[str]:
        optional = itertools.chain(*self.columns.optional.values())
        used = {*self.columns.required.values(), *optional, ""}
        return [name for name in self._seen if name not in used]

    @property
    def likelier_task(self) -> TaskName | None:
        if self._task != "sft" or self._settings.columns.keys() & {"completion", "output"}:
            return None
        whole = "text" in self.columns.required and not self._settings.answer_marker
        unused = set(map(normalized, self.unused))
        found = (t for t in TASKS if schema_of(t).is_suggested_by(unused, learns_whole_text=whole))
        return next(found, None)

    def row(self, record: Record, *, keeps_record: bool = False) -> Row | None:
        """None for an answer that is labelled as bad."""
        if record.problem or not isinstance(record.values, dict):
            kind = type(record.values).__name__
            raise BadRowError(record.problem or f"a {kind}, not an object")
        if not record.values.keys() <= self._seen.keys():
            self._widen(list(record.values))
        if not self.columns.required:
            raise BadRowError("an object with no columns")
        for name, fault in (record.faults or {}).items():
            if name and name not in self.unused:
                raise BadRowError(f"{name!r} {fault}")
        for name in self.columns.optional.get("label", ()):
            if verdict_of(cell := record.values.get(name), name):
                continue
            is_certain = "label" in self._settings.columns or normalized(name) != "label"
            if may_be_a_class(cell) and not is_certain:  # Skipping such rows would lose a class.
                raise DataError(
                    f"{self.name}, {record.place}: {name!r} is {cell}, which may be a class or "
                    f"mark a bad answer.\n  Set data.columns.label to {name!r} to leave such rows "
                    "out, or to '' to learn them."
                )
            return None
        place = f"{self.name}, {record.place}"
        row = self._task_schema.row(
            cells := Cells(place, record.values, self.columns, self._settings)
        )
        if not keeps_record:
            return row
        kept = json.dumps(record.values, default=str)
        return dataclasses.replace(
            row, record=kept, asks_in_text=row.asks_in_text or cells.asks_in_text
        )

    def usual_weight(self, records: Sequence[Record]) -> float:
        """1, unless all these have another, which then changes nothing."""
        weights: set[float] = set()
        for record in records:
            with contextlib.suppress(BadRowError, DataError):  # It is raised again in its turn.
                weights |= row.weights if (row := self.row(record)) else set()
            if 1 in weights:
                break
        return weights.pop() if len(weights) == 1 else 1

    def _widen(self, names: list[str]) -> None:
        """A late row may bring a column, such as `system`, that the first ones left out."""
        earlier, self._seen = self._seen, self._seen | dict.fromkeys(names)
        with contextlib.suppress(DataError):
            if self.columns.required.items() <= (columns := self._match()).required.items():
                self.columns = columns
                return
        self._seen = earlier
        raise BadRowError(f"it has other columns than the rows before it: {', '.join(names)}")

    def _match(self) -> Columns:
        found = [name for name in self._seen if name not in self._ignored]
        named, marker = self._settings.columns, self._settings.answer_marker
        if marker and self._task_schema.takes_answer_marker and not named:
            # Such a file often keeps the columns that its text was made from.
            text = next((name for name in found if normalized(name) == "text"), None)
            named = {"text": text} if text else {}
        columns = match_columns(self.name, found, named, self._task)
        if marker and not (self._task_schema.takes_answer_marker and "text" in columns.required):
            raise DataError(
                f"data.answer_marker is for sft on a text column, and {self.name} is read by "
                f"{', '.join(columns.required.values())}.\n"
                "  Leave it out, or name the column in data.columns.text."
            )
        return columns


def _read(file: File) -> Iterator[Record]:
    return map(with_sides, read_records(file))


def _sample(records: Iterator[Record]) -> list[Record]:
    first, size = [], 0
    for record in records:
        first.append(record)
        size += len(str(record.values))
        if len(first) == _SAMPLED or size > _SAMPLED_CHARACTERS:
            break
    return first


def _columns(records: Sequence[Record]) -> list[str]:
    objects = (record.values for record in records if isinstance(record.values, dict))
    return list(dict.fromkeys(name for one in objects for name in one))


def _cells(records: Sequence[Record], name: str) -> list[object]:
    return [record.values.get(name) for record in records if isinstance(record.values, dict)]


def _index(bound: str | None, total: int) -> int | None:
    """As `datasets` reads the ends of a slice."""
    if not bound:
        return None
    index = round(int(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
    return max(0, total + index) if bound.startswith("-") else index


def joined_digest(digests: Sequence[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _digest(found: Files) -> str:
    digests = []
    for path in found.paths.values():
        try:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise DataError(
                f"Cannot read {path}: {error.strerror}.\n  Check that it is there and readable."
            ) from None
    return digests[0] if len(digests) == 1 else joined_digest(digests)
