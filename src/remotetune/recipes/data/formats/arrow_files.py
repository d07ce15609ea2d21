"""Reads Parquet and Arrow files, a few rows at a time."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from remotetune.errors import DataError, MissingExtraError
from remotetune.recipes.data.formats.base import File, Record

ROWS_AT_ONCE = 256


def parquet_records(file: File) -> Iterator[Record]:
    with file.binary() as opened, _explaining(file):
        from pyarrow import parquet

        stored = parquet.ParquetFile(opened, buffer_size=2**20, pre_buffer=False)
        yield from _records(stored.iter_batches(ROWS_AT_ONCE), stored.schema_arrow)


def records(file: File) -> Iterator[Record]:
    with file.binary() as opened, _explaining(file):
        from pyarrow import ipc

        is_stream = opened.read(6) != b"ARROW1"
        opened.seek(0)
        reader = ipc.open_stream(opened) if is_stream else ipc.open_file(opened)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from _records(batches, reader.schema)


def rows(batches: Iterable[Any], schema: Any) -> Iterator[dict[str, Any]]:
    """Each as it was before Arrow stored it. `datasets` stores a class as its number."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    restorers = {field.name: _restorer(field.type) for field in schema}
    for column, feature in features.items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            restorers[column] = dict(enumerate(feature["names"])).get
    for batch in batches:
        for start in range(0, len(batch), ROWS_AT_ONCE):
            for row in batch.slice(start, ROWS_AT_ONCE).to_pylist():
                yield {k: None if v is None else restorers[k](v) for k, v in row.items()}


def _restorer(kind: Any) -> Callable[[Any], Any]:
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if types.is_struct(kind):  # It has the keys of every row, with nulls for those of the others.
        inner = {field.name: _restorer(field.type) for field in kind}
        return lambda struct: {k: inner[k](v) for k, v in struct.items() if v is not None}
    if types.is_list(kind) or types.is_large_list(kind):
        each = _restorer(kind.value_type)
        return lambda items: [None if item is None else each(item) for item in items]
    if types.is_float32(kind):  # Widened, 0.1 would be 0.10000000149011612.
        return lambda number: float(str(np.float32(number)))
    return lambda value: value


def _records(batches: Iterable[Any], schema: Any) -> Iterator[Record]:
    return (Record(f"row {n}", row) for n, row in enumerate(rows(batches, schema), 1))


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
