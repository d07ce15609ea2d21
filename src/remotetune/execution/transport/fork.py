"""A service in a copy of this process, which saves starting Python and importing it all again."""

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO

Serve = Callable[[IO[bytes], IO[bytes]], None]


class Forked:
    """As much of `subprocess.Popen` as `rpc.Pipes` uses. Only for a process with one thread."""

    def __init__(self, serve: Serve, title: str, errors: IO[bytes]) -> None:
        """`serve` gets the child's input and output. `title` is what `ps` shows for it."""
        (requests, to_child), (from_child, replies) = os.pipe(), os.pipe()
        self.returncode: int | None = None
        self._pid = os.fork()
        if not self._pid:
            _become(serve, title, (requests, replies, errors.fileno()))
        os.close(requests)
        os.close(replies)
        self.stdin: IO[bytes] = os.fdopen(to_child, "wb")
        self.stdout: IO[bytes] = os.fdopen(from_child, "rb")

    def wait(self, timeout: float | None = None) -> int:
        started = time.monotonic()
        while self.returncode is None:
            try:
                pid, status = os.waitpid(self._pid, 0 if timeout is None else os.WNOHANG)
            except ChildProcessError:  # `process_tree.end` has reaped it.
                pid, status = self._pid, 0
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
            elif timeout is not None and (waited := time.monotonic() - started) < timeout:
                time.sleep(min(0.001 + waited / 10, 0.05))
            else:
                raise subprocess.TimeoutExpired(str(self._pid), timeout or 0)
        return self.returncode

    def kill(self) -> None:
        if self.returncode is None:
            os.kill(self._pid, signal.SIGKILL)


def _become(serve: Serve, title: str, streams: tuple[int, int, int]) -> None:
    status = 1
    try:
        # A collected file of the parent's would close a descriptor that is by then one of ours.
        gc.freeze()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        # The parent's locks and connections must end with the parent.
        for name in os.listdir("/dev/fd"):
            if int(name) >= len(streams):
                with contextlib.suppress(OSError):
                    os.close(int(name))
        _show_as(title)
        serve(os.fdopen(0, "rb"), os.fdopen(1, "wb"))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _show_as(title: str) -> None:
    """Otherwise someone who looks for the parent in the process list would find two."""
    with contextlib.suppress(OSError, ValueError):
        # Fields 48 and 49 in proc(5) say where Linux keeps the command line.
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[45:47])
        if (size := end - start) > 0:
            ctypes.memmove(start, os.fsencode(title)[: size - 1].ljust(size, b"\0"), size)
