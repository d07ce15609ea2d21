"""How a job reaches a supervisor whose workers are still warm from the job before.

The supervisor waits at a Unix socket in a private folder, and leaves an offer in the home that says
where. Whoever removes the offer may use it. Environment variables go by the socket, not by file.
"""

import contextlib
import functools
import json
import os
import pickle
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from remotetune.errors import TargetError
from remotetune.execution.jobs import protocol
from remotetune.execution.jobs.protocol import EnvVars, Spec
from remotetune.execution.storage import atomic
from remotetune.execution.transport import interpreter

OFFERS = "warm"

_TAKEN = b"taken"
# A supervisor that declines answers by closing, once its workers have gone.
_ANSWER_SECONDS = 120


class WarmSocket:
    """The supervisor's side."""

    def __init__(self, home: Path, key: str, launcher: Sequence[str]) -> None:
        """`launcher` runs a command on this host, for an agent that is on another."""
        # A socket's path is limited to about 100 bytes, and not every home can hold one.
        self._folder = Path(tempfile.mkdtemp(prefix="remotetune-", dir="/tmp"))
        self._offer = atomic.private(home / OFFERS) / f"{key}.{os.urandom(4).hex()}"
        self._caller: socket.socket | None = None
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(path := str(self._folder / "socket"))
        self._socket.listen()
        with atomic.replacing(self._offer) as file:
            file.write(json.dumps([platform.node(), path, list(launcher)]).encode())

    def accept(self, seconds: float) -> tuple[Path | None, EnvVars] | None:
        """The next job's folder and variables, if one comes. With no folder, it is time to go."""
        self._socket.settimeout(seconds)
        try:
            self._caller = self._socket.accept()[0]
            self._caller.settimeout(_ANSWER_SECONDS)
            with self._caller.makefile("rb") as message:
                location, env_vars = pickle.load(message)
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        return Path(location) if location else None, env_vars

    def confirm(self) -> None:
        assert self._caller
        with contextlib.suppress(OSError):  # The job does not depend on the agent.
            self._caller.sendall(_TAKEN)

    def shut(self) -> None:
        """Take no further job. One that has connected still waits, for `close`."""
        self._offer.unlink(missing_ok=True)
        self._socket.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        self.shut()
        if self._caller:
            self._caller.close()


def hand_over(folder: Path, env_vars: EnvVars) -> bool:
    """Whether a waiting supervisor has taken the job."""
    key = Spec.load(folder / protocol.SPEC).warm_key
    message = pickle.dumps((str(folder), env_vars), 4)
    for send in _offers(folder.parents[1], f"{key}.*"):
        # One that dies between taking the job and saying so has still left its mark.
        if send(message) or (folder / protocol.STATE).exists():
            return True
    return False


def dismiss(home: Path, *, with_chips: bool) -> None:
    """Have the waiting workers exit, or only those on an accelerator, for a job that needs room."""
    for send in _offers(home, "[gt]pu-*" if with_chips else "[!.]*"):
        send(pickle.dumps((None, EnvVars({}, {})), 4))


def _offers(home: Path, pattern: str) -> Iterator[Callable[[bytes], bool]]:
    """Claims them one by one."""
    for offer in sorted((home / OFFERS).glob(pattern)):
        try:
            host, path, launcher = json.loads(offer.read_bytes())
            if not launcher and host != platform.node():  # Hosts may share a home.
                continue
            offer.unlink()
        except OSError:  # Another job was first.
            continue
        send = functools.partial(_send_remotely, launcher) if launcher else _send
        yield functools.partial(send, path)


def _send(path: str, message: bytes) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_SECONDS)
        try:
            # After a crash and a cleaning of /tmp, the name is anyone's to take.
            if os.lstat(os.path.dirname(path)).st_uid != os.getuid():
                return False
            connection.connect(path)
            connection.sendall(message)
            return connection.recv(len(_TAKEN)) == _TAKEN
        except TimeoutError:  # It may yet take the job, so no other can be started for it.
            raise TargetError(
                f"A warm worker on {platform.node()} did not answer in {_ANSWER_SECONDS} s.\n"
                "  Call again."
            ) from None
        except ConnectionRefusedError:  # It was killed.
            shutil.rmtree(os.path.dirname(path), ignore_errors=True)
            return False
        except OSError:
            return False


def _send_remotely(launcher: list[str], path: str, message: bytes) -> bool:
    command = [*launcher, *interpreter.python_command(__name__, path)]
    return _TAKEN in subprocess.run(command, input=message, capture_output=True).stdout


def main() -> None:
    if _send(sys.argv[1], sys.stdin.buffer.read()):
        print(_TAKEN.decode())
