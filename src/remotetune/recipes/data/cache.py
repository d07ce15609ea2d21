"""Keeps rows and tokens on disk, under a name made from all that they depend on."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import numpy.typing as npt

from remotetune.errors import OutputError
from remotetune.home import home

_KEPT_SECONDS = 7 * 24 * 3600


def entry(kind: str, key: object, fill: Callable[[Path], None]) -> Path:
    """The folder for `key`. If there is none, `fill` writes it, in one process at a time."""
    digest = hashlib.sha256(json.dumps([_code(), key], sort_keys=True).encode()).hexdigest()
    with scratch() as partial:
        folder = partial.with_name(f"{kind}-{digest[:32]}")
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                _drop_unused(folder.parent)
                fill(partial)
                sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
                (partial / "sizes.json").write_text(json.dumps(sizes))
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
            os.utime(folder)
    return folder


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder beside the entries, since the system's own may be held in memory."""
    root = home() / "cache" / "data"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=root) as folder:
            yield Path(folder)
    except OSError as error:
        raise OutputError(
            f"Cannot write the data cache in {root}: {error.strerror or error}.\n"
            "  Make room, or set REMOTETUNE_HOME (for a target, ?home=FOLDER) to a folder that can "
            "be written and locked."
        ) from None


def mapped(path: Path, dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))


def _is_whole(folder: Path) -> bool:
    """A crash, or a tool that clears old files, may have left part of one."""
    with contextlib.suppress(OSError, ValueError):
        sizes = json.loads((folder / "sizes.json").read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    return False


def _drop_unused(root: Path) -> None:
    """A run that still has one open goes on reading it."""
    for path in root.iterdir():
        with contextlib.suppress(OSError):
            if path.is_dir() and path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                shutil.rmtree(path)
                path.with_suffix(".lock").unlink()


@functools.cache
def _code() -> str:
    """Replaces a format version: other code never reads what this code has cached."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
