"""Reads a sheet of an xlsx workbook, with each cell as the text that it shows."""

import contextlib
import datetime
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

from remotetune.errors import DataError, suggestion
from remotetune.recipes.data.formats import grid
from remotetune.recipes.data.formats.base import File, Record
from remotetune.recipes.data.formats.grid import Line

_ERROR = "\0error "
_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")

# Of openpyxl's cells.
Row = Sequence[Any]


def records(file: File) -> Iterator[Record]:
    import openpyxl

    with file.binary() as opened, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # Of styles that it does not keep.
        try:
            book, typed = (
                openpyxl.load_workbook(opened, read_only=True, data_only=values)
                for values in (True, False)
            )
            with contextlib.closing(book), contextlib.closing(typed):
                sheet = _sheet(book, file)
                lines = _lines(_noted(_rows(sheet), _rows(typed[sheet.title]), file))
                yield from map(_checked, grid.records(lines, file, "give each column a name"))
        except DataError:
            raise
        except Exception as error:  # The zip and XML readers have errors of their own.
            raise DataError(
                f"{file.name} is not a whole xlsx workbook: {error}\n  Save it again, or as CSV."
            ) from None


def _sheet(book: Any, file: File) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name := file.settings.sheet:
        if name not in sheets:
            raise DataError(
                f"{file.name} has no sheet {name!r}.{suggestion(name, sheets)}\n"
                f"  It has: {', '.join(sheets)}"
            )
        return sheets[name]
    headers = {
        title: grid.find_header(first, file)
        for title, sheet in sheets.items()
        if sheet.sheet_state == "visible"
        and (first := list(itertools.islice(grid.filled(_lines(_rows(sheet))), grid.SEARCHED)))
    }
    likely = [title for title, header in headers.items() if header.known_names] or list(headers)
    if len(likely) > 1:
        raise DataError(
            f"{file.name} has rows in several sheets: {', '.join(likely)}.\n"
            f"  Name one: --data.sheet {likely[0]!r}"
        )
    if len(headers) > 1:
        file.note(f"Of the sheets of {file.name}, {likely[0]!r} is read.")
    return sheets[likely[0]] if likely else book.worksheets[0]


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs store a size that leaves rows out.
    yield from sheet.iter_rows()


def _noted(values: Iterable[Row], typed: Iterable[Row], file: File) -> Iterator[Row]:
    """The cells to read. The user is told of those that may not be what the sheet shows."""

    def chosen(cell: Any, as_typed: Any) -> Any:
        # A library stores any text that begins with = as a formula, and computes nothing.
        if as_typed.data_type == "f" and cell.value is None and cell.data_type == "n":
            file.note(f"{file.name} has formulas with no value. They are read as they are typed.")
            return as_typed
        if cell.value is not None and cell.is_date:
            file.note(f"{file.name} stores some cells as dates. They are read as in 2024-01-31.")
        elif cell.value is not None and cell.data_type == "n":
            style = cell.number_format
            if style not in ("General", "@") and not _NUMBER_FORMAT.fullmatch(style):
                file.note(f"{file.name} has numbers in the format {style}, and they are read bare.")
        return cell

    return (list(map(chosen, *pair)) for pair in zip(values, typed, strict=True))


def _lines(rows: Iterable[Row]) -> Iterator[Line]:
    width = 0
    for number, row in enumerate(rows, 1):
        cells = [_shown(cell) for cell in row]
        width = max(width, len(cells))
        yield Line(f"row {number}", cells + [""] * (width - len(cells)))


def _shown(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return f"{_ERROR}{value}"
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    return str(unescape(str(value))).replace("\r\n", "\n")


def _number(value: float, style: str) -> str:
    """Excel stores 007 and 50% as plain numbers, with a format that shows them as typed."""
    if not (found := _NUMBER_FORMAT.fullmatch(style or "")):
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    grouped, whole, decimals, percent = (part or "" for part in found.groups())
    width = len(whole) + len(decimals) + bool(decimals)
    number = Decimal(str(value)) * (100 if percent else 1)
    with localcontext(rounding=ROUND_HALF_UP):
        return f"{number:0{width}{',' * bool(grouped)}.{len(decimals)}f}{percent}"


def _checked(record: Record) -> Record:
    assert isinstance(record.values, dict)
    for name, cell in record.values.items():
        if cell.startswith(_ERROR):
            shown = cell.removeprefix(_ERROR)
            return record._replace(problem=f"{name!r} holds Excel's error {shown}")
    return record
