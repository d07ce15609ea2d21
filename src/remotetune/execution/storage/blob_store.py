"""A host's store of projects and `Data`. Each file is kept once, however many sets hold it."""

import contextlib
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from remotetune.execution.storage import atomic, digests, locks


@dataclass(frozen=True)
class Part:
    """Some bytes of a blob, on their way to a blob store."""

    blob: str
    offset: int
    data: bytes
    is_last: bool


class BlobStore:
    """`blobs/` holds the files. A set is DIGEST.json, and a folder DIGEST-N of links to them."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self.path = home / "content"
        self.blobs = self.path / "blobs"

    def holds(self, digest: str) -> bool:
        return self.folder(digest) is not None

    def wanted(self, listed: digests.Manifest) -> dict[str, int]:
        """The blobs that are missing, each with the size that an earlier upload reached."""
        missing = (blob for blob in listed.values() if not digests.untouched(self.blobs / blob))
        partial = {blob: self.partial(blob) for blob in missing}
        return {blob: path.stat().st_size if path.exists() else 0 for blob, path in partial.items()}

    def receive(self, parts: Iterable[Part]) -> None:
        with locks.holding(atomic.private(self.path, self.blobs.name) / ".lock"):
            for part in parts:
                if not digests.untouched(self.blobs / part.blob):
                    self._receive(part)

    def copy_in(self, sources: Mapping[str, Sequence[str]]) -> list[str]:
        """Take each blob from the first of its paths on this host that holds it, and say which."""
        atomic.private(self.path, self.blobs.name)
        return [
            blob for blob, paths in sources.items() if any(self._copy(blob, each) for each in paths)
        ]

    def keep(self, listed: digests.Manifest) -> bool:
        """Record a set, and say whether all its files are here."""
        digest = digests.digest(listed)
        with atomic.replacing(atomic.private(self.path) / f"{digest}.json") as file:
            file.write(json.dumps(listed).encode())
        return self.holds(digest)

    def manifest(self, digest: str) -> dict[str, str]:
        return dict(json.loads((self.path / f"{digest}.json").read_bytes()))

    def folder(self, digest: str) -> Path | None:
        """The folder of a set, as it was sent. None if it has to be sent again."""
        try:
            listed = self.manifest(digest)
            os.utime(self.path / f"{digest}.json")  # Tells `prune` that it is in use.
        except FileNotFoundError:
            return None
        # A folder that a job has written to is passed over, and not removed: the job may still run.
        folders = (self.path / f"{digest}-{number}" for number in itertools.count())
        folder = next(path for path in folders if not path.exists() or _intact(path, listed))
        if not folder.exists():
            if self.wanted(listed):
                return None
            self._assemble(folder, listed)
        return folder

    def _receive(self, part: Part) -> None:
        partial = self.partial(part.blob)
        partial.touch()
        with partial.open("r+b") as file:
            file.seek(part.offset)
            file.write(part.data)
            if not part.is_last:
                return
            file.truncate()
        self._accept(part.blob, partial)  # If the file changed after it was hashed, `keep` says so.

    def _copy(self, blob: str, source: str) -> bool:
        # A hard link would share its stamp, and any later write, with the source.
        copy = self.partial(f"{blob}.{os.urandom(4).hex()}")
        try:
            with contextlib.suppress(OSError):  # Then it is sent after all.
                if not digests.untouched(self.blobs / blob):
                    shutil.copyfile(source, copy)
                    self._accept(blob, copy)
        finally:
            copy.unlink(missing_ok=True)
        return digests.untouched(self.blobs / blob)

    def _accept(self, blob: str, path: Path) -> None:
        """Move a file into the store, or remove it if it holds something else."""
        if digests.checksum(path) != blob.removesuffix("x"):
            path.unlink()
            return
        digests.stamp(path, 0o500 if blob.endswith("x") else 0o400)
        path.replace(self.blobs / blob)

    def _assemble(self, folder: Path, listed: digests.Manifest) -> None:
        with tempfile.TemporaryDirectory(dir=self.path, prefix=".incoming-") as scratch:
            incoming = atomic.private(Path(scratch, "new"))
            for name, blob in listed.items():
                (incoming / name).parent.mkdir(parents=True, exist_ok=True)
                digests.link_or_copy(self.blobs / blob, incoming / name)
            try:
                incoming.rename(folder)
            except OSError:
                if not folder.is_dir():  # Otherwise another call was first.
                    raise

    def partial(self, blob: str) -> Path:
        """Where a blob is until its last part has arrived."""
        return self.blobs / f"{blob}.partial"


def _intact(folder: Path, listed: digests.Manifest) -> bool:
    stored = digests.everything(folder)
    return stored.keys() == listed.keys() and all(map(digests.untouched, stored.values()))
