"""A row for each run, redrawn in place below whatever else is printed."""

import sys
from typing import TextIO

from tqdm import tqdm

from remotetune.display.base import Display
from remotetune.display.status import FINISHED, Status

_BAR = 20
_SHORTEST_BAR = 5
# What a long label leaves for the phase, the bar, the step and the loss.
_AFTER_LABEL = 40
# A terminal echoes Ctrl-C as two characters, which must not wrap the row.
_MARGIN = 2


class TerminalDisplay(Display):
    def __init__(self) -> None:
        self._rows: dict[str, tuple[tqdm, Status]] = {}
        self._unfinished: dict[TextIO, str] = {}

    def show(self, status: Status, label: str = "") -> None:
        if label in self._rows:
            row = self._rows[label][0]
        else:
            row = tqdm(file=sys.stderr, bar_format="{desc}", leave=False, dynamic_ncols=True)
        self._rows[label] = row, status
        _update(row, status, label)
        row.refresh()
        if status.phase == FINISHED:
            self.end(label)

    def write(self, text: str, file: TextIO) -> None:
        text = self._unfinished.pop(file, "") + text
        if self._rows:  # The next drawing would wipe out an unfinished line.
            whole, end, self._unfinished[file] = text.rpartition("\n")
            text = whole + end
        if text:
            with tqdm.external_write_mode(file):  # The rows may be another display's.
                super().write(text, file)

    def end(self, label: str = "") -> None:
        if label in self._rows:
            row, status = self._rows.pop(label)
            _update(row, status.ended(), label)
            last = str(row)
            row.close()
            super().write("\r", sys.stderr)  # Closing a lower row leaves the cursor in mid-line.
            for file in list(self._unfinished):
                self.write("", file)
            if status.steps:
                self.say(last)


def _update(row: tqdm, status: Status, label: str) -> None:
    """Drops whole figures, since tqdm would cut a long row in the middle of a number."""
    columns = (max(0, row.format_dict["ncols"] or 0) or 80) - _MARGIN
    if len(label) > 2 * (half := max(5, (columns - _AFTER_LABEL) // 2)):
        label = f"{label[: half - 1]}..{label[1 - half :]}"
    row.desc, row.n, row.total = f"{label}{status.phase}"[:columns], status.step, status.steps
    parts, room = [f"{status.step}/{status.steps}", *status.figures], columns - len(row.desc) - 4
    while len(end := "  ".join(parts)) + _SHORTEST_BAR > room and len(parts) > 1:
        parts.pop()
    length = max(1, min(_BAR, room - len(end)))
    row.bar_format = f"{{desc}} |{{bar:{length}}}| {end}" if status.steps else "{desc}"
