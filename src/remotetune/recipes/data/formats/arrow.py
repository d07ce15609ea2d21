"""Reads Parquet and Arrow files, a few rows at a time."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from remotetune.errors import DataError, MissingExtraError
from remotetune.recipes.data.formats.base import File, Record

_ROWS_AT_ONCE = 256


def parquet_records(file: File) -> Iterator[Record]:
    with file.binary() as opened, _explaining(file):
        from pyarrow import parquet

        stored = parquet.ParquetFile(opened, buffer_size=2**20, pre_buffer=False)
        yield from _records(stored.iter_batches(_ROWS_AT_ONCE), stored.schema_arrow)


def records(file: File) -> Iterator[Record]:
    with file.binary() as opened, _explaining(file):
        from pyarrow import ipc

        is_stream = opened.read(6) != b"ARROW1"
        opened.seek(0)
        if is_stream:
            batches = reader = ipc.open_stream(opened)
        else:
            reader = ipc.open_file(opened)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from _records(batches, reader.schema)


def with_label_names(row: dict[str, Any], names: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """`datasets` stores a class as its number, and a missing one as -1."""
    for column, known in names.items():
        if isinstance(number := row.get(column), int):
            row[column] = known[number] if 0 <= number < len(known) else None
    return row


def _records(batches: Iterable[Any], schema: Any) -> Iterator[Record]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    names = {k: v["names"] for k, v in features.items() if isinstance(v, dict) and "names" in v}
    numbers = itertools.count(1)
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                yield Record(f"row {next(numbers)}", with_label_names(row, names))


@contextlib.contextmanager
def _explaining(file: File) -> Iterator[None]:
    try:
        import pyarrow
    except ImportError:
        raise MissingExtraError(
            f"{file.name} needs pyarrow.\n  Add it to the job's requirements."
        ) from None
    try:
        yield
    except pyarrow.ArrowException as error:
        raise DataError(f"{file.name} is damaged: {error}\n  Save or download it again.") from None
