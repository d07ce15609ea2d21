"""Turns the cells of a CSV file or a sheet into records, under the header that it finds."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from remotetune.errors import DataError
from remotetune.recipes.data import limits
from remotetune.recipes.data.formats.base import File, Record
from remotetune.recipes.data.schemas.columns import count_known

_LINES_SEARCHED = 20


class Line(NamedTuple):
    place: str
    cells: list[str]


class Header(NamedTuple):
    """The greater, the likelier."""

    # Two are proof enough, so more count as two.
    known_names: int
    width: int
    # Negative, since of two that are alike the upper one is the header.
    height: int


def _non_empty(lines: Iterable[Line]) -> Iterator[Line]:
    return (line for line in lines if any(cell.strip() for cell in line.cells))


def top(lines: Iterable[Line]) -> list[Line]:
    """The first lines that are not empty, among which the header is looked for."""
    return list(itertools.islice(_non_empty(lines), _LINES_SEARCHED))


def find_header(first: Sequence[Line], file: File) -> Header:
    """The line with the most names that we know, or else the first that is no title."""
    widths = [sum(bool(cell.strip()) for cell in line.cells) for line in first]
    found = []
    for index, line in enumerate(first):
        known = min(2, count_known(line.cells, file.settings.columns))
        # One known name may be a row's own word, unless all above it is narrower or alone.
        if known > 1 or all(width < max(2, widths[index]) for width in widths[:index]):
            found.append(Header(known, widths[index], -index))
    if named := [header for header in found if header.known_names]:
        return max(named, key=lambda header: (header.known_names, header.height))
    return max(found, default=Header(0, 0, 0))


def under_header(lines: Iterable[Line], file: File, advice: str) -> Iterator[Record]:
    """`advice` is for a row with more cells than the header."""
    rest = _non_empty(lines)
    if not (first := top(rest)):
        return
    index = -find_header(first, file).height
    place, cells = first[index]
    if index:
        file.note(f"The header of {file.name} is in {place}. What is above it is not read.")
    header = [cell.strip() for cell in cells]
    while not header[-1]:
        header.pop()
    if len(set(names := list(filter(None, header)))) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise DataError(f"{file.name} has two columns named {twice!r}.\n  Rename one.")
    for place, cells in itertools.chain(first[index + 1 :], rest):
        problem = None
        if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
            problem = f"{len(cells)} cells under a header of {len(header)}; {advice}"
        elif sum(map(len, cells)) > limits.LONGEST_ROW:
            problem = limits.TOO_LONG
        elif len(header) > 1 and [cell.strip() for cell in cells[: len(header)]] == header:
            file.note(f"{file.name} repeats its header, which is not read as a row.")
            continue
        yield Record(place, dict(zip(header, cells, strict=False)), problem)
