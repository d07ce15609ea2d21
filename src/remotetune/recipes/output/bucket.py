"""Keeps a copy of an output folder at a URL, through fsspec."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from remotetune import urls
from remotetune.errors import OutputError


class Bucket:
    def __init__(self, url: str, path: Path) -> None:
        self.url = url
        self._path = path
        # The size and time of each file that is the same here and there.
        self._copied: dict[str, tuple[int, int]] = {}
        # Raises if this run may no longer write here.
        self.before_writing: Callable[[], None] = lambda: None

    def names(self) -> list[str]:
        """The files that are there."""
        with urls.translating_errors(self.url, "list", OutputError):
            filesystem, root = self._open()
            filesystem.invalidate_cache()
            found = (name.removeprefix(root) for name in filesystem.find(root))
            return [name[1:] for name in found if name.startswith("/") and not name.endswith("/")]

    def pull(self, names: list[str]) -> None:
        with urls.translating_errors(self.url, "read", OutputError):
            filesystem, root = self._open()
            for name in names:
                if {"..", ""}.isdisjoint(name.split("/")):
                    (path := self._path / name).parent.mkdir(parents=True, exist_ok=True)
                    partial = path.with_name(f".{path.name}.partial")
                    filesystem.get_file(f"{root}/{name}", str(partial))
                    self._copied[name] = _signature(partial.replace(path))

    def push(self, names: Iterable[str]) -> None:
        """Send those that have changed, in order."""
        with self._writing() as (filesystem, root):
            for name in names:
                path = self._path / name
                if self._copied.get(name) == (signature := _signature(path)):
                    continue
                if path.suffix == ".safetensors":
                    filesystem.put_file(str(path), f"{root}/{name}")
                else:  # It may grow meanwhile, and a client that has measured it would object.
                    filesystem.pipe_file(f"{root}/{name}", path.read_bytes())
                self._copied[name] = signature

    def remove(self, names: Iterable[str]) -> None:
        with self._writing() as (filesystem, root):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    filesystem.rm_file(f"{root}/{name}")
                self._copied.pop(name, None)

    def read(self, name: str) -> bytes | None:
        with (
            urls.translating_errors(self.url, "read", OutputError),
            contextlib.suppress(FileNotFoundError),
        ):
            filesystem, root = self._open()
            filesystem.invalidate_cache()
            return bytes(filesystem.cat_file(f"{root}/{name}"))
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._writing() as (filesystem, root):
            filesystem.pipe_file(f"{root}/{name}", content)

    def create(self, name: str, content: bytes) -> bool:
        """Write a file unless there is one."""
        try:
            with self._writing() as (filesystem, root):
                filesystem.pipe_file(f"{root}/{name}", content, mode="create")
        except OutputError:
            if self.read(name) is not None:
                return False
            self.write(name, content)  # Not every store takes the condition.
        return True

    def check_writable(self) -> None:
        """A store has no way to ask, so this writes a small file and removes it."""
        name = f".probe-{os.urandom(4).hex()}"
        self.write(name, b"probe")
        self.remove([name])

    @contextlib.contextmanager
    def _writing(self) -> Iterator[tuple[Any, str]]:
        self.before_writing()
        with urls.translating_errors(self.url, "write to", OutputError):
            yield self._open()

    def _open(self) -> tuple[Any, str]:
        import fsspec

        filesystem, root = fsspec.url_to_fs(self.url)
        return filesystem, root.rstrip("/")


def _signature(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
