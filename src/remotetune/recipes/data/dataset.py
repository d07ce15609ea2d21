"""A dataset's rows on disk, read as they are needed. This is also what a job is sent."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
import numpy.typing as npt

from remotetune.recipes.data import cache, row_hashes
from remotetune.recipes.data.schemas.cell_values import encoded
from remotetune.recipes.data.schemas.row_schemas import Row

Numbers = npt.NDArray[np.int64]

_ROWS, _ENDS, _HASHES, _FACTS = "rows.jsonl", "ends.bin", "hashes.bin", "facts.json"
_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


@dataclass(frozen=True)
class Facts:
    name: str = ""
    # Of the files as they were given.
    digest: str = ""
    # Of the files with all that decides their rows.
    key: str = ""
    columns: dict[str, str] = dataclasses.field(default_factory=dict)
    unused_columns: Sequence[str] = ()
    # The task that those suggest, where the rows were read for sft.
    likelier_task: str | None = None
    skipped: int = 0
    notes: Sequence[str] = ()
    # What every row has, if all have the same: its system prompt and its template's arguments.
    system: str | None = None
    template_kwargs: dict[str, Any] | None = None
    # Of a mix: each source's name, and how many rows it has.
    sources: Sequence[tuple[str, int]] = ()


class RowDataset(Sequence[Row]):
    """The rows in `folder` that have these `numbers`, by default all. With no folder, none."""

    def __init__(self, folder: Path | None = None, numbers: Numbers | None = None) -> None:
        self.folder = folder
        self.facts = Facts(**json.loads((folder / _FACTS).read_bytes())) if folder else Facts()
        self._ends = cache.mapped(folder / _ENDS, np.int64) if folder else np.zeros(1, np.int64)
        self.numbers = np.arange(len(self._ends) - 1) if numbers is None else numbers

    def subset(self, indices: Numbers | slice) -> Self:
        return type(self)(self.folder, self.numbers[indices])

    @property
    def whole(self) -> Self:
        return type(self)(self.folder)

    def hashes(self) -> Numbers:
        """Of every row in the folder: a line with those of the prompts, and one of whole rows."""
        assert self.folder
        return cache.mapped(self.folder / _HASHES, np.int64).reshape(-1, 2).T

    def chunk_sizes(self, size: int) -> list[int]:
        """Cuts the rows into chunks of about this many bytes, and gives each one's rows."""
        ends = np.cumsum(np.diff(self._ends)[self.numbers])
        return list(np.unique(ends // size, return_counts=True)[1].tolist())

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Row | Self:
        return self.subset(index) if isinstance(index, slice) else next(self._rows([index]))

    def __iter__(self) -> Iterator[Row]:
        return self._rows(range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.numbers)

    def _rows(self, indices: Iterable[int]) -> Iterator[Row]:
        if not self.folder:
            return
        # Read and not mapped, so that a pass over every row leaves none of them in memory.
        with (self.folder / _ROWS).open("rb", buffering=0) as file:
            for index in indices:
                number = self.numbers[index]
                start, end = self._ends[number : number + 2].tolist()
                yield _row(json.loads(os.pread(file.fileno(), end - start, start)))


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rows, self._ends = ((folder / name).open("wb") for name in (_ROWS, _ENDS))
        self._hashes = (folder / _HASHES).open("wb")
        self._size = self.count = 0
        self._shared: dict[str, Any] = {}
        self._ends.write(np.int64(0).tobytes())

    def add(self, row: Row) -> None:
        self._size += self._rows.write(encoded(_as_json(_fields(row))) + b"\n")
        self._ends.write(np.int64(self._size).tobytes())
        self._hashes.write(row_hashes.hashes(row))
        has_system = row.messages and row.messages[0]["role"] == "system"
        own = {
            "system": row.messages[0]["content"] if has_system else None,
            "template_kwargs": row.template_kwargs,
        }
        self._shared = {k: v for k, v in own.items() if not self.count or self._shared.get(k) == v}
        self.count += 1

    def describe(self, facts: Facts) -> None:
        (self._folder / _FACTS).write_text(json.dumps(dataclasses.asdict(facts) | self._shared))

    def close(self) -> None:
        with self._rows, self._ends, self._hashes:
            pass


def _fields(row: Row) -> dict[str, Any]:
    fields = {name: value for name, value in vars(row).items() if value}
    return fields | {"rejected": _fields(row.rejected)} if row.rejected else fields


def _row(fields: dict[str, Any]) -> Row:
    for name in ("messages", "answers", "starts", "stops", "breaks"):
        fields[name] = tuple(fields.get(name, ()))
    if "rejected" in fields:
        fields["rejected"] = _row(fields["rejected"])
    return Row(**fields)
