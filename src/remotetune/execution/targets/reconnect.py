"""Paces the tries at a target that has stopped answering. A laptop may be away for hours."""

import re
import time

from remotetune.display.choice import new_display
from remotetune.errors import DisconnectedError

# The first pause and the longest. Hosts lock out a user whose logins keep failing.
_SILENT_SECONDS = (2, 30)
_REFUSED_SECONDS = (60, 900)


def is_refusal(detail: str) -> bool:
    """Whether a host answered and turned us away, as it does when a ticket has expired."""
    return bool(re.search(r"Permission denied \(|Host key verification failed|HTTP 40[13]", detail))


class Outage:
    def __init__(self) -> None:
        self.next_try = 0.0
        self._pause = 0.0
        self._refused = False

    def failed(self, job_id: str, error: DisconnectedError) -> None:
        refused = is_refusal(str(error))
        if not self._pause or refused != self._refused:
            reason = " ".join(str(error).split())
            new_display().say(f"remotetune: {reason} Job {job_id} goes on. Reconnecting.")
        first, longest = _REFUSED_SECONDS if refused else _SILENT_SECONDS
        self._pause, self._refused = min(max(first, 2 * self._pause), longest), refused
        self.next_try = time.monotonic() + self._pause

    def ended(self) -> None:
        self._pause = 0
