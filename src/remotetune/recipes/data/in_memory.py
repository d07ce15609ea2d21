"""Saves rows that are given as Python objects, so that they are read and shipped as a file."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from remotetune.errors import DataError
from remotetune.recipes.data import cache
from remotetune.recipes.data.formats import arrow_files

NAME = "given-rows.jsonl"


def as_file(value: Any) -> Any:
    """The path of a file with these rows. Anything that is not rows stays as it is."""
    if isinstance(value, Mapping) and hasattr(value, "num_rows"):
        raise DataError(
            f"This is a DatasetDict, with the splits {', '.join(value)}.\n"
            f"  Pass one of them, as in data=sets[{next(iter(value), 'train')!r}]."
        )
    is_setting = isinstance(value, str | bytes | os.PathLike | Mapping)
    if is_setting or not (isinstance(value, Iterable) or hasattr(value, "to_batches")):
        return value
    with cache.scratch() as folder:
        digest = write(records(value), folder / NAME)

        def keep(entry: Path) -> None:
            (folder / NAME).rename(entry / NAME)

        return str(cache.entry("given", digest, keep) / NAME)


def write(rows: Iterable[Any], path: Path) -> str:
    """As JSON Lines. Returns the file's digest."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for number, row in enumerate(rows, 1):
            digest.update(line := _line(number, row))
            file.write(line)
    return digest.hexdigest()


def records(value: Any) -> Iterator[Any]:
    if hasattr(value, "with_format"):  # datasets
        for batch in value.with_format("arrow").iter(arrow_files.ROWS_AT_ONCE):
            schema = getattr(value.features, "arrow_schema", batch.schema)
            yield from arrow_files.rows([batch], schema)
    elif hasattr(value, "iloc") and hasattr(value, "columns"):  # pandas
        if value.columns.has_duplicates:
            twice = value.columns[value.columns.duplicated()][0]
            raise DataError(f"The DataFrame has two columns named {twice!r}.\n  Rename one.")
        for start in range(0, len(value), arrow_files.ROWS_AT_ONCE):
            part = value.iloc[start : start + arrow_files.ROWS_AT_ONCE].astype(object)
            yield from part.where(part.notna(), None).to_dict("records")
    elif hasattr(value, "iter_rows"):  # polars
        yield from value.iter_rows(named=True)
    elif hasattr(value, "to_batches"):  # pyarrow
        yield from arrow_files.rows(value.to_batches(), value.schema)
    else:
        yield from value


def _line(number: int, row: object) -> bytes:
    if isinstance(row, str | os.PathLike):
        raise DataError(
            f"Row {number} of the data is text, and not a dictionary.\n"
            "  Give a text as {'text': ...}, and several files as a folder or a pattern."
        )
    try:
        return json.dumps(row, default=_plain).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(
            f"Row {number} of the data cannot be stored: {error}.\n"
            "  Give dictionaries of text, numbers and lists."
        ) from None


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return value.tolist()
    if isinstance(value, bytes):  # What is not UTF-8 makes a bad row, if its column is used.
        return value.decode(errors="surrogateescape")
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if hasattr(value, "isoformat") or isinstance(value, Decimal | UUID | os.PathLike):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")
