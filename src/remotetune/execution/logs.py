"""A job's log: one JSON line for each piece of output, in the order that it was written."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Literal

# A verdict says why the job failed. A waiting caller is not shown it, since it gets the exception.
Stream = Literal["stdout", "stderr", "verdict"]


@dataclass(frozen=True)
class Piece:
    """Some output. `rank` is None for what the supervisor itself says."""

    rank: int | None
    stream: Stream
    text: str

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode() + b"\n"


def notice(message: str, stream: Stream = "stderr") -> bytes:
    """A line of the log in remotetune's own voice."""
    return Piece(None, stream, f"remotetune: {message}\n").encode()


class LogReader:
    """Reads a growing log, each piece once."""

    def __init__(self, open_log: Callable[[], IO[bytes]], hosts: int, label: str = "") -> None:
        self._open = open_log
        self._hosts = hosts
        self._label = label
        self._offset = 0
        self._unfinished: dict[tuple[int | None, Stream], str] = {}

    def lines(self, *, final: bool) -> Iterator[tuple[Stream, str]]:
        """The lines completed since the last call; if `final`, unfinished ones too."""
        for piece in self._pieces():
            source = (piece.rank, piece.stream)
            *whole, rest = (self._unfinished.pop(source, "") + piece.text).split("\n")
            yield from ((piece.stream, self._line(piece.rank, line)) for line in whole)
            if rest:
                self._unfinished[source] = rest[rest.rstrip("\r").rfind("\r") + 1 :]
        while final and self._unfinished:
            (rank, stream), rest = self._unfinished.popitem()
            yield stream, self._line(rank, rest)

    def echo(self, *, final: bool) -> None:
        """Write what is new to this process's own streams."""
        if self._hosts == 1 and not self._label:
            # With one writer, pieces pass as they are, so that progress bars redraw in place.
            output = ((piece.stream, piece.text) for piece in self._pieces())
        else:
            output = ((stream, f"{line}\n") for stream, line in self.lines(final=final))
        for stream, text in output:
            if stream == "verdict":
                continue
            file = sys.stdout if stream == "stdout" else sys.stderr
            encoding = getattr(file, "encoding", None) or "utf-8"
            print(text.encode(encoding, "replace").decode(encoding), end="", file=file, flush=True)

    def _line(self, rank: int | None, text: str) -> str:
        ranked = f"[rank {rank}] " if self._hosts > 1 and rank is not None else ""
        # Of a line that a progress bar redrew, keep the last drawing.
        return self._label + ranked + text.rstrip("\r").rpartition("\r")[2]

    def _pieces(self) -> Iterator[Piece]:
        with self._open() as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                try:
                    fields = json.loads(line)
                except ValueError:  # Its writer was lost, or the disk full, in mid-line.
                    continue
                yield Piece(**fields)
