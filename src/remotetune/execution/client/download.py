"""Brings a job's output folder to this machine, whole, and replaces nothing unasked.

Files are first copied to a hidden folder, where an interrupted download resumes. They are moved
into place only when all have arrived.
"""

import contextlib
import errno
import functools
import io
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Literal

from remotetune import pending_job
from remotetune.errors import OutputError
from remotetune.execution.jobs import records
from remotetune.execution.jobs.records import Record
from remotetune.execution.storage import digests
from remotetune.execution.storage.file_service import Entry
from remotetune.execution.targets.base import Target
from remotetune.execution.transport.transfer import CHUNK_BYTES

# What to do where the folder has another file of the same name.
Clash = Literal["refuse", "replace", "keep"]


def download(
    target: Target, record: Record, folder: Path, *, clash: Clash, has_ended: bool
) -> None:
    remedy = (
        f"  The job's output is kept: `remotetune download {record.id} FOLDER` copies it elsewhere."
    )
    with records.held(record.id):  # Two callers may wait for one job.
        pending = pending_job.read(folder)
        pending = pending if pending.get("id") == record.id else {}
        listed = files = target.outputs(record.location)
        if record.deliver_to:  # A tuning run's hidden files are its lock, and partial files.
            files = {name: entry for name, entry in listed.items() if "/." not in f"/{name}"}
        if pending.get("keeps") and clash == "refuse":
            clash = "keep"
        if clash == "keep":
            files = {name: entry for name, entry in files.items() if not (folder / name).exists()}
        copied = _matching_sizes(target, files, folder)
        # A copy that is only the start of its source, like a log fetched earlier, may be replaced.
        clashes = [name for name in files if (folder / name).exists() and name not in copied]
        clashes = [x for x in clashes if x.partition("/")[0] not in pending.get("replaces", ())]
        if clashes and clash == "refuse":
            raise OutputError(
                f"{folder} already holds a different {', '.join(clashes[:3])}.\n{remedy}\n"
                f"  `remotetune download {record.id} FOLDER --overwrite`, or "
                "download(overwrite=True), replaces files."
            )
        wanted = {name: entry for name, entry in files.items() if copied.get(name) != entry.size}
        incoming = incoming_folder(folder, record.id)
        try:
            _fetch(target, wanted, incoming)
            _move_in(wanted, incoming, folder)
            if pending and has_ended:
                (folder / pending_job.NAME).unlink(missing_ok=True)
        except OSError as error:
            raise OutputError(
                f"Cannot copy the output to {folder}: {error}\n"
                f"  The same call goes on where this one stopped.\n{remedy}"
            ) from None
    target.mark_downloaded(record.location, listed)


def incoming_folder(folder: Path, job_id: str) -> Path:
    return folder / f".incoming-{job_id}"


def _fetch(target: Target, files: Mapping[str, Entry], incoming: Path) -> None:
    incoming.mkdir(parents=True, exist_ok=True)
    copied = _matching_sizes(target, files, incoming)
    for path in digests.entries(incoming):
        if path.relative_to(incoming).as_posix() not in copied:
            path.unlink()
    missing = {name: entry for name, entry in files.items() if copied.get(name) != entry.size}
    for name, source in _open_all(target, missing):
        (incoming / name).parent.mkdir(parents=True, exist_ok=True)
        # Nobody else may read it until it has its own mode.
        opener = functools.partial(os.open, mode=0o600) if files[name].mode else None
        with source, open(incoming / name, "ab", opener=opener) as copy:
            source.seek(copy.tell())
            shutil.copyfileobj(source, copy)
    for name, entry in files.items():
        if entry.mode:
            with contextlib.suppress(OSError):  # Not every file system has modes.
                (incoming / name).chmod(entry.mode)


def _move_in(files: Mapping[str, Entry], incoming: Path, folder: Path) -> None:
    """A new folder moves as one. Top-level files come last, since one may mark all as complete."""
    for name in sorted(files, key=lambda name: "/" not in name):
        if (incoming / name).exists():
            new = (each for each in Path(name).parents[-2::-1] if not (folder / each).exists())
            top = next(new, name)
            _move(incoming / top, folder / top)
    shutil.rmtree(incoming)


def _move(source: Path, place: Path) -> None:
    try:
        source.replace(place)
        return
    except OSError as error:  # A folder on the way may be a link to another disk.
        if error.errno != errno.EXDEV:
            raise
    beside = place.with_name(".moving-in")
    shutil.rmtree(beside, ignore_errors=True)
    beside.unlink(missing_ok=True)
    shutil.move(source, beside)
    beside.replace(place)


def _matching_sizes(target: Target, files: Mapping[str, Entry], folder: Path) -> dict[str, int]:
    """The sizes of the copies in `folder` that are their source, or the start of it."""
    sizes = {name: (folder / name).stat().st_size for name in files if (folder / name).is_file()}
    sizes = {name: size for name, size in sizes.items() if size <= files[name].size}
    theirs = target.checksums({files[name].path: size for name, size in sizes.items()})
    return {
        name: size
        for name, size in sizes.items()
        if theirs[files[name].path] == digests.checksum(folder / name)
    }


def _open_all(target: Target, files: Mapping[str, Entry]) -> Iterator[tuple[str, IO[bytes]]]:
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
            contents = target.read_whole([files[name].path for name in names])
            yield from zip(names, map(io.BytesIO, contents), strict=True)
