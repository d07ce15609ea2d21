"""Makes our own files so that no reader sees half of one, and folders that no other user enters."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path` and rename."""
    # Threads and hosts may write one file at once, and its name may be as long as a name can be.
    partial = path.with_name(f".{path.name[:40]}.{os.urandom(4).hex()}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def private(folder: Path, *below: str) -> Path:
    """Make `folder`, and each of `below` within the one before, for this user alone."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return private(folder / below[0], *below[1:]) if below else folder
