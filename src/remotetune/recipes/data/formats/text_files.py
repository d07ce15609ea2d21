"""Reads plain text, as a row for each line or paragraph, or as one row."""

import itertools
from collections.abc import Iterator

from remotetune.recipes.data import limits
from remotetune.recipes.data.formats import base, csv_files, json_files
from remotetune.recipes.data.formats.base import File, Record
from remotetune.recipes.data.schemas.columns import count_known


def records(file: File, encoding: str) -> Iterator[Record]:
    if file.settings.text_rows:
        return _texts(file, encoding)
    # Excel's "Unicode text" is a table, and some editors add .txt to every name.
    separator, header, is_spaced = csv_files.dialect(file, encoding)
    is_prose = separator != "\t" and (is_spaced or header.height or separator == "|")
    if header.known_names > 1 and not is_prose:
        file.note(f"{file.name} has a header, and is read as a table unless data.text_rows is set.")
        return csv_files.records(file, encoding)
    if _holds_json(file, encoding):
        file.note(f"{file.name} is read as JSON.")
        return json_files.records(file, encoding)
    return _texts(file, encoding)


def _holds_json(file: File, encoding: str) -> bool:
    with file.text(encoding) as text:
        start = text.read(200).lstrip("\ufeff \t\n[")
    return start.startswith("{") and count_known(start.split('"')[1::2], file.settings.columns) > 0


def _texts(file: File, encoding: str) -> Iterator[Record]:
    unit = file.settings.text_rows or "line"
    held: list[str] = []
    first = size = 0
    with file.text(encoding) as text:
        for number, line in enumerate(itertools.chain(base.lines(text), [""]), 1):
            is_blank = line is not None and not line.strip()
            if not is_blank or (size and unit == "file"):
                first = first if size else number
                size += limits.LONGEST_ROW + 1 if line is None else len(line)
                held += [line] if line and size <= limits.LONGEST_ROW else []
            if size and (unit == "line" or line == "" or (is_blank and unit == "paragraph")):
                problem = limits.TOO_LONG if size > limits.LONGEST_ROW else None
                yield Record(f"line {first}", {"text": "".join(held).rstrip("\n")}, problem)
                held, size = [], 0
