"""Brings a job's output folder to this machine, and replaces nothing unasked."""

import shutil
from pathlib import Path

from remotetune.errors import OutputError
from remotetune.execution import content, protocol
from remotetune.execution.host.disk import Entry
from remotetune.execution.records import Record
from remotetune.execution.targets.base import Target


def download(target: Target, record: Record, folder: Path, *, overwrite: bool) -> None:
    files = target.outputs(record.location)
    begun = {name: _begins(target, entry, folder / name) for name, entry in files.items()}
    # A copy that is only the start of its source, like a log fetched earlier, may be replaced.
    clashes = [name for name in files if (folder / name).exists() and not begun[name]]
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
        for name, entry in files.items():
            if not (begun[name] and (folder / name).stat().st_size == entry.size):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with target.open(entry.path) as source, protocol.replacing(folder / name) as copy:
                    shutil.copyfileobj(source, copy)
    except OSError as error:
        raise OutputError(f"Cannot copy the output to {folder}: {error}\n{remedy}") from None
    target.mark_downloaded(record.location, files)


def _begins(target: Target, source: Entry, copy: Path) -> bool:
    if not copy.is_file() or (size := copy.stat().st_size) > source.size:
        return False
    return target.checksum(source.path, size) == content.checksum(copy)
