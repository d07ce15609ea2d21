"""`Data`: a file, folder or URL that is passed to a remote function."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from remotetune import urls
from remotetune.errors import DataError
from remotetune.execution.storage import digests


@dataclass(frozen=True, init=False)
class Data:
    """An argument that arrives in the function as a local `Path`.

    A file or folder is snapshotted at the call and stored once per content. A URL is fetched
    by the host.
    """

    __module__ = "remotetune"

    source: str

    def __init__(self, path_or_url: str | os.PathLike[str]) -> None:
        source = urls.without_file_scheme(os.fspath(path_or_url))
        if "://" not in source:
            source = os.path.abspath(os.path.expanduser(source))
        object.__setattr__(self, "source", source)

    @property
    def is_url(self) -> bool:
        return "://" in self.source

    def path(self) -> Path:
        path = Path(self.source)
        if not path.exists():
            raise DataError(f"Data({self.source!r}) does not exist.\n  Check the path.")
        return path

    def all_files(self) -> digests.Files:
        """What is in the folder, credentials too."""

        def skip(entry: Path, is_folder: bool) -> bool:
            return entry.name == ".git" or (is_folder and entry.name == ".env")

        files = dict(digests.walk(self.path(), skip))
        if not files:
            raise DataError(
                f"Data({self.source!r}) is a folder with no files in it.\n"
                "  Check the path. For a folder to write to, use context().output_dir."
            )
        return files

    def files(self, secrets: Mapping[str, str] | None = None) -> digests.Files:
        """What to ship, under the file's or the folder's own name."""
        path = self.path()
        if not path.is_dir():
            return {path.name: path}
        from remotetune.execution.packaging import credential_filter  # Slow; no worker needs it.

        found = self.all_files()
        left = credential_filter.excluded(path, found, secrets or {}, data=found)
        files = {f"{path.name}/{name}": file for name, file in found.items() if name not in left}
        if not files:
            raise DataError(
                f"Data({self.source!r}) is a folder with only credentials in it.\n"
                "  To send one, pass the file itself."
            )
        return files


class OwnData(Data):
    """Files that remotetune has written. They go whole, whatever the rows in them look like."""

    def files(self, secrets: Mapping[str, str] | None = None) -> digests.Files:
        path = self.path()
        found = digests.everything(path) if path.is_dir() else {"": path}
        return {f"{path.name}/{name}".rstrip("/"): file for name, file in found.items()}
