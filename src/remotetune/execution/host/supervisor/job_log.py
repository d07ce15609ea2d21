"""Adds to a job's log. What a full disk does not take is left out, and the job goes on."""

import contextlib
import os
from pathlib import Path

from remotetune.execution.jobs import protocol
from remotetune.execution.jobs.logs import notice

_GAP = b"\n" + notice("some output is missing here, since the log could not be written.")


class JobLog:
    def __init__(self, folder: Path) -> None:
        self._file = (folder / protocol.LOG).open("ab", buffering=0)
        # The writer before may have left half a line.
        self._owed = b"\n" * bool(self._file.tell())

    def write(self, lines: bytes) -> None:
        if not lines:
            return
        lines, self._owed = self._owed + lines, _GAP
        with contextlib.suppress(OSError):
            while lines:
                lines = lines[os.write(self._file.fileno(), lines) :]
            self._owed = b""

    def close(self) -> None:
        with contextlib.suppress(OSError), self._file:
            self._file.write(self._owed * (self._owed == _GAP))
