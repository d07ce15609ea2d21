"""What every reader takes and gives, and the limits that they share."""

import bz2
import contextlib
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from remotetune.encoding import Encoding, detect
from remotetune.recipes.config.sections import DataConfig
from remotetune.recipes.data.limits import LONGEST_ROW

_COMPRESSIONS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip,
    b"\xfd7zXZ": lzma,
    **{b"BZh%d1AY" % level: bz2 for level in range(1, 10)},
}


class Record(NamedTuple):
    """`values` is what the file holds, unless `problem` says why it could not be read."""

    place: str
    values: object
    problem: str | None = None
    # By column, what is wrong with cells that spoil the row only if they are used.
    faults: dict[str, str] | None = None


@dataclass(frozen=True)
class File:
    path: Path
    # As messages show it.
    name: str
    settings: DataConfig
    # Takes what the user should know of how the file was read.
    note: Callable[[str], None]

    def binary(self) -> IO[bytes]:
        """Unpacked, if its first bytes say that it is compressed."""
        with self.path.open("rb") as file:
            start = file.read(8)
        library = next((m for sign, m in _COMPRESSIONS.items() if start.startswith(sign)), io)
        opened: IO[bytes] = library.open(self.path, "rb")
        return opened

    def encoding(self) -> str:
        with self.binary() as file:
            named = self.settings.encoding
            found = Encoding(named) if named else detect(file)
        if found.guessed_word:
            self.note(f"{found.caution(self.name)} If that is wrong, set data.encoding.")
        return found.name

    @contextlib.contextmanager
    def text(self, encoding: str) -> Iterator[IO[str]]:
        """A byte that does not decode is kept apart, and makes a bad row of the one that has it."""
        with io.TextIOWrapper(self.binary(), encoding, "surrogateescape", newline=None) as text:
            yield text


def lines(text: IO[str]) -> Iterator[str | None]:
    """None is for a line that is too long, which is never held whole."""
    while line := text.readline(LONGEST_ROW + 1):
        if len(line) <= LONGEST_ROW or line.endswith("\n"):
            # Files that were joined have a byte-order mark at each join. DOS ends one with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\x1a")
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(2**20)
