"""Where runs report progress. The plain display prints lines, and the others redraw."""

import sys
from typing import TextIO

from remotetune.display.status import Status, marked
from remotetune.display.text import as_text


class Display:
    """`label` tells the jobs of one call apart."""

    def show(self, status: Status, label: str = "") -> None:
        if status.line:
            self.say(label + status.line)

    def say(self, text: str) -> None:
        """A message of remotetune's own, which may quote data."""
        self.write(f"{as_text(text)}\n", sys.stderr)

    def write(self, text: str, file: TextIO) -> None:
        """A job's own output, as it is."""
        encoding = getattr(file, "encoding", None) or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), end="", file=file, flush=True)

    def refresh(self) -> None:
        """Draw what has been put off."""

    def end(self, label: str = "") -> None:
        """That run has ended, in whatever way."""


class JobLogDisplay(Display):
    """Leaves the drawing to the job's caller."""

    def show(self, status: Status, label: str = "") -> None:
        if label:  # The caller has one row for this job, and these are the job's own jobs.
            super().show(status, label)
        else:
            self.write(marked(status), sys.stderr)

    def say(self, text: str) -> None:
        self.write(marked(text), sys.stderr)
