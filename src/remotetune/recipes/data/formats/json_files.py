"""Reads JSON and JSON Lines, under either suffix, without holding the file."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any, Self

from remotetune.errors import DataError
from remotetune.recipes.data import limits
from remotetune.recipes.data.formats import base
from remotetune.recipes.data.formats.base import File, Record
from remotetune.recipes.data.schemas.cell_values import BadRowError
from remotetune.recipes.data.schemas.columns import count_known
from remotetune.recipes.data.schemas.messages import holds_messages

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_CHUNK = 2**16
# An error this near the end of what has been read may be a word that is cut off.
_LONGEST_WORD = 16


class _FloatAsWritten(float):
    """A number that remembers how it was written, so that 1.10 is not learned as 1.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadRowError(f"the key {key!r} is given twice")
    return found


_DECODER = json.JSONDecoder(parse_float=_FloatAsWritten, object_pairs_hook=_object)


def records(file: File, encoding: str) -> Iterator[Record]:
    with file.text(encoding) as text:
        first = list(itertools.islice(_of_lines(text), 2))
    with file.text(encoding) as text:
        # The second line may be the one to show it, if the first row is bad.
        is_lines = len(first) == 2 and any(isinstance(r.values, dict | list) for r in first)
        stream = _Stream(text, file.name)
        if not is_lines or (first[0].problem and stream.peek() == "["):
            yield from _of_stream(stream, file)
            return
    with file.text(encoding) as text:
        yield from _of_lines(text)


def _of_lines(text: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(base.lines(text), 1):
        place = f"line {number}"
        if line is None:
            yield Record(place, None, limits.TOO_LONG)
        elif line.strip():
            try:
                yield _record(place, _DECODER.decode(line), line)
            except json.JSONDecodeError as error:
                yield Record(place, None, f"not valid JSON ({error.msg}, column {error.colno})")
            except RecursionError:
                yield Record(place, None, limits.TOO_DEEP)
            except (BadRowError, ValueError) as error:
                yield Record(place, None, str(error))


def _record(place: str, value: object, text: str) -> Record:
    if text.count("[") + text.count("{") > limits.DEEPEST_NESTING and limits.is_too_deep(value):
        return Record(place, None, limits.TOO_DEEP)
    is_conversation = isinstance(value, list) and holds_messages(value)
    return Record(place, {"messages": value} if is_conversation else value)


class _Stream:
    """Gives one JSON value after another. ijson gives no lines, and respells 1e3 as 1E+3."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, sign: str) -> bool:
        if found := self.peek() == sign:
            self._advance(self._at + 1)
        return found

    def record(self, number: int | None = None) -> Record:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                if end < len(self._buffer) or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._buffer) - _LONGEST_WORD
                if not ((near_end or "Unterminated" in error.msg) and self._read_more()):
                    self._advance(error.pos)
                    raise self.error(f"is not valid JSON: {error.msg}") from None
            except RecursionError:
                raise self.error(f"is {limits.TOO_DEEP}") from None
            except (BadRowError, ValueError) as error:
                raise self.error(f"cannot be read: {error}") from None
        place = f"line {self._line}" + (f", row {number}" if number else "")
        record = _record(place, value, self._buffer[self._at : end])
        self._advance(end)
        return record

    def error(self, what: str, remedy: str = "") -> DataError:
        remedy = remedy or f"Fix line {self._line} of {self._name}."
        return DataError(f"{self._name}, line {self._line}, {what}.\n  {remedy}")

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > limits.LONGEST_ROW:
            remedy = "Shorten it. If it wraps the rows, save them as a plain list or as JSON Lines."
            raise self.error(f"begins a value that is {limits.TOO_LONG}", remedy)
        if more := self._text.read(min(max(_CHUNK, held), limits.LONGEST_ROW + 1 - held)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def _of_stream(stream: _Stream, file: File) -> Iterator[Record]:
    """Lists of rows, or rows that follow each other and may span lines."""
    numbers = itertools.count(1)
    while stream.peek():
        if not stream.take("["):
            record, is_first = stream.record(), next(numbers) == 1
            yield from _unwrapped(record, file) if is_first and not stream.peek() else [record]
        elif not stream.take("]"):
            yield stream.record(next(numbers))
            while stream.take(","):
                yield stream.record(next(numbers))
            if not stream.take("]"):
                raise stream.error("is not valid JSON: Expecting ',' or ']'")


def _unwrapped(record: Record, file: File) -> list[Record]:
    """A file of one object is a row, or else it wraps the rows, as in {"data": [...]}."""
    outer = record.values if isinstance(record.values, dict) else {}
    nested = {key: cell for key, cell in outer.items() if isinstance(cell, list | dict)}
    has_columns = count_known(outer.keys() - nested.keys(), file.settings.columns)
    if has_columns or not nested or any(map(holds_messages, nested.values())):
        return [record]
    lists = [
        key
        for key, cell in nested.items()
        if isinstance(cell, list) and cell and all(isinstance(row, dict) for row in cell)
    ]
    if len(lists) != 1:
        raise DataError(
            f"{file.name} holds one object ({', '.join(list(outer)[:10])}), not a list of rows.\n"
            "  Save a list with an object for each row; in pandas, to_json(orient='records')."
        )
    return [Record(f"row {n} of {lists[0]!r}", row) for n, row in enumerate(outer[lists[0]], 1)]
