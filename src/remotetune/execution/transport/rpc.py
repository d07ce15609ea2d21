"""Calls the methods of an object in another process, over any stream of bytes.

Both ends run the same copy of remotetune, perhaps on different Pythons. So messages are pickles,
and a path is sent as text.
"""

import contextlib
import pickle
import subprocess
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, Protocol

from remotetune.errors import RemoteTuneError, TargetError
from remotetune.execution.transport.fork import Forked

# bootstrap_loader.py and ray_bridge.py cannot import this module, and repeat the framing.
_MARK = b"remotetune-frame "

# Takes a request's bytes and returns the reply's.
Ask = Callable[[bytes], bytes]
# In place of a command. It takes the file for the errors.
Fork = Callable[[IO[bytes]], Forked]


class Dropped(Exception):
    """The other process is gone or out of reach. The message holds its last output."""


class Channel(Protocol):
    def exchange(self, data: bytes) -> bytes:
        """Write to the other process's input, and return what its next frame holds."""


def frame(payload: bytes) -> bytes:
    # The last newline makes srun, which forwards whole lines, pass the frame on.
    return b"\n%b%d\n%b\n" % (_MARK, len(payload), payload)


def read_frame(stream: IO[bytes]) -> bytes:
    """What a shell's start-up files print comes before the first frame, and is passed over."""
    for line in iter(stream.readline, b""):
        if line.startswith(_MARK):
            size = int(line[len(_MARK) :])
            if len(payload := stream.read(size + 1)) > size:
                return payload[:size]
    raise EOFError


class Pipes:
    """A channel to a command's standard input and output."""

    def __init__(self, command: Sequence[str] | Fork, env: Mapping[str, str] | None = None) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | Forked
        if callable(command):
            self._process = command(self._errors)
            return
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, env=env
            )
        except OSError as error:
            self._errors.close()
            raise Dropped(f"{command[0]} cannot be started: {error.strerror}") from None

    def exchange(self, data: bytes) -> bytes:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(data)
            self._process.stdin.flush()
            return read_frame(self._process.stdout)
        except (OSError, EOFError, ValueError):  # ValueError is a pipe that we have closed.
            self._end(2)
            self._errors.seek(max(0, self._errors.seek(0, 2) - 2000))
            detail = self._errors.read().decode(errors="replace").strip()
            raise Dropped(detail or f"it exited with status {self._process.returncode}") from None

    def close(self, timeout: float = 2) -> None:
        """A service ends when its input does."""
        self._end(timeout)
        self._errors.close()

    def _end(self, timeout: float) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe
            with contextlib.suppress(OSError):
                pipe.close()
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def over(channel: Channel) -> Ask:
    return one_at_a_time(lambda request: channel.exchange(frame(request)))


def one_at_a_time(ask: Ask) -> Ask:
    """Lets threads share `ask`."""
    lock = threading.Lock()

    def locked(request: bytes) -> bytes:
        with lock:
            return ask(request)

    return locked


def proxy(ask: Ask) -> Any:
    """An object whose methods are those of the service that `ask` reaches."""

    class Proxy:
        def __getattr__(self, name: str) -> Callable[..., Any]:
            def call(*args: object, **kwargs: object) -> Any:
                error, value = pickle.loads(ask(pickle.dumps((name, args, kwargs), 4)))
                if error:
                    raise error
                return value

            return call

    return Proxy()


def serve(service: object, receive: Callable[[], bytes], send: Callable[[bytes], object]) -> None:
    """Answer requests until the other end goes."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            send(_answer(service, receive()))


def serve_streams(service: object, requests: IO[bytes], replies: IO[bytes]) -> None:
    def send(reply: bytes) -> None:
        replies.write(frame(reply))
        replies.flush()

    serve(service, lambda: read_frame(requests), send)


def _answer(service: object, request: bytes) -> bytes:
    name, args, kwargs = pickle.loads(request)
    try:
        return pickle.dumps((None, getattr(service, name)(*args, **kwargs)), 4)
    except (RemoteTuneError, OSError) as error:
        return pickle.dumps((error, None), 4)
    except Exception:
        failure = TargetError(f"remotetune failed on the host:\n{traceback.format_exc()}")
        return pickle.dumps((failure, None), 4)
