"""Reads a file's records one at a time, each with its place for error messages."""

import lzma
import zlib
from collections.abc import Iterator
from pathlib import PurePath

from remotetune.errors import DataError
from remotetune.recipes.data.formats import (
    arrow_files,
    csv_files,
    excel_files,
    json_files,
    text_files,
)
from remotetune.recipes.data.formats.base import File, Record

_TEXT = {
    ".json": json_files.records,
    ".jsonl": json_files.records,
    ".ndjson": json_files.records,
    ".csv": csv_files.records,
    ".tsv": csv_files.records,
    ".txt": text_files.records,
}
_BINARY = {
    ".parquet": (b"PAR1", arrow_files.parquet_records),
    ".feather": (b"ARROW1", arrow_files.records),
    ".arrow": (b"\xff\xff\xff\xff", arrow_files.records),
    ".xlsx": (b"PK\x03\x04", excel_files.records),
}
SUFFIXES = (*_TEXT, *_BINARY)


def suffix_of(name: str) -> str:
    """The one that names the format, also before `.gz`."""
    path = PurePath(name.lower())
    return (PurePath(path.stem) if path.suffix in (".gz", ".bz2", ".xz") else path).suffix


def read_records(file: File) -> Iterator[Record]:
    suffix = suffix_of(file.name)
    try:
        with file.binary() as opened:
            start = opened.read(8)
        # The first bytes decide where they can, since a file may have been renamed.
        binary = next((read for sign, read in _BINARY.values() if start.startswith(sign)), None)
        if binary and (suffix in SUFFIXES or binary is not excel_files.records):
            yield from binary(file)
        elif suffix in _TEXT:
            yield from _TEXT[suffix](file, file.encoding())
        elif suffix in _BINARY:
            raise DataError(
                f"{file.name} does not begin as a {suffix} file does.\n"
                "  Save or download it again, without a password."
            )
        else:
            raise DataError(
                f"{file.name} is not a known kind of file.\n"
                f"  Use one of: {', '.join(SUFFIXES)}. Each may be compressed, as .gz, .bz2 or .xz."
            )
    except UnicodeError as error:
        raise DataError(
            f"{file.name} cannot be decoded: {error}.\n  Save it as UTF-8, or set data.encoding. "
            "With that, the rows that do not fit are named."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(
            f"Cannot read {file.name}: {reason}.\n  Check that it is whole and readable."
        ) from None
