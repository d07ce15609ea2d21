"""A script knows nothing of `output_dir`, so the files that it writes are linked into it."""

import contextlib
import os
import re
import time
from collections.abc import Container
from pathlib import Path

from remotetune.execution import content
from remotetune.execution.host import disk

# Holds what a script writes in the project outside its own working folder.
ABOVE = "project-root"
_SECONDS = 5


class WrittenFiles:
    def __init__(self, root: Path, cwd: str, shipped: Container[str], output: Path) -> None:
        self._root = root
        self._cwd = root / cwd
        self._shipped = shipped
        self._output = output
        # Each file's version when it was last linked.
        self._linked: dict[Path, tuple[int, int]] = {}
        self._due = time.monotonic() + _SECONDS

    def restore(self, *, other_ranks: bool) -> None:
        """Put back what the attempts before wrote, so that the script finds its checkpoints."""
        for name, kept in content.everything(self._output).items():
            if not (other_ranks and re.match(r"rank-\d+/", name)):
                inside = name.removeprefix(f"{ABOVE}/")
                path = (self._cwd if inside == name else self._root) / inside
                _link(kept, path)
                self._linked[path] = _version(path)

    def keep_up(self) -> None:
        """A host may be lost without warning. A large folder is looked at less often."""
        if (started := time.monotonic()) > self._due:
            self._sweep()
            self._due = started + max(_SECONDS, 20 * (time.monotonic() - started))

    def finish(self) -> None:
        """Afterwards the working folder holds only what could not be kept."""
        self._sweep()
        for path, version in self._linked.items():
            with contextlib.suppress(OSError):
                if _version(path) == version:
                    path.unlink()

    def _sweep(self) -> None:
        found = [Path(top, name) for top, _, names in os.walk(self._root) for name in names]
        for path in found:
            with contextlib.suppress(OSError):  # The script may just have removed it.
                if self._is_written(path) and self._linked.get(path) != (version := _version(path)):
                    _link(path, self._kept(path))
                    self._linked[path] = version
        # After the new ones, so that a checkpoint goes only when its successor is there.
        for path in self._linked.keys() - set(found):
            del self._linked[path]
            with contextlib.suppress(OSError):
                self._kept(path).unlink()

    def _is_written(self, path: Path) -> bool:
        shipped = path.relative_to(self._root).as_posix() in self._shipped
        if path.suffix == ".pyc" or path.is_symlink() or not path.is_file():
            return False
        return not (shipped and content.untouched(path))

    def _kept(self, path: Path) -> Path:
        if path.is_relative_to(self._cwd):
            return self._output / path.relative_to(self._cwd)
        return self._output / ABOVE / path.relative_to(self._root)


def _version(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_ino, stat.st_mtime_ns


def _link(source: Path, name: Path) -> None:
    if name.exists() and name.samefile(source):
        return
    name.parent.mkdir(parents=True, exist_ok=True)
    beside = disk.beside(str(name))
    beside.unlink(missing_ok=True)
    content.link_or_copy(source, beside)
    beside.replace(name)
