"""Sets of files, addressed by what they hold."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

# Each file's name within the set, and where to read it.
Files = Mapping[str, Path]
# Each file's name, and its blob: the hash of what it holds, with an x if it is executable.
Manifest = Mapping[str, str]

# Stored files carry this modification time, so a later write to one shows.
_STAMP = 946_684_800


def walk(root: Path, skip: Callable[[Path, bool], bool]) -> Iterator[tuple[str, Path]]:
    """The regular files below `root`, links followed. `skip` gets a path and if it is a folder."""

    def visit(folder: Path, ancestors: frozenset[Path]) -> Iterator[tuple[str, Path]]:
        for path in sorted(folder.iterdir()):
            if os.path.isdir(path):
                if not skip(path, True) and path.resolve() not in ancestors:
                    yield from visit(path, ancestors | {path.resolve()})
            elif os.path.isfile(path) and not skip(path, False):
                yield path.relative_to(root).as_posix(), path

    return visit(root, frozenset({root.resolve(), *root.resolve().parents}))


def everything(root: Path) -> dict[str, Path]:
    return dict(walk(root, lambda path, is_folder: False)) if root.exists() else {}


def entries(root: Path) -> list[Path]:
    """All that is below `root` except folders. A link is listed, and not followed."""
    found = []
    for top, folders, names in os.walk(root):
        links = (name for name in folders if os.path.islink(Path(top, name)))
        found += [Path(top, name) for name in (*names, *links)]
    return found


def never_travels(path: Path) -> bool:
    return any(map(path.match, (".env", ".env.*", "*.env", ".envrc", ".netrc", ".git")))


def manifest(files: Files) -> dict[str, str]:
    return {name: checksum(path) + "x" * _executable(path) for name, path in files.items()}


def digest(listed: Manifest) -> str:
    return hashlib.sha256(json.dumps(listed, sort_keys=True).encode()).hexdigest()[:32]


def checksum(path: Path, size: float = math.inf) -> str:
    """The hash of a file's first `size` bytes."""
    with path.open("rb") as file:
        return checksum_of(blocks(file, size))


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
    for name, source in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, path)
        stamp(path, 0o700 if _executable(source) else 0o600)


def link_or_copy(source: Path, name: Path) -> None:
    try:
        os.link(source, name)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, name)


def stamp(path: Path, mode: int) -> None:
    path.chmod(mode)
    os.utime(path, (_STAMP, _STAMP))


def untouched(path: Path) -> bool:
    """Whether a file is there, and is as it was when it was stamped."""
    try:
        return path.lstat().st_mtime == _STAMP
    except FileNotFoundError:
        return False


def _executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)
