"""Reads a file's records, each with its place for error messages."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from remotetune.encoding import decode
from remotetune.errors import DataError
from remotetune.recipes.data.messages import holds_messages

_LONGEST_CELL = 2**30


@dataclass(frozen=True)
class Record:
    """`values` is what the file holds, unless `problem` says why it could not be read."""

    place: str
    values: object
    problem: str | None = None


def read_records(path: Path) -> list[Record]:
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise DataError(f"{path} {found}.\n  Give a JSON, JSON Lines or CSV file on this machine.")
    if path.suffix.lower() not in SUFFIXES:
        raise DataError(
            f"{path.name} is not a known kind of file.\n  Use one of: {', '.join(SUFFIXES)}"
        )
    records = list(_READERS[path.suffix.lower()](_text(path), path.name))
    if not records:
        raise DataError(f"{path.name} has no rows.")
    return records


def _text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return decode(raw)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path.name}, line {line}, is not UTF-8 text.\n  Save the file as UTF-8."
        ) from None


def _json(text: str, name: str) -> Iterator[Record]:
    try:
        values = json.loads(text) if text.strip() else []
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and "\n" not in text[: error.pos].strip():
            return _json_lines(text, name)  # `datasets` writes JSON Lines under this suffix.
        raise DataError(f"{name}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
    cells = values.values() if isinstance(values, dict) else ()
    if any(isinstance(cell, list | dict) and not holds_messages(cell) for cell in cells):
        raise DataError(
            f"{name} holds one table ({', '.join(values)}), not a list of rows.\n"
            "  Save a list with a table for each row; in pandas, to_json(orient='records')."
        )
    rows = values if isinstance(values, list) else [values]
    return (Record(f"row {number}", row) for number, row in enumerate(rows, 1))


def _json_lines(text: str, name: str) -> Iterator[Record]:
    # Not splitlines(), which also splits at separators that JSON allows inside a string.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                yield Record(f"line {number}", json.loads(line))
            except json.JSONDecodeError as error:
                yield Record(
                    f"line {number}", None, f"not valid JSON ({error.msg}, column {error.colno})"
                )


def _csv(text: str, name: str) -> Iterator[Record]:
    csv.field_size_limit(_LONGEST_CELL)
    first_line = text.lstrip().partition("\n")[0]
    separator = max(",;\t", key=first_line.count)
    # A header that is spaced out shows that such spaces are layout, and not part of the cells.
    spaced = f"{separator} " in first_line
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := [cell for cell in header if cell and header.count(cell) > 1]:
                    raise DataError(f"{name} has two columns named {twice[0]!r}.\n  Rename one.")
            elif len(cells) == len(header):
                yield Record(place, dict(zip(header, cells, strict=True)))
            else:
                problem = (
                    f"{len(cells)} cells under a header of {len(header)}; quote text that holds "
                    f"{separator!r}"
                )
                yield Record(place, dict.fromkeys(header), problem)
    except csv.Error as error:
        raise DataError(
            f"{name}, line {line}, is not valid CSV: {error}.\n"
            "  Close each quoted cell, and double any quote inside one."
        ) from None


_READERS = {".json": _json, ".jsonl": _json_lines, ".ndjson": _json_lines, ".csv": _csv}
SUFFIXES = tuple(_READERS)
