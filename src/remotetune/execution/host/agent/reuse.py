"""Finds files that a caller is about to send among the outputs that were downloaded from here."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from remotetune.execution.jobs import outputs, protocol
from remotetune.execution.storage import digests
from remotetune.execution.storage.file_service import FileService


@dataclass(frozen=True)
class Candidate:
    path: str
    size: int
    sample: str


def candidates(home: Path, sizes: Collection[int]) -> list[Candidate]:
    """The files that have one of these sizes, the latest job's first. None is read whole."""
    disk, found = FileService(home), []
    for mark in sorted(home.glob(f"jobs/*/{protocol.DOWNLOADED}"), reverse=True):
        with contextlib.suppress(OSError, ValueError):  # It is being pruned, or is damaged.
            if outputs.marked_sizes(mark.read_bytes()).isdisjoint(sizes):
                continue
            for folder in mark.parent.glob(f"{protocol.OUTPUT}*/"):
                for entry in disk.listing(str(folder)).values():
                    if entry.size in sizes:
                        sample = digests.sample(Path(entry.path))
                        found.append(Candidate(entry.path, entry.size, sample))
    return found
