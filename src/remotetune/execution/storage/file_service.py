"""What a host lets another process do with its files. Any call may be repeated after a drop."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from remotetune.execution.storage import digests
from remotetune.execution.storage.blob_store import BlobStore

_PARTIAL = ".remotetune-partial"


@dataclass(frozen=True)
class Entry:
    path: str
    size: int
    modified: int
    # Its permissions, or 0 if they are not known.
    mode: int = 0


class FileService(BlobStore):
    def listing(self, folder: str) -> dict[str, Entry]:
        """The files below `folder`, oldest first: one that marks work as complete comes last."""
        entries = []
        for name, path in digests.everything(Path(folder)).items():
            with contextlib.suppress(FileNotFoundError):  # A running job removed it.
                if not name.endswith(_PARTIAL):
                    stat = path.stat()
                    entry = Entry(str(path), stat.st_size, stat.st_mtime_ns, stat.st_mode & 0o777)
                    entries.append((name, entry))
        return dict(sorted(entries, key=lambda pair: pair[1].modified))

    def tree(self, folder: str) -> tuple[dict[str, Entry], dict[str, str]]:
        """The files, and apart from them the links that stay within `folder`, with their ends."""
        root, links = Path(os.path.realpath(folder)), {}
        for path in filter(os.path.islink, digests.entries(root)):
            end = Path(os.path.realpath(path))
            if end.is_relative_to(root) and not path.name.endswith(_PARTIAL):
                links[path.relative_to(root).as_posix()] = os.path.relpath(end, path.parent)
        below = tuple(f"{name}/" for name in links)
        files = self.listing(folder).items()
        return {name: entry for name, entry in files if not f"{name}/".startswith(below)}, links

    def link(self, path: str, end: str) -> None:
        partial = beside(path)
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        partial.symlink_to(end)
        partial.replace(path)

    def read(self, path: str, offset: int, size: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def read_whole(self, paths: list[str]) -> list[bytes]:
        return [Path(path).read_bytes() for path in paths]

    def checksums(self, sizes: dict[str, int]) -> dict[str, str]:
        return {path: digests.checksum(Path(path), size) for path, size in sizes.items()}

    def write(self, path: str, offset: int, data: bytes) -> None:
        """Write beside `path`, until `commit`."""
        partial = beside(path)
        partial.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)

    def commit(self, path: str, like: Entry | None = None) -> None:
        if (partial := beside(path)).exists():
            if like:
                os.utime(partial, ns=(like.modified, like.modified))
                partial.chmod(like.mode)
            partial.replace(path)

    def remove(self, path: str, *, within: str) -> None:
        """Remove a file, and the folders below `within` that this leaves empty."""
        Path(path).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for folder in Path(path).relative_to(within).parents[:-1]:
                (within / folder).rmdir()


def beside(path: str) -> Path:
    # Named by a hash, since the file's own name may already be as long as a name can be.
    return Path(path).with_name(f".{digests.digest({path: ''})}{_PARTIAL}")
