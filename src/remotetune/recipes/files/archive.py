"""Unpacks a .tar.gz that somebody else may have made, and packs one."""

import gzip
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from remotetune.errors import ModelError

SUFFIXES = (".tar.gz", ".tgz")
MAX_MEMBERS = 20_000
MAX_BYTES = 20 * 2**30


def unpack(archive: Path, folder: Path) -> None:
    """Only plain files and folders are made, without their modes or owners."""
    total = 0
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            for count, member in enumerate(tar, 1):
                total += member.size
                if problem := _problem(member, count, total):
                    raise ModelError(
                        f"{archive} is refused: {problem}.\n"
                        "  Pack the plain files alone, or name the unpacked folder."
                    )
                if source := tar.extractfile(member):
                    path = folder / member.name
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as file:
                        shutil.copyfileobj(source, file)
            stream.read(2**20)  # gzip compares its checksum at the end, past tar's padding.
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise ModelError(
            f"Cannot unpack {archive}: {error}\n"
            "  Check that it is a whole .tar.gz, and that TMPDIR has room for it."
        ) from None


def pack(folder: Path, archive: Path) -> None:
    """The folder's contents are at the top of the archive."""
    partial = archive.with_name(f".{archive.name}.partial")
    # Weights hardly shrink, so the quickest level serves.
    with tarfile.open(partial, "w:gz", compresslevel=1) as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name)
    partial.replace(archive)


def _problem(member: tarfile.TarInfo, count: int, total: int) -> str | None:
    path = PurePosixPath(member.name)
    if member.issym() or member.islnk():
        return f"{member.name!r} is a link"
    if not (member.isfile() or member.isdir()):
        return f"{member.name!r} is a device or a pipe"
    if path.is_absolute() or ".." in path.parts:
        return f"{member.name!r} leads out of the archive"
    if member.size < 0:
        return f"{member.name!r} has a negative size"
    if count > MAX_MEMBERS:
        return f"it has over {MAX_MEMBERS:,} members"
    if total > MAX_BYTES:
        return f"it expands to over {MAX_BYTES // 2**30} GiB"
    return None
