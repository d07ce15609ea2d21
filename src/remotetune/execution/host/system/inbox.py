"""`receive`: how a function gets the messages that its caller sends while it runs."""

import os
import time
from pathlib import Path

from remotetune.env_vars import JOB_INBOX
from remotetune.errors import RemoteTuneError
from remotetune.execution.jobs import messages
from remotetune.full_disk import retry_if_disk_full

_POLL_SECONDS = 0.02


def receive(timeout: float) -> str | None:
    """The next message, or None after `timeout` seconds. For one reader at a time, on rank 0."""
    if not (folder := os.environ.get(JOB_INBOX)):
        raise RemoteTuneError("Only rank 0 of a job receives messages.\n  Call receive there.")
    inbox, deadline = messages.Inbox(Path(folder)), time.monotonic() + timeout
    position = inbox.position()
    while not (line := inbox.line_at(position)):
        if (left := deadline - time.monotonic()) <= 0:
            return None
        time.sleep(min(left, _POLL_SECONDS))
    retry_if_disk_full(lambda: inbox.advance(position + len(line)))
    return messages.decode(line)
