"""The file that `sample` writes, and the journal from which an interrupted call goes on."""

import contextlib
import csv
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TextIO

from remotetune import urls
from remotetune.errors import OutputError

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (".jsonl", ".json", *_SEPARATORS)
_ANSWER = "completion"


@dataclass(frozen=True)
class AnswerFile:
    path: Path

    @classmethod
    def checked(cls, output: str | os.PathLike[str], *, overwrite: bool) -> Self:
        name = urls.without_file_scheme(os.fspath(output))
        path = Path(os.path.expanduser(name)).absolute()
        if "://" in name or path.suffix.lower() not in _SUFFIXES or path.is_dir():
            raise OutputError(
                f"Answers cannot be written to {urls.redacted(name)}.\n"
                f"  Name a file here that ends in one of: {', '.join(_SUFFIXES)}"
            )
        if path.exists() and not overwrite:
            raise OutputError(
                f"{path} exists.\n"
                "  Choose another output, or replace it with overwrite=True or --overwrite."
            )
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            (made := cls(path))._partial.touch()
            made._partial.unlink()
        return made

    def write(self, records: Sequence[dict[str, Any]], answers: Sequence[object]) -> None:
        """A record's own `completion` stays, as its `reference`."""
        taken = {name for record in records for name in record}
        names = ("reference", *(f"reference_{n}" for n in range(2, len(taken) + 2)))
        moved = {_ANSWER: next(name for name in names if name not in taken)}
        rows = [
            {moved.get(name, name): cell for name, cell in record.items()} | {_ANSWER: answer}
            for record, answer in zip(records, answers, strict=True)
        ]
        with _writing(self.path):
            with self._partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
                _write(rows, self.path.suffix.lower(), file)
            self._partial.replace(self.path)

    @property
    def _partial(self) -> Path:
        return self.path.with_name(f".{self.path.name}.partial")


@dataclass(frozen=True)
class Journal:
    """A line for each batch, with its answers' tokens."""

    path: Path

    @classmethod
    def beside(cls, output: Path, call: object) -> Self:
        """`call` is all that decides the answers."""
        digest = hashlib.sha256(repr(call).encode()).hexdigest()[:16]
        return cls(output.with_name(f".{output.name}.{digest}.journal"))

    def read(self) -> list[list[int]]:
        """Drops a line that was cut off."""
        if not self.path.exists():
            return []
        with _writing(self.path), self.path.open("a+b") as file:
            file.seek(0)
            whole = b"".join(file.read().rpartition(b"\n")[:2])
            file.truncate(len(whole))
        return [ids for line in whole.splitlines() for ids in json.loads(line)]

    def add(self, batch: list[list[int]]) -> None:
        with _writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(batch) + "\n")

    def catch_up(self, answers: list[list[int]]) -> None:
        """Takes those that it lacks of another journal's answers for the same call."""
        if missing := answers[len(self.read()) :]:
            self.add(missing)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def _write(rows: Sequence[dict[str, Any]], suffix: str, file: TextIO) -> None:
    def as_json(value: object, indent: int | None = None) -> str:
        return json.dumps(value, ensure_ascii=False, indent=indent)

    if suffix == ".json":
        print(as_json(rows, 2), file=file)
    elif suffix == ".jsonl":
        file.writelines(f"{as_json(row)}\n" for row in rows)
    else:
        names = dict.fromkeys(name for row in rows for name in row)
        writer = csv.DictWriter(file, list(names), delimiter=_SEPARATORS[suffix])
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {k: as_json(x) if isinstance(x, list | dict) else x for k, x in row.items()}
            )


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write {path}: {error.strerror}.\n  Make room, or choose another output."
        ) from None
