"""Turns a shell on a host without remotetune into one of our services."""

import functools
import io
import shlex
import sys

from remotetune.execution.storage import digests
from remotetune.execution.transport import interpreter, rpc
from remotetune.installation import PACKAGE

_TRANSPORT = PACKAGE / "execution/transport"


def start(shell: rpc.Channel, service: str, *, home: str = "", python: str = "") -> None:
    """Afterwards `shell` speaks to the module `service`. No word goes on a command line."""
    settings = {
        "home": home,
        "python": python or interpreter.python_version(),
        "loader": (_TRANSPORT / "bootstrap_loader.py").read_text(),
        "runtime": runtime_name(),
        "service": service,
    }
    assignments = "".join(f"{key}={shlex.quote(value)}\n" for key, value in settings.items())
    # The braces make the shell read the whole script before any command can read its input.
    script = f"{{\n{assignments}{(_TRANSPORT / 'bootstrap.sh').read_text()}}}\n"
    if shell.exchange(script.encode()) == b"send":
        shell.exchange(rpc.frame(runtime_archive()))


@functools.cache
def _files() -> dict[str, bytes]:
    """Read once, so that the name and the archive agree even if remotetune is being edited."""
    found = digests.walk(PACKAGE, lambda path, is_folder: path.name == "__pycache__")
    return {name: path.read_bytes() for name, path in found}


@functools.cache
def runtime_name() -> str:
    """The digest of this copy of remotetune."""
    return digests.digest({name: digests.checksum_of([raw]) for name, raw in _files().items()})


@functools.cache
def runtime_archive() -> bytes:
    """Its files as a zip, which most hosts have already."""
    import zipfile
    from importlib import metadata

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, raw in _files().items():
            zipped.writestr(f"remotetune/{name}", raw)
        # With its metadata, the copy can in turn say what it requires, and launch jobs itself.
        places = [str(PACKAGE.parent), *sys.path]
        if found := next(iter(metadata.distributions(name="remotetune", path=places)), None):
            zipped.writestr("remotetune.dist-info/METADATA", found.read_text("METADATA") or "")
    return archive.getvalue()
