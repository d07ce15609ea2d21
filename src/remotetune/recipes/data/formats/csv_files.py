"""Reads CSV and TSV. The header decides the separator, whatever the suffix."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from remotetune.errors import DataError
from remotetune.recipes.data import limits
from remotetune.recipes.data.formats import base
from remotetune.recipes.data.formats.base import File, Record
from remotetune.recipes.data.formats.header import Header, Line, find_header, top, under_header
from remotetune.recipes.data.schemas.columns import count_known

_SEPARATORS = ",\t;|"
# Excel's way to name the separator.
_DECLARATION = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_LINES_SAMPLED = 200


def records(file: File, encoding: str) -> Iterator[Record]:
    separator, header, spaced = dialect(file, encoding)
    options: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced, "strict": True}
    if separator == "\t" and not _encloses_cells(file, encoding, options):
        file.note(f"The quotes in {file.name} do not enclose cells, so they are read as text.")
        options["quoting"] = csv.QUOTE_NONE
    advice = f"quote text that holds {separator!r}"
    if header.width == 1:
        advice += ", or name the file .txt if each line is a text"
    return under_header(_lines(file, encoding, options), file, advice)


def dialect(file: File, encoding: str) -> tuple[str, Header, bool]:
    """The separator, the header that it gives, and whether spaces after it are only layout."""
    csv.field_size_limit(limits.LONGEST_ROW)
    with file.text(encoding) as text:
        filled = (line for line in base.lines(text) if line is None or line.strip())
        sample = [(line or "")[:4096] for line in itertools.islice(filled, _LINES_SAMPLED)]
    declared = _DECLARATION.fullmatch(sample[0]) if sample else None
    found = []
    for separator in declared[1] if declared else _SEPARATORS:
        # Each line alone, so that a stray quote in a title does not swallow the header.
        cells = (_split(line, separator) for line in _before_the_rows(sample, file))
        first = top(Line("", row) for row in cells)
        header = find_header(first, file)
        names = first[-header.height].cells[1:] if first else []
        found.append((separator, header, bool(names) and all(n[:1] == " " for n in names)))
    return max(found, key=lambda one: (one[1].known_names, _height(one[1]), one[1].width))


def _height(header: Header) -> int:
    """With no known name, a title would be the upper line for every wrong separator."""
    return header.height if header.known_names else 0


def _encloses_cells(file: File, encoding: str, options: dict[str, Any]) -> bool:
    """Many programs write tabs between cells and never quote, whatever the cells hold."""
    try:
        spans_lines = sum("\n" in "".join(cells) for _, cells in _lines(file, encoding, options))
    except DataError:
        return False
    if not spans_lines:
        return True
    with file.text(encoding) as text:  # Stray quotes may pair up across rows that are all whole.
        return len({line.count("\t") for line in base.lines(text) if line and line.strip()}) > 1


def _before_the_rows(lines: Iterable[str], file: File) -> Iterator[str]:
    """Below a likely header, a cell of several lines may hold what looks like another."""
    has_names = False
    for line in lines:
        if has_names and line.count('"') % 2:
            return
        cells = re.split(f'[{_SEPARATORS}"]', line)
        has_names = has_names or bool(count_known(cells, file.settings.columns))
        yield line


def _split(line: str, separator: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator), [])
        # A quote after a space is taken for text.
        return [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in cells]
    return []


def _lines(file: File, encoding: str, options: dict[str, Any]) -> Iterator[Line]:
    number = 1

    def checked(lines: Iterable[str | None]) -> Iterator[str]:
        for index, line in enumerate(lines):
            if line is None:
                raise csv.Error("field larger")
            yield "\n" if index == 0 and _DECLARATION.fullmatch(line) else line

    with file.text(encoding) as text:
        reader = csv.reader(checked(base.lines(text)), **options)
        try:
            for cells in reader:
                yield Line(f"line {number}", cells)
                number = reader.line_num + 1
        except csv.Error as error:
            what = limits.TOO_LONG if "field larger" in str(error) else f"not valid CSV: {error}"
            raise DataError(
                f"{file.name}, line {number}, is {what}.\n"
                "  Close each quoted cell, and double any quote inside one."
            ) from None
