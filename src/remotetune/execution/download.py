"""Brings a job's output folder to this machine, and replaces nothing unasked."""

import io
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from remotetune.errors import OutputError
from remotetune.execution import content, writing
from remotetune.execution.host.disk import Entry
from remotetune.execution.records import Record
from remotetune.execution.targets.base import Target
from remotetune.execution.transfer import CHUNK_BYTES


def download(target: Target, record: Record, folder: Path, *, overwrite: bool) -> None:
    files = target.outputs(record.location)
    begun = _begun(target, files, folder)
    # A copy that is only the start of its source, like a log fetched earlier, may be replaced.
    clashes = [name for name in files if (folder / name).exists() and name not in begun]
    remedy = (
        f"  The job's output is kept: `remotetune download {record.id} FOLDER` copies it elsewhere."
    )
    if clashes and not overwrite:
        raise OutputError(
            f"{folder} already holds a different {', '.join(clashes[:3])}.\n{remedy}\n"
            "  To replace the files, pass overwrite=True or --overwrite."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        wanted = {name: entry for name, entry in files.items() if begun.get(name) != entry.size}
        for name, source in _opened(target, wanted):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with source, writing.replacing(folder / name) as copy:
                shutil.copyfileobj(source, copy)
    except OSError as error:
        raise OutputError(f"Cannot copy the output to {folder}: {error}\n{remedy}") from None
    target.mark_downloaded(record.location, files)


def _begun(target: Target, files: Mapping[str, Entry], folder: Path) -> dict[str, int]:
    """The sizes of the copies in `folder` that are their source, or the start of it."""
    sizes = {name: (folder / name).stat().st_size for name in files if (folder / name).is_file()}
    sizes = {name: size for name, size in sizes.items() if size <= files[name].size}
    theirs = target.checksums({files[name].path: size for name, size in sizes.items()})
    return {
        name: size
        for name, size in sizes.items()
        if theirs[files[name].path] == content.checksum(folder / name)
    }


def _opened(target: Target, files: Mapping[str, Entry]) -> Iterator[tuple[str, IO[bytes]]]:
    """In their order. Small files come together, since each request costs a round trip."""
    batches: list[list[str]] = []
    room = 0
    for name, entry in files.items():
        if entry.size >= room:
            batches.append([])
            room = CHUNK_BYTES
        batches[-1].append(name)
        room -= entry.size
    for names in batches:
        if len(names) == 1:
            yield names[0], target.open(files[names[0]].path)
        else:
            held = target.read_whole([files[name].path for name in names])
            yield from zip(names, map(io.BytesIO, held), strict=True)
