"""Sets of files, addressed by what they hold."""

import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

# Each file's name within the set, and where to read it.
Files = Mapping[str, Path]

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


def never_travels(path: Path) -> bool:
    return any(map(path.match, (".env", ".env.*", "*.env", ".envrc", ".netrc", ".git")))


def digest(files: Files) -> str:
    total = hashlib.sha256()
    for name, path in sorted(files.items()):
        with path.open("rb") as file:
            total.update(os.fsencode(name) + (b"\0x" if _executable(path) else b"\0-"))
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:32]


def store(files: Files, shelf: Path) -> Path:
    """The folder on `shelf` that holds `files`, copied there unless it already exists."""
    folder = _place(shelf, digest(files), files)
    if folder.exists():
        return folder
    with tempfile.TemporaryDirectory(dir=shelf, prefix=".incoming-") as scratch:
        incoming = Path(scratch, "new")
        copy(files, incoming, writable=False)
        # A file may have changed since it was hashed; the copy's own digest is always true.
        folder = _place(shelf, digest(everything(incoming)), files)
        try:
            incoming.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another call stored the same content first.
                raise
    return folder


def _place(shelf: Path, name: str, files: Files) -> Path:
    """A folder that a job has written to is passed over, and not removed: the job may still run."""
    folders = (shelf / f"{name}-{number}" for number in itertools.count())
    return next(folder for folder in folders if not folder.exists() or _intact(folder, files))


def copy(files: Files, folder: Path, *, writable: bool) -> None:
    folder.mkdir(parents=True)
    for name, source in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, path)
        path.chmod((0o500 if _executable(source) else 0o400) | (0o200 if writable else 0))
        os.utime(path, (_STAMP, _STAMP))


def untouched(path: Path) -> bool:
    """Whether a file that `copy` wrote is as it left it."""
    return path.lstat().st_mtime == _STAMP


def _intact(folder: Path, files: Files) -> bool:
    stored = everything(folder)
    return stored.keys() == files.keys() and all(map(untouched, stored.values()))


def _executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)
