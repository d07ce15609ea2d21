"""A job's output as one folder, and whether the user has fetched it."""

import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path

from remotetune.execution.jobs import protocol
from remotetune.execution.storage import atomic, digests
from remotetune.execution.storage.file_service import Entry, FileService

# Represents a value among the names of the files that nobody has fetched.
VALUE = "its value"
# A script's value, and that of many a function, is None.
NONE = pickle.dumps(None, 5)


def merged(folder: Path) -> dict[str, Entry]:
    """Hosts that share no disk each have an output. A name that two use goes under rank-N/."""
    disk = FileService(folder.parents[1])
    files = disk.listing(str(folder / protocol.OUTPUT))
    for rank in sorted(filter(None, map(_rank_of, folder.glob(f"{protocol.OUTPUT}-*")))):
        folders = {parent.as_posix() for name in files for parent in Path(name).parents}
        for name, entry in disk.listing(str(folder / f"{protocol.OUTPUT}-{rank}")).items():
            if name in files and _same(files[name], entry):
                continue
            blocked = name in folders or any(str(part) in files for part in Path(name).parents)
            files[f"rank-{rank}/{name}" if name in files or blocked else name] = entry
    return dict(sorted(files.items(), key=lambda pair: pair[1].modified))


def mark_downloaded(folder: Path, files: Mapping[str, Entry]) -> None:
    with atomic.replacing(folder / protocol.DOWNLOADED) as file:
        file.write(marks(files))


def marks(files: Mapping[str, Entry]) -> bytes:
    return json.dumps({name: _version(entry) for name, entry in files.items()}).encode()


def marked_sizes(stored_marks: bytes) -> set[int]:
    return {size for size, _ in json.loads(stored_marks).values()}


def unmarked(files: Mapping[str, Entry], stored_marks: bytes | None) -> list[str]:
    fetched = json.loads(stored_marks or "{}")
    return [name for name, entry in files.items() if fetched.get(name) != _version(entry)]


def never_downloaded(folder: Path) -> list[str]:
    """What would be lost with the folder. A file goes by its path if it is not in the output."""
    mark = folder / protocol.DOWNLOADED
    names = unmarked(merged(folder), mark.read_bytes() if mark.exists() else None)
    found = (path for top in misplaced(folder) for path in (top, *digests.entries(top)))
    # What a link leads to would not go with the folder.
    left = (path for path in found if path.is_file() and not path.is_symlink())
    return [*[VALUE] * _has_unfetched_value(folder), *names, *map(str, left)]


def misplaced(folder: Path, attempts: str = "attempt-*") -> list[Path]:
    """What a job left outside its output.

    That is in a working folder, beside one by way of `..`, or at such as f"{output_dir}-merged".
    """
    ours = r"report-\d+\.json|result-\d+\.pkl|data-\d+-.*|\.re(port|sult)-.*"
    within = (path for path in folder.glob(f"{attempts}/*") if not re.fullmatch(ours, path.name))
    beside = (path for path in folder.glob(f"{protocol.OUTPUT}?*") if not _rank_of(path))
    return sorted([*within, *beside])


def _has_unfetched_value(folder: Path) -> bool:
    if (folder / protocol.FETCHED).exists() or not (folder / protocol.VALUE).exists():
        return False
    with (folder / protocol.VALUE).open("rb") as file:
        return file.read(len(NONE)) != NONE


def _rank_of(path: Path) -> int | None:
    """The rank whose own output folder this is, if it is one."""
    named = re.fullmatch(rf"{protocol.OUTPUT}-([1-9]\d*)", path.name)
    return int(named[1]) if named and path.is_dir() else None


def _version(entry: Entry) -> list[int]:
    return [entry.size, entry.modified]


def _same(one: Entry, other: Entry) -> bool:
    checksums = (digests.checksum(Path(entry.path)) for entry in (one, other))
    return one.size == other.size and len(set(checksums)) == 1
