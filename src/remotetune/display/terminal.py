"""A row for each run, redrawn in place below whatever else is printed."""

import os
import sys
from collections import defaultdict
from typing import TYPE_CHECKING, TextIO

from remotetune.display.base import Display
from remotetune.display.status import FINISHED, Status

if TYPE_CHECKING:
    from tqdm import tqdm

_BAR = 20
_SHORTEST_BAR = 5
# What a long label leaves for the phase, the bar, the step and the loss.
_AFTER_LABEL = 40
# A terminal echoes Ctrl-C as two characters, which must not wrap the row.
_MARGIN = 3


class TerminalDisplay(Display):
    def __init__(self) -> None:
        self._rows: dict[str, tuple[tqdm, Status]] = {}
        self._unfinished: dict[TextIO, str] = defaultdict(str)

    def show(self, status: Status, label: str = "") -> None:
        from tqdm import tqdm  # Most jobs send no status, and are over before this is imported.

        if label in self._rows:
            row = self._rows[label][0]
        else:
            row = tqdm(file=sys.stderr, bar_format="{desc}", leave=False, dynamic_ncols=True)
        self._rows[label] = row, status
        row.set_description_str(_row(status, label))
        if status.phase == FINISHED:
            self.end(label)

    def write(self, text: str, file: TextIO) -> None:
        text = self._unfinished.pop(file, "") + text
        if self._rows:  # The next drawing would wipe out an unfinished line.
            whole, end, self._unfinished[file] = text.rpartition("\n")
            text = whole + end
        if text and (module := sys.modules.get("tqdm")):
            with module.tqdm.external_write_mode(file):  # The rows may be another board's.
                super().write(text, file)
        elif text:
            super().write(text, file)

    def end(self, label: str = "") -> None:
        if label in self._rows:
            row, status = self._rows.pop(label)
            row.close()
            super().write("\r", sys.stderr)  # Closing a lower row leaves the cursor in mid-line.
            for file in list(self._unfinished):
                self.write("", file)
            if status.steps:
                self.say(_row(status.ended(), label))


def _row(status: Status, label: str) -> str:
    try:
        columns = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - _MARGIN
    except (OSError, ValueError):
        columns = 80 - _MARGIN
    if len(label) > 2 * (half := max(5, (columns - _AFTER_LABEL) // 2)):
        label = f"{label[: half - 1]}..{label[1 - half :]}"
    start = f"{label}{status.phase}"
    if not status.steps:
        return start[:columns]
    parts = [f"{status.step}/{status.steps}", *status.figures]
    room = columns - len(start) - 4
    while len(parts) > 1 and len("  ".join(parts)) + _SHORTEST_BAR > room:
        parts.pop()
    end = "  ".join(parts)
    length = max(0, min(_BAR, room - len(end)))
    done = length * status.step // status.steps
    full = "█" if (sys.stderr.encoding or "").lower().startswith("utf") else "#"
    return f"{start} |{full * done}{' ' * (length - done)}| {end}"[:columns]
