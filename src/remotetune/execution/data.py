"""`Data`: a file, folder or URL that is passed to a remote function."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from remotetune.errors import DataError, MissingExtraError
from remotetune.execution import content


@dataclass(frozen=True, init=False)
class Data:
    """An argument that arrives in the function as a local `Path`.

    A file or folder is snapshotted at the call and stored once per content. A URL is fetched
    by the host.
    """

    source: str

    def __init__(self, path_or_url: str | os.PathLike[str]) -> None:
        source = os.fspath(path_or_url)
        if source.startswith("file://"):
            source = unquote(source.removeprefix("file://"))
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

    def files(self) -> content.Files:
        """What to ship, under the file's or the folder's own name."""
        path = self.path()
        if not path.is_dir():
            return {path.name: path}
        found = content.walk(path, lambda entry, is_folder: content.never_travels(entry))
        files = {f"{path.name}/{name}": file for name, file in found}
        if not files:
            raise DataError(f"Data({self.source!r}) is a folder with no files in it.")
        return files


def download(url: str, folder: Path) -> Path:
    """Fetch a URL into `folder`, under the last part of its path."""
    parts = urlsplit(url)
    name = PurePosixPath(unquote(parts.path)).name
    path = folder / (name if name not in ("", "..") else "data")
    folder.mkdir(parents=True, exist_ok=True)
    # A signed URL's query is a credential, so messages leave it out.
    shown = f"{parts.scheme}://{parts.hostname}{parts.path}"
    try:
        if parts.scheme in ("http", "https"):
            _download_http(url, path)
        else:
            import fsspec

            filesystem, source = fsspec.url_to_fs(url)
            filesystem.get(source.rstrip("/"), str(path), recursive=True)
    except ImportError as error:
        raise MissingExtraError(
            f"Data({shown!r}) needs another package: {error}\n  Add it to the job's requirements."
        ) from None
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot fetch Data({shown!r}): {error!r}\n"
            "  Check the address, and name any credentials in capture_env_vars."
        ) from None
    return path


def _download_http(url: str, path: Path) -> None:
    from urllib.request import urlopen

    with urlopen(url, timeout=60) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file)
        if response.length:
            raise OSError(f"the connection closed {response.length} bytes early")
