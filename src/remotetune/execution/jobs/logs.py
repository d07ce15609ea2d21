"""A job's log: one JSON line for each piece of output, in the order that it was written."""

import dataclasses
import json
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Literal

from remotetune.display.base import Display
from remotetune.display.status import MARK, Status, unmarked
from remotetune.display.text import as_text

# A verdict says why the job failed. A waiting caller is not shown it, since it gets the exception.
Stream = Literal["stdout", "stderr", "verdict"]

# A marked line, or at the end of the text the start of one. Its JSON holds no second mark, so a
# line that its writer's death has torn ends where the next attempt's first begins.
_STARTS = "|".join(re.escape(MARK[:length]) for length in range(1, len(MARK)))
_MARKED_LINE = re.compile(rf"({re.escape(MARK)}[^\n{MARK[0]}]*\n?|(?:{_STARTS})\Z)")


@dataclass(frozen=True)
class Piece:
    """Some output. `rank` is None for what the supervisor itself says."""

    rank: int | None
    stream: Stream
    text: str

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode() + b"\n"


def notice(message: str, stream: Stream = "stderr") -> bytes:
    """A line of the log from remotetune itself."""
    return Piece(None, stream, f"remotetune: {message}\n").encode()


@dataclass(frozen=True)
class _Marked:
    """The content of a marked line of the output."""

    rank: int | None
    what: Status | str


class LogReader:
    """Reads a growing log, each piece once."""

    def __init__(self, open_log: Callable[[], IO[bytes]], hosts: int, label: str = "") -> None:
        self._open = open_log
        self._hosts = hosts
        self._label = label
        self._offset = 0
        self._unfinished: dict[tuple[int | None, Stream], str] = {}
        # By rank, the start of what may be a marked line.
        self._held: dict[int | None, str] = {}

    def lines(self, *, final: bool) -> Iterator[tuple[Stream, str]]:
        """The lines completed since the last call; if `final`, unfinished ones too."""
        return (line for line in self.entries(final=final) if not isinstance(line, Status))

    def entries(self, *, final: bool) -> Iterator[tuple[Stream, str] | Status]:
        """The lines, and among them the statuses of a run."""
        for entry in self._in_whole_lines(final):
            if isinstance(entry, Piece):
                yield entry.stream, entry.text
                continue
            if isinstance(entry.what, Status):
                yield entry.what
            text = entry.what.line if isinstance(entry.what, Status) else entry.what
            for line in as_text(text).splitlines():
                yield "stderr", self._line(entry.rank, line)

    def echo(self, display: Display, *, final: bool) -> None:
        """Show what is new."""
        # With one writer, pieces pass as they are, so that its progress bars redraw in place.
        is_alone = self._hosts == 1 and not self._label
        for entry in self._unmarked(final) if is_alone else self._in_whole_lines(final):
            if isinstance(entry, Piece):
                if entry.stream != "verdict":
                    file = sys.stdout if entry.stream == "stdout" else sys.stderr
                    display.write(entry.text + "\n" * (not is_alone), file)
            elif isinstance(entry.what, Status):
                display.show(entry.what, self._label)
            else:
                display.say(self._prefix(entry.rank) + entry.what)
        display.refresh()

    def _in_whole_lines(self, final: bool) -> Iterator[Piece | _Marked]:
        for piece in self._unmarked(final):
            if isinstance(piece, _Marked):
                yield piece
                continue
            source = (piece.rank, piece.stream)
            *whole, rest = (self._unfinished.pop(source, "") + piece.text).split("\n")
            yield from (Piece(*source, self._line(piece.rank, line)) for line in whole)
            if rest:
                self._unfinished[source] = rest[rest.rstrip("\r").rfind("\r") + 1 :]
        while final and self._unfinished:
            (rank, stream), rest = self._unfinished.popitem()
            yield Piece(rank, stream, self._line(rank, rest))

    def _line(self, rank: int | None, text: str) -> str:
        # Of a line that a progress bar redrew, keep the last drawing.
        return self._prefix(rank) + text.rstrip("\r").rpartition("\r")[2]

    def _prefix(self, rank: int | None) -> str:
        return self._label + (f"[rank {rank}] " if self._hosts > 1 and rank is not None else "")

    def _unmarked(self, final: bool) -> Iterator[Piece | _Marked]:
        """A pipe may cut a marked line anywhere, its mark included."""
        for piece in self._pieces():
            if piece.stream != "stderr":
                yield piece
                continue
            text = self._held.pop(piece.rank, "") + piece.text
            for index, part in enumerate(_MARKED_LINE.split(text)):
                if index % 2 == 0:
                    yield from [Piece(piece.rank, "stderr", part)] * bool(part)
                elif not part.endswith("\n"):
                    self._held[piece.rank] = part * text.endswith(part)
                elif (content := unmarked(part)) is not None:
                    yield _Marked(piece.rank, content)
        while final and self._held:
            rank, text = self._held.popitem()
            if not text.startswith(MARK):
                yield Piece(rank, "stderr", text)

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
