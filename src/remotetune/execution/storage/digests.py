"""Sets of files, addressed by what they hold."""

import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

# Each file's name within the set, and where to read it.
Files = Mapping[str, Path]
# Each file's name, and its blob: the hash of what it holds, with an x if it is executable.
Manifest = Mapping[str, str]

# Stored files carry this modification time, so a later write to one shows.
_STAMP = 946_684_800
# A file system's clock may be so coarse that two writes within this time look like one.
_SETTLED_SECONDS = 3

_blobs: dict[str, tuple[tuple[int, ...] | None, str]] = {}


def walk(root: Path, skip: Callable[[Path, bool], bool]) -> Iterator[tuple[str, Path]]:
    """The regular files below `root`, links followed. `skip` gets a path and if it is a folder."""

    def visit(folder: Path, prefix: str, ancestors: frozenset[str]) -> Iterator[tuple[str, Path]]:
        # A listing knows each entry's kind, and pathlib would ask again for every one.
        with os.scandir(folder) as listing:
            found = sorted(listing, key=lambda entry: entry.name)
        for entry in found:
            path, is_link = folder / entry.name, entry.is_symlink()
            if os.path.isdir(path) if is_link else entry.is_dir():
                if not skip(path, True) and (real := os.path.realpath(path)) not in ancestors:
                    yield from visit(path, f"{prefix}{entry.name}/", ancestors | {real})
            elif (os.path.isfile(path) if is_link else entry.is_file()) and not skip(path, False):
                yield prefix + entry.name, path

    return visit(root, "", frozenset(map(str, (root.resolve(), *root.resolve().parents))))


def everything(root: Path) -> dict[str, Path]:
    return dict(walk(root, lambda path, is_folder: False)) if root.exists() else {}


def entries(root: Path) -> list[Path]:
    """All that is below `root` except folders. A link is listed, and not followed."""
    found = []
    for top, folders, names in os.walk(root):
        links = (name for name in folders if os.path.islink(Path(top, name)))
        found += [Path(top, name) for name in (*names, *links)]
    return found


def manifest(files: Files) -> dict[str, str]:
    return {name: _blob(path) for name, path in files.items()}


def version(stat: os.stat_result) -> tuple[int, ...] | None:
    """What changes whenever a file does. None while it is too fresh for that to be sure."""
    if stat.st_ctime >= time.time() - _SETTLED_SECONDS:
        return None
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _blob(path: Path) -> str:
    """A file that has not changed since an earlier call is not read again."""
    stat = path.stat()
    current = version(stat)
    known, blob = _blobs.get(str(path), (None, ""))
    if not current or known != current:
        blob = checksum(path) + "x" * bool(stat.st_mode & 0o100)
        _blobs[str(path)] = current, blob
    return blob


def digest(listed: Manifest) -> str:
    return hashlib.sha256(json.dumps(listed, sort_keys=True).encode()).hexdigest()[:32]


def checksum(path: Path, size: float = math.inf) -> str:
    """The hash of a file's first `size` bytes."""
    with path.open("rb") as file:
        return checksum_of(blocks(file, size))


def sample(path: Path) -> str:
    """The hash of a few blocks from all over a file. It tells most files of one size apart."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        return checksum_of(os.pread(file.fileno(), 4096, size * n // 16) for n in range(16))


def checksum_of(parts: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part)
    return total.hexdigest()[:32]


def blocks(file: IO[bytes], size: float) -> Iterator[bytes]:
    return iter(lambda: file.read(int(min(2**20, size - file.tell()))), b"")


def copy(files: Files, folder: Path) -> None:
    """Make a writable copy, in which `untouched` tells what has been written to."""
    folder.mkdir(parents=True)
    for parent in {os.path.dirname(name) for name in files}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for name, source in files.items():
        with open(source, "rb", buffering=0) as original, open(f"{folder}/{name}", "wb") as copied:
            shutil.copyfileobj(original, copied)
            copied.flush()
            stamp(copied.fileno(), 0o700 if os.stat(original.fileno()).st_mode & 0o100 else 0o600)


def link_or_copy(source: Path, name: Path) -> None:
    try:
        os.link(source, name)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, name)


def stamp(path: Path | int, mode: int) -> None:
    os.chmod(path, mode)
    os.utime(path, (_STAMP, _STAMP))


def untouched(path: Path | str) -> bool:
    """Whether a file is there, and is as it was when it was stamped."""
    try:
        return os.lstat(path).st_mtime == _STAMP
    except FileNotFoundError:
        return False
