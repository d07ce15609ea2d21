"""A script knows nothing of `output_dir`, so the files that it writes are linked into it."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Container
from pathlib import Path

from remotetune.execution.storage import digests, file_service

# Holds what a script writes in the project outside its own working folder.
ABOVE = "project-root"
_SECONDS = 5


class WrittenFiles:
    def __init__(self, root: Path, cwd: str, shipped: Container[str], output: Path) -> None:
        self._root = root.resolve()
        self._cwd = self._root / cwd
        self._shipped = shipped
        self._output = output.resolve()
        # For each file, its version when it was last linked, and its place in the output.
        self._linked: dict[Path, tuple[tuple[int, int], Path]] = {}
        self._due = time.monotonic() + _SECONDS

    def restore(self, *, other_ranks: bool) -> None:
        """Put back what the attempts before wrote, so that the script finds its checkpoints."""
        above = self._output / ABOVE  # Last, since of two with one name it has the script's.
        for kept in sorted(digests.entries(self._output), key=lambda p: p.is_relative_to(above)):
            name = kept.relative_to(self._output).as_posix()
            if not (other_ranks and re.match(r"rank-\d+/", name)):
                with contextlib.suppress(ValueError):
                    _link(kept, path := self._in_project(kept), self._in_project)
                    self._linked[path] = _version(path), kept

    def keep_up(self) -> None:
        """A host may be lost without warning. A large folder is looked at less often."""
        if (started := time.monotonic()) > self._due:
            self._sweep()
            self._due = started + max(_SECONDS, 20 * (time.monotonic() - started))

    def finish(self) -> None:
        """Afterwards the working folder holds only what could not be kept."""
        self._sweep()
        for path, (version, _) in self._linked.items():
            with contextlib.suppress(OSError):
                if _version(path) == version:
                    path.unlink()

    def _sweep(self) -> None:
        found = digests.entries(self._root)
        for path in filter(self._is_written, found):
            # The script may just have removed it, or it is a link that leads out of the project.
            with contextlib.suppress(OSError, ValueError):
                linked, kept = self._linked.get(path) or (None, self._free_place(path))
                if linked != (version := _version(path)):
                    _link(path, kept, self._in_output)
                    self._linked[path] = version, kept
        # After the new ones, so that a checkpoint goes only when its successor is there.
        for path in self._linked.keys() - set(found):
            with contextlib.suppress(OSError):
                self._linked.pop(path)[1].unlink()

    def _is_written(self, path: Path) -> bool:
        if path.suffix == ".pyc" or not (os.path.isfile(path) or os.path.islink(path)):
            return False
        shipped = path.relative_to(self._root).as_posix() in self._shipped
        return not (shipped and digests.untouched(path))

    def _free_place(self, path: Path) -> Path:
        """The script may itself have put a file of that name in `output_dir`."""
        kept = self._in_output(path)
        return self._output / ABOVE / path.relative_to(self._root) if kept.is_file() else kept

    def _in_output(self, path: Path) -> Path:
        if path.is_relative_to(self._cwd):
            return self._output / path.relative_to(self._cwd)
        return self._output / ABOVE / path.relative_to(self._root)

    def _in_project(self, kept: Path) -> Path:
        if kept.is_relative_to(self._output / ABOVE):
            return self._root / kept.relative_to(self._output / ABOVE)
        return self._cwd / kept.relative_to(self._output)


def _version(path: Path) -> tuple[int, int]:
    stat = path.lstat()
    return stat.st_ino, stat.st_mtime_ns


def _link(source: Path, name: Path, counterpart: Callable[[Path], Path]) -> None:
    """A symbolic link is made anew, to the `counterpart` of what it leads to."""
    leads_to = counterpart(Path(os.path.realpath(source))) if source.is_symlink() else None
    name.parent.mkdir(parents=True, exist_ok=True)
    beside = file_service.beside(str(name))
    if leads_to:
        beside.symlink_to(os.path.relpath(leads_to, name.parent))
    else:
        digests.link_or_copy(source, beside)
    try:
        beside.replace(name)
    finally:
        beside.unlink(missing_ok=True)  # A rename onto the same file leaves both names.
