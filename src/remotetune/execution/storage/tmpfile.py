"""A file that goes with this process, unless it is given a name. That saves copying it."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import IO


def create(folder: Path) -> IO[bytes]:
    # tempfile forbids Linux to name its files later.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600), "w+b")
    return tempfile.TemporaryFile(dir=folder)


def name(file: IO[bytes], path: str) -> bool:
    """Whether the system could."""
    try:
        file.flush()
        # With a folder's descriptor Python calls linkat, which alone follows the link.
        os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:
        return False
    return True
