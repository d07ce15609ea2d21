"""Reads a sheet of an xlsx workbook, with each cell as the text that it shows."""

import contextlib
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from remotetune.errors import DataError, suggestion
from remotetune.recipes.data.formats import number_formats
from remotetune.recipes.data.formats.base import File, Record
from remotetune.recipes.data.formats.header import Line, find_header, top, under_header

_ERROR = "\0error "
# Before what is wrong with a cell that matters only if its column is used.
_FAULT = "\0fault "
# A cell, whole columns or rows, or a table's column.
_REFERENCE = re.compile(
    r"(?<![\w.])\$?([A-Z]{1,3}\$?\d+(?![\w(])|[A-Z]{1,3}:\$?[A-Z]{1,3}\b|\d+:\$?\d)|\[@|\w\[", re.I
)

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
                with zipfile.ZipFile(opened) as archive:
                    stubs = (None, 0) if _needs_recalculation(archive) else (None,)
                lines = _lines(_shown_rows(_rows(sheet), _rows(typed[sheet.title]), stubs, file))
                yield from map(_checked, under_header(lines, file, "give each column a name"))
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
        title: find_header(first, file)
        for title, sheet in sheets.items()
        if sheet.sheet_state == "visible" and (first := top(_lines(_texts(sheet))))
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


def _texts(sheet: Any) -> Iterator[list[str]]:
    return (list(map(_shown, row)) for row in _rows(sheet))


def _needs_recalculation(archive: zipfile.ZipFile) -> bool:
    """XlsxWriter, which pandas prefers, says so, and stores 0 as each formula's value."""
    name = "xl/workbook.xml"
    return name in archive.namelist() and b'fullCalcOnLoad="1"' in archive.read(name)


def _shown_rows(
    values: Iterable[Row], typed: Iterable[Row], stubs: Sequence[object], file: File
) -> Iterator[list[str]]:
    """`stubs` are the values of a formula that was never computed."""

    def shown(cell: Any, as_typed: Any) -> str:
        if as_typed.data_type != "f" or cell.value not in stubs or cell.data_type != "n":
            return _shown(cell)
        formula = getattr(as_typed.value, "text", as_typed.value)
        if not isinstance(formula, str) or _REFERENCE.search(re.sub('"[^"]*"', "", formula)):
            return (
                f"{_FAULT}is a formula that was never computed; open and save the file in a "
                f"spreadsheet program, or to learn the formula itself, use CSV: {formula}"
            )
        # A library stores any text that begins with = as a formula.
        file.note(f"{file.name} has formulas with no value. They are read as they are typed.")
        return formula

    return (list(map(shown, *pair)) for pair in zip(values, typed, strict=True))


def _lines(rows: Iterable[list[str]]) -> Iterator[Line]:
    width = 0
    for number, cells in enumerate(rows, 1):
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
    style = cell.number_format or "General"
    try:
        if isinstance(value, number_formats.Temporal):
            return number_formats.date_time(value, style)
        if isinstance(value, int | float):
            return number_formats.number(value, style)
        return number_formats.text(str(unescape(str(value))).replace("\r\n", "\n"), style)
    except number_formats.UnknownFormatError:
        return (
            f"{_FAULT}has the format {style}, which is not known here; give it another, or save "
            "the sheet as CSV"
        )


def _checked(record: Record) -> Record:
    assert isinstance(record.values, dict)
    for name, cell in record.values.items():
        if cell.startswith(_ERROR):
            shown = cell.removeprefix(_ERROR)
            return record._replace(problem=f"{name!r} holds Excel's error {shown}")
    faults = {
        name: cell.removeprefix(_FAULT)
        for name, cell in record.values.items()
        if cell.startswith(_FAULT)
    }
    return record._replace(faults=faults)
