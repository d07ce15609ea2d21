"""Keeps a copy of an output folder at a URL, through fsspec."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec

from remotetune import urls
from remotetune.errors import OutputError


class Bucket:
    def __init__(self, url: str, path: Path) -> None:
        self.url = url
        self._path = path
        # The size and time of each file that is the same here and there.
        self._copied: dict[str, tuple[int, int]] = {}

    def names(self) -> list[str]:
        """The files that are there."""
        with urls.reaching(self.url, "list", OutputError):
            filesystem, root = self._open()
            filesystem.invalidate_cache()
            found = (name.removeprefix(root) for name in filesystem.find(root))
            return [name[1:] for name in found if name.startswith("/") and not name.endswith("/")]

    def pull(self, names: list[str]) -> None:
        with urls.reaching(self.url, "read", OutputError):
            filesystem, root = self._open()
            for name in names:
                if {"..", ""}.isdisjoint(name.split("/")):
                    (path := self._path / name).parent.mkdir(parents=True, exist_ok=True)
                    partial = path.with_name(f".{path.name}.partial")
                    filesystem.get_file(f"{root}/{name}", str(partial))
                    self._copied[name] = _stamp(partial.replace(path))

    def push(self, names: list[str], is_pruned: Callable[[str], bool]) -> None:
        """Send those that have changed, in order. Then remove the pruned ones that are not here."""
        stale = [name for name in self.names() if is_pruned(name) and name not in names]
        with urls.reaching(self.url, "write to", OutputError):
            filesystem, root = self._open()
            for name in names:
                if self._copied.get(name) != (stamp := _stamp(self._path / name)):
                    filesystem.put_file(str(self._path / name), f"{root}/{name}")
                    self._copied[name] = stamp
            for name in stale:
                filesystem.rm_file(f"{root}/{name}")
                self._copied.pop(name, None)

    def _open(self) -> tuple[Any, str]:
        filesystem, root = fsspec.url_to_fs(self.url)
        return filesystem, root.rstrip("/")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
