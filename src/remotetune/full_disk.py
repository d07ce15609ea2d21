"""Waits for room on a full disk, which another program has often filled for only a moment."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from remotetune.errors import FULL_DISK

T = TypeVar("T")

WAIT_SECONDS = 120
_PAUSE_SECONDS = 0.25


def is_full(error: BaseException) -> bool:
    """By the system's words, since safetensors and tokenizers have errors of their own."""
    return any(os.strerror(code) in str(error) for code in FULL_DISK)


def retry_if_disk_full(write: Callable[[], T], say: Callable[[str], object] = str) -> T:
    """`write` has to be safe to repeat. Its last error is raised if no room comes."""
    deadline = None
    while True:
        try:
            return write()
        except Exception as error:
            if not is_full(error) or (deadline and time.monotonic() > deadline):
                raise
        if not deadline:
            deadline = time.monotonic() + WAIT_SECONDS
            say(f"Warning: the disk is full. Waiting up to {WAIT_SECONDS:g} s for room.")
        time.sleep(_PAUSE_SECONDS)
