"""A job's inbox: the messages that were sent to it, a line each, and how far it has read them."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from remotetune.execution.jobs import protocol
from remotetune.execution.storage import atomic, locks


@dataclass(frozen=True)
class _Line(protocol.Message):
    # Tells a request that was repeated from the same text sent twice.
    id: str
    text: str


def encode(text: str) -> bytes:
    return _Line(os.urandom(8).hex(), text).to_json() + b"\n"


def decode(line: bytes) -> str:
    return _Line.from_json(line).text


class Inbox:
    """It is one file, made with the job, since NFS remembers for a minute that a name is missing.

    Every copy holds the same lines in the same order, so an offset means the same in each.
    """

    def __init__(self, folder: Path) -> None:
        self._lines = folder / protocol.INBOX
        self._position = folder / protocol.INBOX_POSITION

    def append(self, line: bytes) -> None:
        """Add a line, unless it is there."""
        with locks.holding(self._lines) as file:
            held = self._lines.read_bytes()
            if line not in held:
                # An earlier write may have broken off, as on a full disk.
                file.truncate(held.rfind(b"\n") + 1)
                file.write(line)

    def line_at(self, offset: int) -> bytes:
        """Nothing until the line is whole."""
        # NFS asks its server for a file's size when it is opened, and `stat` would not.
        with contextlib.suppress(FileNotFoundError), self._lines.open("rb") as file:
            file.seek(offset)
            line = file.readline()
            # On NFS, a part that has yet to arrive reads as zeros.
            if line.endswith(b"\n") and b"\0" not in line:
                return line
        return b""

    def position(self) -> int:
        """Where the first line starts that the job has not received."""
        try:
            return int(self._position.read_bytes())
        except FileNotFoundError:
            return 0

    def advance(self, position: int) -> None:
        if position > self.position():
            with atomic.replacing(self._position) as file:
                file.write(b"%d" % position)
