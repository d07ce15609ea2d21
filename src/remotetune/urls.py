"""Reaches files by URL: over HTTP, or through fsspec."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from remotetune.errors import DataError, MissingExtraError, RemoteTuneError, missing_extra

_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}


def without_file_scheme(name: str) -> str:
    if not name.startswith("file://"):
        return name
    return unquote(name.removeprefix("file://localhost").removeprefix("file://"))


def redacted(url: str) -> str:
    """A password or a signed URL's query is a credential, so messages leave those out."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def extra_for(url: str) -> str | None:
    """The extra of ours that reaches this kind of URL."""
    return _EXTRAS.get(urlsplit(url).scheme)


@contextlib.contextmanager
def translating_errors(url: str, verb: str, kind: type[RemoteTuneError]) -> Iterator[None]:
    """Turns whatever a storage client raises into an error of this kind."""
    try:
        yield
    except ImportError as error:
        if extra := extra_for(url):
            raise missing_extra(extra, f"The client for {redacted(url)}") from None
        raise MissingExtraError(
            f"{redacted(url)} needs another package: {error}\n"
            "  Install it, or add it to the job's requirements."
        ) from None
    except Exception as error:
        reason, parts = repr(error), urlsplit(url)
        for secret in filter(None, (parts.query, parts.password)):
            reason = reason.replace(secret, "***")
        raise kind(
            f"Cannot {verb} {redacted(url)}: {reason}\n"
            "  Check the address and the credentials. A job gets those through capture_env_vars."
        ) from None


def download(url: str, folder: Path) -> Path:
    """Fetch a file or a folder into `folder`, under the last part of its path."""
    parts = urlsplit(url)
    name = PurePosixPath(unquote(parts.path)).name
    path = folder / (name if name not in ("", "..") else "data")
    folder.mkdir(parents=True, exist_ok=True)
    with translating_errors(url, "fetch", DataError):
        if parts.scheme in ("http", "https"):
            from urllib.request import urlopen

            with urlopen(url, timeout=60) as response, path.open("wb") as file:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise OSError(f"the connection closed {response.length} bytes early")
        else:
            import fsspec

            filesystem, source = fsspec.url_to_fs(url)
            filesystem.get(source.rstrip("/"), str(path), recursive=True)
    return path
